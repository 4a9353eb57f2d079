"""evaluation.html says what was asked and found, and can be read on a phone and on paper."""

import numpy as np
import pytest

import adapters
import featcache
from adapters.evaluation.mistakes import MISTAKES_SHOWN, worst_mistakes
from adapters.evaluation.sentences import answer
from tests.support import browser
from tests.support.clinic import clinic

LONG_NAMES = ("no finding on the radiograph", "<b>pneumonia</b> $x$ " + "with a long name " * 4)


@pytest.mark.parametrize(("shifted", "verdict"), [(False, ": met"), (True, ": not met.")])
def test_a_promise_is_set_beside_what_was_found(shifted, verdict, tmp_path, run):
    model = adapters.fit(
        clinic(tmp_path / "a.h5", disease=3), tmp_path / "m.h5", sensitivity={"ill": 0.9}
    )
    ids = [f"q{number // 2}" for number in range(223)]
    other = clinic(tmp_path / "b.h5", disease=0.5 if shifted else 5, site=0.1, groups=ids)
    found = adapters.evaluate(model, other)
    saved = found.to_frame("predictions").query("true == 'ill'")
    said = answer(found)[1]
    assert f"asked 90%, found {(saved.label == 'ill').sum()} of {len(saved)} (" in said
    assert verdict in said and f"{model.rule.threshold.probability:.3g}" in said
    assert said in run("evaluate", tmp_path / "m.h5", other, "-o", tmp_path / "e").out
    assert said in (tmp_path / "e/evaluation.html").read_text()


def test_a_wrong_patient_is_shown_by_an_image_that_was_wrong(tmp_path):
    cache = clinic(tmp_path / "c.h5", disease=0.5, patients=120)
    images = adapters.evaluate(cache, folds=5).to_frame("predictions").set_index("path")
    found = adapters.evaluate(cache, output=tmp_path / "e", folds=5, per="group")
    shown, page = worst_mistakes(found, None), found.page.read_text()
    for mistake in shown:
        assert images.label[mistake.path] != images.true[mistake.path]
        assert mistake.patient == f"p{mistake.path.split('-')[0]}" and mistake.path in page
    wrong = (found.cases.predicted != found.cases.labels).sum()
    assert len(shown) == MISTAKES_SHOWN and f"The worst {MISTAKES_SHOWN} of {wrong}" in page


def test_a_missing_thumbnail_is_said_to_be(own_images, vit, tmp_path):
    wrong = (own_images / "test/red/testred0.png").rename(own_images / "test/blue/wrong.png")
    cache = featcache.extract(own_images, tmp_path / "c.h5", model=vit).output
    wrong.unlink()
    page = adapters.evaluate(adapters.fit(cache), cache, tmp_path, thumbnails=True).page.read_text()
    assert "test/blue/wrong.png</span><br>Its picture is missing" in page


@browser.needs_browser
@pytest.mark.parametrize("folds", [3, "site"])
def test_the_page_opens_with_its_answer_and_loses_nothing_in_print(folds, tmp_path):
    cache = clinic(tmp_path / "c.h5", site=3, confounded=True, labels=LONG_NAMES)
    found = adapters.evaluate(
        cache, output=tmp_path / "e", folds=folds, by="sex,age", method="layer-ridge,linear-probe"
    )
    with browser.opened(found.page, width=400) as page:
        assert page.locator("h1 + .answer p").all_text_contents()[:2] == answer(found)[:2]
        assert "never on both sides of a fold" in page.locator(".answer + .methods").inner_text()
        assert not browser.spills_sideways(page) and not browser.lost_in_print(page)
        widths = page.evaluate("[...document.images].map(image => image.width)")
        assert len(widths) == 4 and np.min(widths) > 250
        assert "pneumonia" not in page.locator("b b, td b, th b").all_text_contents()


def test_a_second_hospital_with_the_same_ids_is_told_of_separate_patients(tmp_path, run):
    adapters.fit(clinic(tmp_path / "a.h5"), tmp_path / "m.h5")
    command = "evaluate", tmp_path / "m.h5", clinic(tmp_path / "b.h5", site=1), "-o", tmp_path / "e"
    assert "pass --separate-patients" in run(*command).err
    assert "223 images" in run(*command, "--separate-patients").out
