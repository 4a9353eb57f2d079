import json
import os
from types import SimpleNamespace

import pytest

from featcache import Columns, FeatcacheError
from featcache.internal import limits
from featcache.records import SourceOptions
from featcache.sources import source as source_module
from featcache.sources.source import read_source
from tests.support.listings import classes_of, rows_in
from tests.support.pictures import touch_images

CLEAN = "path,label,split,group\na/1.png,NA,train,p1\na/2.png,01,test,\nb/3.png,None,val,007\nb/4.png,,,\n"
ROWS = {
    ("a/1.png", "NA", "train", "p1"),
    ("a/2.png", "01", "test", ""),
    ("b/3.png", "None", "val", "007"),
    ("b/4.png", "", "", ""),
}


def read(source, root=None, columns=Columns(), wording=None, **options):
    found = read_source(source, root, SourceOptions(**options), columns)
    return SimpleNamespace(**vars(found), classes=classes_of(found, wording))


def labelled(root, paths, **selection):
    entries = rows_in(read(touch_images(root, paths), **selection).listing)
    return {entry.path: (entry.label, entry.split) for entry in entries}


def table(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text.encode())
    return read(tmp_path / "t.csv", **options).listing


def test_clutter_is_ignored_and_never_a_class(tmp_path):
    clutter = [
        ".ipynb_checkpoints/a.png",
        "cat/.ipynb_checkpoints/a.png",
        "__MACOSX/cat/a.png",
        "cat/._a.png",
    ]
    touch_images(tmp_path, clutter)
    for name in (".DS_Store", "cat/Thumbs.db", "labels.csv", "cat/README"):
        (tmp_path / name).write_text("x")
    assert labelled(tmp_path, ["cat/a.png", "dog/b.JPG"]) == {
        "cat/a.png": ("cat", ""),
        "dog/b.JPG": ("dog", ""),
    }


def test_masks_are_left_out_and_counted_unless_kept(tmp_path):
    real = ["a/x (1).png", "a/face_mask.png", "with_mask/y.png", "b/images/z.png"]
    masks = ["a/x (1)_mask.png", "a/x (1)_mask_1.png", "b/masks/z.png"]
    assert set(labelled(tmp_path, real + masks)) == set(real)
    assert "Left out 3 masks" in read(tmp_path).listing.notes[0]
    assert len(labelled(tmp_path, [], keep_masks=True)) == 7


@pytest.mark.parametrize("glob", ["*_seg.png", "b/x*", "B/X_SEG.PNG"])
def test_exclude_matches_names_and_paths(tmp_path, glob):
    assert set(labelled(tmp_path, ["a/x.png", "b/y.png", "b/x_seg.png"], exclude=[glob])) == {
        "a/x.png",
        "b/y.png",
    }


@pytest.mark.parametrize(
    "expected",
    [
        {
            "Training/a/1.png": ("a", "train"),
            "VALID/b/2.png": ("b", "val"),
            "Testing/a/3.png": ("a", "test"),
        },
        {"a/train/1.png": ("a", "train"), "b/test/2.png": ("b", "test")},
        {"archive/data/train/a/1.png": ("a", "train"), "archive/data/test/b/2.png": ("b", "test")},
        {
            "train/train/a/1.png": ("a", "train"),
            "train/train/b/1.png": ("b", "train"),
            "test/2.png": ("", "test"),
        },
        {"a/visit1/1.png": ("a", ""), "b/2.png": ("b", ""), "loose.png": ("", "")},
        {"train/image/1.png": ("image", "train"), "train/text/2.png": ("text", "train")},
        {"1.png": ("", ""), "2.png": ("", "")},
        {"images/1.png": ("", "")},
    ],
)
def test_labels_and_splits_come_from_the_folders(tmp_path, expected):
    assert labelled(tmp_path, expected) == expected


@pytest.mark.parametrize(
    ("paths", "says"),
    [
        (["train/a/1.png", "extra/a/2.png"], "beside other folders"),
        (["x/train/a/1.png", "y/train/a/2.png"], "which of these folders is the class"),
        (["train/Normal/1.png", "test/NORMAL/2.png"], "differ only in case"),
        ([], "found no images"),
    ],
)
def test_an_ambiguous_tree_is_explained(tmp_path, paths, says):
    with pytest.raises(FeatcacheError, match=says):
        labelled(tmp_path, paths)


def test_labels_stay_as_typed_and_wording_is_readable_and_settable(tmp_path):
    touch_images(
        tmp_path,
        [f"{name}/x.png" for name in ("10", "2", "1", "AnnualCrop", "no_tumor", "cafe\u0301")],
    )
    assert [
        (name.label, name.wording) for name in read(tmp_path, wording={"1": "mild"}).classes
    ] == [
        ("1", "mild"),
        ("2", "2"),
        ("10", "10"),
        ("AnnualCrop", "annual crop"),
        ("café", "café"),
        ("no_tumor", "no tumor"),
    ]


def test_links_are_followed_without_loops(tmp_path):
    touch_images(tmp_path, ["elsewhere/1.png", "set/a/2.png"])
    os.symlink(tmp_path / "elsewhere", tmp_path / "set/b")
    os.symlink(tmp_path / "set", tmp_path / "set/a/loop")
    os.symlink(tmp_path, tmp_path / "set/a/up")
    assert labelled(tmp_path / "set", []) == {"a/2.png": ("a", ""), "b/1.png": ("b", "")}


def test_a_drive_that_gives_every_folder_the_inode_zero_is_listed(tmp_path, monkeypatch):
    touch_images(tmp_path, ["set/a/1.png", "set/b/2.png", "other/3.png"])
    real_stat = os.stat

    def stat(*args, **options):
        mode, _, *others = real_stat(*args, **options)
        return os.stat_result((mode, 0, *others))

    monkeypatch.setattr(os, "stat", stat)
    assert labelled(tmp_path / "set", []) == {"a/1.png": ("a", ""), "b/2.png": ("b", "")}
    with pytest.raises(FeatcacheError, match="leave out `root`"):
        read(tmp_path / "set", tmp_path / "other")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Study 7, second reading,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("path,label,split", " Path ,LABEL,Split").replace("train", "Training"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\na/", "\n./a/"),
        CLEAN + CLEAN,
        "".join(f"{at or ''},{line},\n" for at, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text):
    entries = rows_in(table(tmp_path, text))
    assert set(entries) == ROWS and len(entries) == 4


def test_other_column_names_are_given_by_option(tmp_path):
    text = CLEAN.replace("path,label,split,group", "file,Finding,fold,Patient ID")
    assert (
        set(
            rows_in(table(tmp_path, text, columns=Columns("file", "finding", "fold", "patient_id")))
        )
        == ROWS
    )
    assert "reader" in table(tmp_path, CLEAN.replace("group", "reader")).table.columns


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("scan,label\na,x\n", "no header with a column 'path'"),
        ("path,verdict\na.png,x\n", "`columns.label=verdict`"),
        ("path,label,label\na.png,x,y\n", "two columns"),
        ("path,label\na,b.png,x\n", "line 2: more cells"),
        ('path,label\na.png,"x\nb.png,y\n', "quote is left open"),
        ("path,label,split\na.png,x,holdout\n", "line 2: the split 'holdout'"),
        ("path,label,split\na.png,x,train\nb.png,x,\n", "not 'b.png'"),
        ("path,label\na.png,Cat\nb.png,cat\n", "differ only in case"),
        ("path,label\n,cat\n", "a label with no path"),
    ],
)
def test_an_ambiguous_table_is_explained(tmp_path, text, says):
    with pytest.raises(FeatcacheError, match=says):
        table(tmp_path, text)


def test_absolute_paths_become_relative(tmp_path):
    alice = touch_images(tmp_path / "alice", ["a/1.png", "b/2.png"])
    (tmp_path / "lists").mkdir()
    listing = table(tmp_path / "lists", f"path,label\n{alice}/a/1.png,x\n{alice}/b/2.png,y\n")
    assert [entry.path for entry in rows_in(listing)] == ["a/1.png", "b/2.png"]
    assert listing.root == alice


def test_a_split_file_keeps_its_class_order_and_finds_its_images(tmp_path):
    rows = {
        "train": [["z/1.png", 3, "missile"], ["y/2.png", 1, "tank"]],
        "test": [["x/3.png", 7, "missile"]],
    }
    (tmp_path / "split.json").write_text(json.dumps(rows))
    touch_images(tmp_path / "2750", ["z/1.png"])
    found = read(tmp_path / "split.json")
    assert [(c.label, c.wording) for c in found.classes] == [
        ("tank", "tank"),
        ("missile (3)", "missile"),
        ("missile (7)", "missile"),
    ]
    assert found.listing.root == tmp_path / "2750"
    assert len(found.listing.split_file_sha256) == 64


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    assert limits.MAX_CLASSES > 21_841  # ImageNet-21k
    monkeypatch.setattr(source_module, "MAX_CLASSES", 2)
    with pytest.raises(FeatcacheError, match="3 classes is past the limit of 2"):
        table(tmp_path, CLEAN)
