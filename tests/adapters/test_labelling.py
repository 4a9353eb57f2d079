"""The labelling loop: from Python, over HTTP, and in a browser."""

import io
import os
import re
import signal
import subprocess
import sys
import threading
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

import adapters
import featcache
from adapters.labelling.server import Server
from featcache import FeatcacheError, internal
from tests.support.caches import clusters, read_csv
from tests.support.pictures import save
from tests.support.processes import BROWSER

HOSTILE = '=<img src=x onerror="alert(1)">'


def truth(item):
    return item.path.split("-")[0]


@pytest.fixture
def labeller(flat, tmp_path):
    return adapters.Labeller(flat, tmp_path / "labels.csv")


def saved(file):
    return {row["path"]: row["label"] for row in read_csv(file)}


def test_labels_are_on_disk_and_a_new_session_goes_on_from_them(labeller, flat):
    first = labeller.next_images(8)
    labeller.record({item.row: truth(item) for item in first[1:]} | {first[0].row: None})
    assert saved(labeller.file) == {item.path: truth(item) for item in first[1:]} | {
        first[0].path: ""
    }
    later = adapters.Labeller(flat, labeller.file)
    rest = later.next_images(100)
    assert len(rest) == later.left() == 28 and not {i.row for i in first} & {i.row for i in rest}
    assert first[0].path not in set(adapters.suggest(flat, 100, labels=labeller.file).path)
    assert later.counts() == adapters.fit(flat, labels=labeller.file).report.label_counts
    assert np.mean([item.guess == truth(item) for item in rest]) > 0.9


def test_the_users_rows_columns_and_separator_stay(flat, tmp_path):
    file = tmp_path / "labels.csv"
    before = '\ufeffNotes;Path;Label\n"two\nlines; =1+1";./red-0.png;red\nask Ann;red-1.png;\n'
    file.write_text(before)
    labeller = adapters.Labeller(flat, file)
    row = list(labeller.cache.images.path).index
    labeller.record({row("red-1.png"): "RED", row("blue-0.png"): HOSTILE})
    quoted = "\"'" + HOSTILE.replace('"', '""') + '"'
    assert file.read_text() == before.replace("1.png;", "1.png;red") + f";blue-0.png;{quoted}\n"
    assert adapters.fit(flat, labels=file).report.label_counts[HOSTILE] == 1
    labeller.record({row("red-0.png"): "green"})
    assert "./red-0.png;green" in file.read_text()
    labeller.undo()
    labeller.undo()
    assert file.read_text() == before


def test_two_sessions_on_one_file_lose_nothing(labeller, flat):
    other = adapters.Labeller(flat, labeller.file)
    change = labeller.record({0: "red"})
    other.record({1: "green"})
    with pytest.raises(FeatcacheError, match="another label meanwhile"):
        other.record({0: "blue", 2: "blue"}, seen={0: "", 2: ""})
    other.record({0: "blue"}, seen={0: "red"})
    with pytest.raises(FeatcacheError, match="another label meanwhile"):
        labeller.undo(change)
    assert labeller.counts() == {"red": 0, "green": 1, "blue": 1} and len(saved(labeller.file)) == 2


def test_a_failed_write_is_not_taken_for_a_label(labeller, monkeypatch):
    def full(*_):
        raise FeatcacheError("No space left.")

    with monkeypatch.context() as patch, pytest.raises(FeatcacheError, match="No space"):
        patch.setattr("featcache.internal.write_text", full)
        labeller.record({0: "red"})
    labeller.record({1: "green"})
    assert list(saved(labeller.file).values()) == ["green"]


def test_what_must_not_be_labelled_is_refused(cache, tmp_path):
    labeller = adapters.Labeller(cache, tmp_path / "l.csv")
    test_row, train_row = (list(labeller.cache.images.split).index(s) for s in ("test", "train"))
    for labels, says in [({test_row: "red"}, "not a training"), ({train_row: "grene"}, "'green'")]:
        with pytest.raises(FeatcacheError, match=says):
            labeller.record(labels)
    (tmp_path / "other.csv").write_text("image_id,dx\n")
    with pytest.raises(FeatcacheError, match="must name the columns path and label"):
        adapters.Labeller(cache, tmp_path / "other.csv")


def test_the_reviews_and_more_like_this(tmp_path):
    cache = clusters(tmp_path / "c.h5", train=(60, 60, 60, 6), spread=0.5, labelled=False)
    labeller = adapters.Labeller(cache, tmp_path / "l.csv")
    rows = [
        row
        for row, path in enumerate(cache.images.path)
        if re.match(r"[abc]-train-\d?[0-2]$", path)
    ]
    labeller.record({row: cache.images.path[row][0] for row in rows} | {rows[0]: "b"})
    labeller = adapters.Labeller(cache, labeller.file)
    assert [(item.row, item.label, item.guess) for item in labeller.suspects()] == [
        (rows[0], "b", "a")
    ]
    labeller.record({rows[0]: "b"})
    assert labeller.suspects() == []
    strangers = [item for item in labeller.unfamiliar() if truth(item) == "d"]
    assert len(strangers) == 6
    assert {truth(item) for item in labeller.more_like(strangers[0].row, 5)} == {"d"}


def test_the_estimate_rests_on_the_random_share_and_covers_the_truth(tmp_path):
    cache = clusters(tmp_path / "c.h5", train=(200,) * 4, spread=3.5, labelled=False)
    labeller = adapters.Labeller(cache, tmp_path / "l.csv")
    assert labeller.accuracy() is None
    for _ in range(8):
        labeller.record({item.row: truth(item) for item in labeller.next_images()})
    estimate, found = labeller.accuracy(), labeller.model().predict(cache)
    actual = np.mean(
        [label == path[0] for path, label in zip(found.paths, found.labels, strict=True)]
    )
    assert 48 <= estimate.images < 96 and estimate.low < actual < estimate.high < estimate.low + 0.3


def test_pictures_follow_the_pixel_rules_and_moved_images_ask_for_a_root(vit, tmp_path, run):
    (folder := tmp_path / "scans").mkdir()
    for number in range(2):
        values = np.linspace(0, 1000, 64 * 64).reshape(64, 64).astype(np.uint16) + number
        Image.fromarray(values).save(folder / f"{number}.png")
    cache = featcache.extract(folder, tmp_path / "out/c.h5", model=vit, range=(0, 2000)).output
    assert np.asarray(adapters.Labeller(cache, tmp_path / "l.csv").picture(0)).max() in (127, 128)
    moved = folder.rename(tmp_path / "moved")
    assert "with --root DIR" in run("label", cache, "--labels", tmp_path / "l.csv").err
    save(moved / "1.png")
    labeller = adapters.Labeller(cache, tmp_path / "l.csv", root=moved)
    row = list(labeller.cache.images.path).index
    assert labeller.picture(row("0.png")).size == (64, 64)
    assert internal.Pictures(labeller.cache, tmp_path).whole(row("0.png")).size == (64, 64)
    with pytest.raises(FeatcacheError, match="changed since"):
        labeller.picture(row("1.png"))


@pytest.fixture
def server(labeller):
    server = Server(labeller)
    threading.Thread(target=server.run, daemon=True).start()
    return server


def ask(address, path="", body=None, **headers):
    parts = urlsplit(address)
    connection = HTTPConnection(parts.netloc, timeout=60)
    headers = {"Content-Type": "application/json"} | headers
    connection.request("POST" if body else "GET", parts.path + path, body, headers)
    return connection.getresponse()


def test_the_server_answers_only_its_own_page(server, labeller):
    address, body = server.address, '{"labels": {"0": "red"}}'
    assert address.startswith("http://127.0.0.1:")
    bare = address[: address.index("/", 8) + 1]
    refused = [
        ask(bare),
        ask(bare, "picture/0/small"),
        ask(bare, "x" * 32 + "/answers", body),
        ask(address, Host="rebound.example"),
        ask(address, "answers", body, Origin="http://other.example"),
        ask(address, "answers", body, Origin="http://127.0.0.1:1"),
    ]
    assert [response.status for response in refused] == [403] * 6
    assert ask(address, "answers", body, **{"Content-Type": "text/plain"}).status == 415
    assert [ask(address, p).status for p in ("picture/36/small", "../server.py")] == [400, 404]
    assert not labeller.file.exists()
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert ask(address, "answers", body, **tunnel).status == 200 and len(saved(labeller.file)) == 1
    assert Image.open(io.BytesIO(ask(address, "picture/0/large").read())).size == (40, 36)
    assert [ask(server.opening_address).status for _ in range(2)] == [302, 403]


def test_a_kill_loses_no_label_that_was_shown_as_saved(flat, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "cli.py", "label", flat, "--no-browser"]
    with subprocess.Popen(
        [*command, "--labels", tmp_path / "l.csv"], stdout=subprocess.PIPE
    ) as process:
        address = process.stdout.readline().split()[1].decode()
        statuses = [
            ask(address, "answers", f'{{"labels": {{"{n}": "red"}}}}').status for n in range(5)
        ]
        process.send_signal(signal.SIGKILL)
    assert statuses == [200] * 5 and len(saved(tmp_path / "l.csv")) == 5


@pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="no Chromium on PATH")
def test_a_whole_session_by_keyboard_in_chromium(server, labeller):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page()
        faults, requests = [], []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(server.address)
        tiles, accept, status = (page.locator(name) for name in (".tile", "#accept", "#status"))
        expect(tiles).to_have_count(24)
        paths = tiles.evaluate_all("tiles => tiles.map(tile => tile.title)")
        assert not labeller.file.exists()

        for key in ("2", "x", "3", "z"):
            page.keyboard.press(key)
        expect(status).to_have_text("Undone.")
        assert saved(labeller.file) == {paths[0]: "green", paths[1]: ""}
        page.keyboard.press("n")
        page.locator("#chooser input").fill(HOSTILE)
        page.keyboard.press("Enter")
        expect(page.locator("#classes span").last).to_have_text(HOSTILE)
        expect(page.locator(".tile figcaption").nth(2)).to_have_text(f"✓ {HOSTILE}")

        page.keyboard.press("Space")
        expect(page.locator("#large span")).to_have_text(paths[3])
        page.keyboard.press("Escape")
        expect(accept).to_contain_text("Accept 21 as guessed")
        page.wait_for_load_state("networkidle")
        page.keyboard.press("Enter")
        expect(tiles).to_have_count(12)
        assert set(saved(labeller.file)) == set(paths)

        page.reload()
        expect(page.locator("#left")).to_have_text("12 unlabelled")
        page.keyboard.press("m")
        expect(tiles).to_have_count(11)
        page.keyboard.press("s")
        expect(status).to_contain_text("Wrote labels.model.h5 and labels.predictions.csv")
    assert faults == [] and all(url.startswith(server.address) for url in requests)
    assert adapters.load(labeller.file.with_suffix(".model.h5")).labels_used == 23
    assert len(read_csv(labeller.file.with_suffix(".predictions.csv"))) == 36


def test_with_no_classes_at_all_the_first_labels_make_them(flat_images, vit, tmp_path):
    cache = featcache.extract(flat_images, tmp_path / "c.h5", model=vit).output
    labeller = adapters.Labeller(cache, tmp_path / "l.csv")
    first = labeller.next_images(9)
    assert {item.guess for item in first} == {""} and labeller.accuracy() is None
    labeller.record({item.row: truth(item) for item in first})
    assert all(item.guess == truth(item) for item in labeller.next_images(9))
    assert sorted(labeller.model().classes) == ["blue", "green", "red"]
