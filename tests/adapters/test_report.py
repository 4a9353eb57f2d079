import os
import re
import subprocess

import pytest

import adapters
import featcache
from adapters.report import score_figures
from adapters.study.evidence import Evidence, MethodEvidence
from tests.support.pictures import COLOURS, save
from tests.support.processes import BROWSER

HOSTILE = ['<img src=x onerror="alert(1)">', r"$\frac{a$ & 100%", "_猫<script>alert(2)"]


@pytest.fixture(scope="module")
def report(tmp_path_factory, vit, cache):
    folder = tmp_path_factory.mktemp("report")
    for label, colour in zip(HOSTILE, COLOURS.values(), strict=True):
        for number in range(12):
            save(folder / "images" / label / f"{number}.png", key=(label, number), colour=colour)
    (folder / "images" / HOSTILE[0] / "<b>broken.png").touch()
    featcache.extract(folder / "images", folder / "c.h5", model=vit, name="<i>set</i>")
    options = {
        "shots": [1, 4],
        "seeds": 2,
        "label_noise": [0, 0.25],
        "settings": {"scan": {"steps": 3}},
    }
    return adapters.adapt([folder / "c.h5", cache], output=folder / "out", **options).report


def test_the_page_has_every_part_and_needs_no_network(report):
    page = report.read_text()
    for part in (
        "mean of all sets",
        "paired by draw",
        "Score against shots",
        "Confusion",
        "Recall by class",
        "Reliability",
        "Layers that tcla chose",
        "t-SNE",
        "scan routes between",
        "Most confident mistakes",
        "&lt;b&gt;broken.png",
    ):
        assert part in page
    assert {link[:5] for link in re.findall(r'<[^<>]* (?:src|href)="([^"]*)', page)} == {
        "data:",
        "#set-",
    }
    figures = [path.suffix for path in (report.parent / "figures").iterdir()]
    assert figures.count(".png") == figures.count(".pdf") == page.count("<img alt") == 13


def test_names_stay_text(report):
    page = report.read_text()
    assert "&lt;img src=x" in page and "&lt;i&gt;set" in page
    assert not re.search("<script|<img src=x|<i>|<b>", page)


def console_of(page, profile):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--enable-logging=stderr",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags, f"--user-data-dir={profile}", "--dump-dom", page.as_uri()]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return ran.stdout, [line for line in ran.stderr.splitlines() if ":CONSOLE" in line]


@pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="no Chromium on PATH")
def test_chromium_loads_it_with_no_console_error(report, tmp_path):
    document, console = console_of(report, tmp_path / "profile")
    assert "How this was run" in document and console == []
    broken = tmp_path / "broken.html"
    broken.write_text(report.read_text().replace("<h1>", '<img src="missing.png"><h1>'))
    assert console_of(broken, tmp_path / "profile")[1]


def test_a_thousand_classes_are_cut_to_the_most_confused():
    confusion = [(label, label, 50) for label in range(1000)] + [(700, 3, 200)]
    methods = {"tcla": MethodEvidence(16, True, [Evidence(confusion=confusion, reliability=[])])}
    labels = [f"class {number}" for number in range(1000)]
    for figure, most in (
        (score_figures.confusion_matrices(methods, labels), 16),
        (score_figures.recall_by_class(methods, labels, ["tcla"]), 25),
    ):
        shown = [tick.get_text() for tick in figure.axes[0].get_yticklabels()]
        assert shown[0] == "class 700" and len(shown) == most
