import re
from itertools import pairwise

import numpy as np
import pytest

import adapters
import featcache
from adapters.report import score_figures
from adapters.study.evidence import Evidence, MethodEvidence
from tests.support.browser import lost_in_print, needs_browser, opened, spills_sideways
from tests.support.pictures import COLOURS, save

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


@needs_browser
def test_in_a_browser_it_fits_a_phone_and_is_whole_on_paper(report):
    with opened(report, width=400) as page:
        assert page.locator("h1 + .answer + .methods").is_visible()
        assert not spills_sideways(page)
        assert page.locator(".scroll").first.evaluate("box => box.scrollWidth <= box.clientWidth")
        # A computer with no font for a character cannot print it.
        assert [part for part in lost_in_print(page) if "猫" not in part] == []


@needs_browser
def test_the_page_may_load_nothing(report, tmp_path):
    broken = tmp_path / "broken.html"
    broken.write_text(report.read_text().replace("<h1>", '<img src="missing.png"><h1>'))
    with pytest.raises(AssertionError, match="Content Security Policy"), opened(broken):
        pass


def test_each_figure_says_which_level_of_label_noise_it_shows(report):
    captions = re.findall("<figcaption>(.*?)<", report.read_text())
    of_one_level = [caption for caption in captions if "t intervals" not in caption]
    assert len(of_one_level) == 10
    assert all("At 4 shots with no label made wrong, over 2 seeds" in c for c in of_one_level)


def test_many_methods_with_long_names_get_matrices_that_fit_a_sheet(tmp_path):
    names = [f"non-small cell carcinoma of the left lung, stage {at}" for at in range(8)]
    features = np.random.default_rng(0).normal(size=(40, 8))
    cache = featcache.from_arrays(tmp_path / "c.h5", features, labels=names * 5)
    settings = {"layer-ridge": {"ridge": [1, 2, 3, 4, 5]}}
    study = adapters.adapt(cache, method="layer-ridge", settings=settings, shots=1, seeds=1)
    figures = study.figures()["c"]
    first, second = figures["confusion"], figures["confusion-2"]
    assert [len(first.axes), len(second.axes)] == [4, 1]
    assert first.get_figwidth() < 7.2 and first.get_figheight() < 9
    first.draw_without_rendering()
    for labels in (first.axes[0].get_xticklabels(), first.axes[0].get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert not any(one.overlaps(other) for one, other in pairwise(boxes))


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
