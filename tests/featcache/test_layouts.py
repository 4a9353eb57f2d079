"""What a tree of folders means."""

import io
import sys

import numpy as np
import pytest

from adapters.commands.console import printable
from featcache import Columns, FeatcacheError
from featcache.records import SourceOptions
from featcache.sources.source import read_source, wording_notes
from tests.support.listings import classes_of, rows_in
from tests.support.pictures import touch_images


def listing(root, paths, files=None, exclude=(), classes=(), **columns):
    touch_images(root, paths)
    for name, text in (files or {}).items():
        (root / name).write_text(text)
    options = SourceOptions(
        columns=Columns(**columns), exclude=list(exclude), classes=list(classes)
    )
    return read_source(root, None, options, options.columns).listing


def meanings(root, paths, files=None, **options):
    entries = rows_in(listing(root, paths, files, **options))
    return {entry.path: " ".join(entry[1:]).strip() for entry in entries}


@pytest.mark.parametrize(
    "expected",
    [
        {"x_train/x_train/a/1.png": "a train", "x_test/b/2.png": "b test", "x_pred/3.png": ""},
        {"train2017/a/1.png": "a train", "val2017/b/2.png": "b val"},
        {"train/a/1.png": "a train", "test/b/2.png": "b test", "unlabelled/day1/3.png": ""},
        {"TrainImages/all/a/1.png": "a train", "Holdout/all/b/2.png": "b test"},
        {"bus/1.png": "bus", "train/2.png": "train", "test_tube/3.png": "test_tube"},
        {"bullet_train/1.png": "bullet_train", "freight_train/2.png": "freight_train"},
        {"train/train/1.png": "train train", "train/bus/2.png": "bus train"},
        {"with_mask/1.png": "with_mask", "without_mask/1.png": "without_mask"},
        {"labels/1.png": "labels", "photos/2.png": "photos"},
    ],
)
def test_splits_and_classes_are_told_apart(tmp_path, expected):
    assert meanings(tmp_path, expected) == expected


@pytest.mark.parametrize(
    "tops", [("patient1", "patient2"), ("8863", "8864", "8865"), ("Oslo", "Rome")]
)
def test_classes_inside_patients_are_asked_about_and_chosen_by_level(tmp_path, tops):
    expected = {f"{top}/{label}/x.png": f"{label}  {top}" for top in tops for label in "01"}
    with pytest.raises(
        FeatcacheError, match=r"`columns.label=2` for the second.*`columns.group=1`"
    ):
        listing(tmp_path, expected)
    assert meanings(tmp_path, [], label="2", group="1") == expected


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a/{}.jpg", "a/{}-seg.png"),
        ("a/{}.jpg", "a/{}_GroundTruth.png"),
        ("a/{}_sat.jpg", "a/{}_label.png"),
        ("a/img_{}.jpg", "a/mask_{}.png"),
        ("a/images/{}.jpg", "a/annotations/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("Set_Input/{}.jpg", "Set_GroundTruth/{}_segmentation.png"),
        ("train/{}.jpg", "train_masks/{}.png"),
    ],
)
def test_masks_under_other_names_are_left_out_and_counted(tmp_path, image, mask):
    found = listing(
        tmp_path, [form.format(n) for form in (image, mask) for n in "12"], label="none"
    )
    assert [entry.path for entry in rows_in(found)] == [image.format(n) for n in "12"]
    assert "Left out 2 masks" in found.notes[0]


@pytest.mark.parametrize(("other", "glob"), [("images/{}_rim", "*_rim.*"), ("rims/{}", "rims")])
def test_masks_under_an_unknown_name_are_pointed_out(tmp_path, other, glob):
    paths = [f"{form.format(n)}.png" for form in ("images/{}", other) for n in "12"]
    assert f"`exclude={glob}`" in listing(tmp_path, paths).notes[0]
    assert len(rows_in(listing(tmp_path, [], exclude=[glob]))) == 2


def test_every_file_that_could_be_an_image_is_listed_or_counted(tmp_path):
    touch_images(tmp_path, ["a/1.tif", "a/2.png"])
    (tmp_path / "a/1.tif").rename(tmp_path / "a/1.scan")
    for name in ("a/2.npy", "a/3.npy", "labels.npy"):
        np.save(tmp_path / name, np.eye(3))
    found = listing(tmp_path, [], {"a/4.czi": "?", "README": "?", "notes.txt": "?"}, classes="a")
    assert [entry.path for entry in rows_in(found)] == ["a/1.scan", "a/2.png", "a/3.npy"]
    assert "Skipped 3 files" in found.notes[0] and "2 .npy, 1 .czi" in found.notes[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"labels.csv": "id,class\nx,a\ny,b"}, {"x.png": "a", "y.png": "b", "z.png": ""}),
        ({"list.txt": "x.png a\ny.png b"}, {"part_1/x.png": "a", "part_2/y.png": "b"}),
        (
            {"train.csv": "id,label\n1,a", "test.csv": "id,label\n1,b"},
            {"train/1.png": "a train", "test/1.png": "b test"},
        ),
        (
            {
                f"{s}/metadata.jsonl": f'{{"file_name": "1.png", "label": "{s[1]}"}}'
                for s in ("train", "val")
            },
            {"train/1.png": "r train", "val/1.png": "a val"},
        ),
        ({"x.cls": "3", "y.cls": "4"}, {"x.png": "3", "y.png": "4"}),
        ({"t.csv": "path,label\na/x.png,0\nb/y.png,1"}, {"a/x.png": "a", "b/y.png": "b"}),
        ({"images.txt": "1 a/x.png\n2 a/y.png"}, {"a/x.png": "a", "a/y.png": "a", "b/z.png": "b"}),
        ({"out.csv": "path,label,confidence\nx.png,a,0.9"}, {"x.png": ""}),
        ({"sample_submission.csv": "id,label\nx,0"}, {"x.png": ""}),
    ],
)
def test_labels_in_a_list_beside_the_images(tmp_path, files, expected):
    assert meanings(tmp_path, expected, files) == expected


def test_lists_that_disagree_with_the_folders_or_each_other_need_a_choice(tmp_path):
    paths, text = ["a/x.png", "a/y.png", "b/z.png"], "id,label\nx,p\ny,q\nz,q"
    with pytest.raises(
        FeatcacheError, match=r"different labels.*`columns.label=1`.*`columns.label=label`"
    ):
        listing(tmp_path, paths, {"t.csv": text})
    assert listing(tmp_path, [], label="1").labels == ["a", "b"]
    assert listing(tmp_path, [], label="label").labels == ["p", "q"]
    assert listing(tmp_path, [], exclude=["t.csv"]).labels == ["a", "b"]
    with pytest.raises(FeatcacheError, match="list the same images"):
        listing(tmp_path / "flat", ["x.png", "y.png", "z.png"], {"1.csv": text, "2.csv": text})


@pytest.mark.parametrize(
    ("labels", "wording", "says"),
    [
        (["001.Sooty_Tern", "002.Wren"], ["sooty tern", "wren"], "numbering"),
        (["n02085620-Pug", "n02085782-Saluki"], ["pug", "saluki"], "numbering"),
        (["c0", "c1"], ["c0", "c1"], "`wording=c0=WORDS`"),
        (["class_1", "class_2"], ["class 1", "class 2"], "look like codes"),
        (["1 Euro", "2 Euro"], ["1 euro", "2 euro"], None),
        (["cat", "dog"], ["cat", "dog"], None),
    ],
)
def test_codes_and_numbering_never_become_prompts_silently(tmp_path, labels, wording, says):
    source = read_source(touch_images(tmp_path, [f"{label}/x.png" for label in labels]))
    classes = classes_of(source)
    notes = wording_notes(classes, source, {})
    assert [name.wording for name in classes] == wording
    assert says in notes[0] if says else not notes
    assert not wording_notes(classes, source, dict.fromkeys(labels, "words"))


def test_naming_the_level_of_the_splits_does_not_settle_that_of_the_classes(tmp_path):
    paths = [f"{site}/train/{label}/1.png" for site in "xy" for label in "ab"]
    with pytest.raises(FeatcacheError, match=r"`columns.label=3` for 'a', 'b'"):
        listing(tmp_path, paths, split="2")
    assert set(meanings(tmp_path, [], split="2", label="3").values()) == {"a train", "b train"}


def test_names_that_a_terminal_cannot_show_are_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert printable("é 肺") == "é \\u80ba"
