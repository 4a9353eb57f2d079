"""Rules that hold for every source, tried on seeded random ones."""

import csv
import json
import random
import re
import zipfile
from collections import Counter
from urllib.parse import quote

import numpy as np
import pytest

import featcache
from featcache import Columns, FeatcacheError
from featcache.records import Layout, SourceOptions
from featcache.sources.layouts.reader import read_layout
from featcache.sources.listing import is_absolute
from featcache.sources.source import read_source
from featcache.sources.tables.grid import Grid
from featcache.textfiles import EditableCsv
from tests.support.listings import rows_in
from tests.support.pictures import touch_images

SEEDS = range(25)
LOOK_ALIKES = [
    ["HER2+", "HER2-", "HER2", "HER2++"],
    ["ER+/PR-", "ER-/PR+", "ER-/PR-"],
    ["1.5", "15", "1-5", "-15"],
    ["C", "C#", "C++"],
    ["<5 mm", ">5 mm", "5 mm"],
    ["benign", "benign?", "benign*"],
    ["कल", "काल", "किल"],
]
TRICKY_CLASSES = [
    *("manual", "labels", "photos", "scans", "raw", "data", "mask", "no_mask", "contours", "gt"),
    *("train", "test_tube", "image", "annotations", "cat", "invoice", "unlabelled", "p53", "0"),
]


def files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def write(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read(source, root=None, groups="auto", exclude=(), keep_masks=False, **columns):
    named = Columns(**columns)
    options = SourceOptions(columns=named, groups=groups, exclude=exclude, keep_masks=keep_masks)
    return read_source(source, root, options, named).listing


def labels_of(listing):
    return list(listing.table.label_names)


def answers_in(error):
    """The options that a question offers, as arguments of `read`."""
    for name, value in re.findall(r"`(?:columns\.)?(\w+)(?:=([^`]*))?`", str(error)):
        yield {name: [value] if name == "exclude" else value or True}


@pytest.mark.parametrize("labels", LOOK_ALIKES)
def test_distinct_labels_stay_distinct(tmp_path, labels):
    paths = [f"{at}.png" for at in range(len(labels))]
    joined = write(tmp_path / "t.csv", ["path", "label"], zip(paths, labels, strict=True))
    marks = np.eye(len(labels), dtype=int).tolist()
    wide = write(
        tmp_path / "w.csv", ["path", *labels], ([p, *m] for p, m in zip(paths, marks, strict=True))
    )
    assert labels_of(read(joined)) == labels_of(read(wide, label="+".join(labels))) == labels
    for label in labels:
        expected = [label if other == label else f"no {label}" for other in labels]
        assert labels_of(read(joined, finding=label)) == expected
        assert labels_of(read(wide, finding=label)) == expected
        assert labels_of(read(wide, label=label)) == [str(int(o == label)) for o in labels]
        (tmp_path / "m.toml").write_text(
            f'rename = {{ "{label}" = "new" }}\n[[layout]]\nkind = "table"\nfiles.all = "t.csv"',
            encoding="utf-8",
        )
        assert labels_of(read(tmp_path / "m.toml")) == ["new" if o == label else o for o in labels]


def test_a_finding_that_is_spelt_two_ways_is_a_question(tmp_path):
    table = write(tmp_path / "t.csv", ["path", "label"], [("1.png", "Mass"), ("2.png", "mass|x")])
    with pytest.raises(FeatcacheError, match="may be any of 'Mass', 'mass'"):
        read(table, finding="Mass")


def test_a_class_named_after_two_others_keeps_its_name(tmp_path):
    labels = ["sea", "lion", "sea lion", "lion sea"]
    table = write(tmp_path / "t.csv", ["path", "label"], ((f"{n}.png", n) for n in labels))
    assert labels_of(read(table, several="keep")) == labels
    assert labels_of(read(table, finding="sea lion")).count("sea lion") == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_no_class_or_image_vanishes_without_a_question(tmp_path, seed):
    """The files are numbered alike in every class, as masks are. Each answer can be followed."""
    generator = random.Random(seed)
    for trial in range(8):
        classes = generator.sample(TRICKY_CLASSES, generator.randint(3, 5))
        starts = generator.choice([[""], ["set/"], ["train/", "test/"]])
        expected = {f"{s}{c}/{n}.png": c for s in starts for c in classes for n in range(2)}
        root = files(tmp_path / str(trial), expected)
        try:
            listing = read(root)
        except FeatcacheError as question:
            assert "`keep_masks`" in str(question), classes
            listing = read(root, keep_masks=True)
        assert {row.path: row.label for row in rows_in(listing)} == expected, classes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("export.csv", "path,class_name,confidence\nimages/1.png,a,\nimages/2.png,b,"),
        ("predictions.csv", "path,label\nimages/1.png,a\nimages/2.png,b"),
        ("others.csv", "path,label\nelsewhere/7.png,a"),
        ("ragged.txt", "a,b\n1"),
        ("coco.json", '{"images": [], "annotations": []}'),
        ("images/1.txt", "0 0.5 0.5 0.1 0.1"),
        ("images/1.json", '{"shapes": []}'),
        ("annotations.xml", "<annotations/>"),
        ("labels.mat", "?"),
    ],
)
def test_whatever_looks_like_labels_and_goes_unread_is_named(tmp_path, name, text):
    (files(tmp_path, ["images/1.png", "images/2.png"]) / name).write_text(text)
    listing = read(tmp_path)
    assert not listing.labels and repr(name) in " ".join(listing.notes)


def test_unread_columns_arrays_and_folders_are_named(tmp_path):
    rows = [("a/1.png", "cat", "p", "F"), ("b/2.png", "dog", "q", "M")]
    write(tmp_path / "metadata.csv", ["file_name", "label", "diagnosis", "sex"], rows)
    listing = read(files(tmp_path, ["a/1.png", "b/2.png"]))
    assert "columns 'diagnosis'." in " ".join(listing.notes)
    assert "folders 'a', 'b'" in " ".join(listing.notes)
    assert list(listing.table.columns["sex"]) == ["F", "M"]
    np.savez(tmp_path / "a.npz", images=np.zeros((2, 4, 4), "u1"), targets=[0, 1])
    assert "'targets'" in read(tmp_path / "a.npz").notes[0]


def test_a_table_that_looks_like_predictions_is_read_when_its_column_is_named(tmp_path):
    write(
        tmp_path / "t.csv", ["path", "kind", "confidence"], [("1.png", "a", ""), ("2.png", "b", "")]
    )
    assert labels_of(read(files(tmp_path, ["1.png", "2.png"]), label="kind")) == ["a", "b"]


def one_folder(root):
    return files(root, ["scans/1.png", "scans/2.png"])


def one_value(root):
    return write(root / "t.csv", ["path", "dx"], [("1.png", "a"), ("2.png", "a")])


def counters(root):
    return write(root / "t.csv", ["path", "done", "cancelled"], [("1.png", 1, 0), ("2.png", 1, 0)])


def one_array(root):
    np.savez(root / "a.npz", images=np.zeros((2, 4, 4), "u1"), labels=[3, 3])
    return root / "a.npz"


@pytest.mark.parametrize("make", [one_folder, one_value, counters, one_array])
def test_a_single_class_is_a_question_with_two_answers(tmp_path, make):
    with pytest.raises(FeatcacheError, match="is of one class") as question:
        read(source := make(tmp_path))
    counts = [len(read(source, **answer).labels) for answer in answers_in(question.value)]
    assert counts == [1, 0]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_path_is_absolute_whichever_files_are_missing(tmp_path, seed):
    generator = random.Random(seed)
    paths = [f"images/{label}/scan {n}.png" for label in "ab" for n in range(4)]
    missing = generator.sample(paths, generator.randint(0, 2))
    root = files(tmp_path / "private", set(paths) - set(missing))
    starts = ["/srv/study/", "D:\\study\\", f"{root}/", "s3://bucket/", "/data/local-files/?d="]
    start = starts[seed % len(starts)]
    rows = [(start + (quote(p) if "?" in start else p), p.split("/")[1]) for p in paths]
    if start == f"{root}/":
        rows.append(("/home/somebody/else.png", "a"))
    table = write(root / "t.csv", ["path", "label"], rows)
    for source in (table, root):
        found = list(read(source).table.path)
        assert set(found) >= set(paths) - set(missing if source == root else ())
        assert not any(is_absolute(path) or "somebody" in path for path in found)


def test_an_upload_to_label_studio_finds_its_file(tmp_path):
    rows = [("/data/upload/3/0a1b2c3d-a%201.png", "x"), ("/data/upload/3/ffffffff-b.png", "y")]
    table = write(
        files(tmp_path, ["scans/a 1.png", "scans/b.png"]) / "t.csv", ["image", "choice"], rows
    )
    assert [row[:2] for row in rows_in(read(table))] == [
        ("scans/a 1.png", "x"),
        ("scans/b.png", "y"),
    ]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ([{"id": 1, "data": {"image": "2.png"}, "annotations": [], "n": 1}], "Label Studio"),
        ({"images": [{"file_name": "1.png"}], "annotations": []}, "COCO"),
        ([{"image": "1.png", "label": [{"x": 3, "name": "a"}]}], "nested"),
    ],
)
def test_a_nested_export_is_refused_by_name(tmp_path, content, says):
    (files(tmp_path, ["1.png", "2.png"]) / "t.json").write_text(json.dumps(content, indent=1))
    with pytest.raises(FeatcacheError, match=f"{says}.*CSV"):
        read(tmp_path / "t.json")


def test_sidecars_that_disagree_with_the_folders_are_a_question(tmp_path):
    for number, label in enumerate("abab"):
        path = files(tmp_path, [name := f"0000{number // 2}/{number}.jpg"]) / name
        path.with_suffix(".json").write_text(json.dumps({"label": label}))
    with pytest.raises(FeatcacheError, match="different labels") as question:
        read(tmp_path)
    found = [read(tmp_path, **answer).labels for answer in answers_in(question.value)]
    assert found == [["00000", "00001"], ["a", "b"]]


@pytest.mark.parametrize(
    ("names", "is_one"),
    [
        (["breast.npz", "chest.npz"], False),
        (["en/train-0.npz", "fr/train-0.npz"], False),
        (["train-00000-of-00002-ab12.npz", "train-00001-of-00002-ff9e.npz"], True),
        (["Training_Set.npz", "test.npz"], True),
    ],
)
def test_containers_of_two_sets_are_a_question(tmp_path, names, is_one):
    for name in names:
        np.savez(files(tmp_path, [name]) / name, images=np.zeros((2, 4, 4), "u1"), labels=[0, 1])
    if is_one:
        assert len(read(tmp_path).table) == 4
        return
    with pytest.raises(FeatcacheError, match="different data sets") as question:
        read(tmp_path)
    assert [len(read(tmp_path, **answer).table) for answer in answers_in(question.value)] == [2, 4]


def test_archives_with_a_wrapper_each_give_the_classes_inside(tmp_path):
    for name, start in (("train.zip", "pictures/"), ("test.zip", "")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for label in "ab":
                archive.writestr(f"{start}{label}/1.png", "")
    found = Counter(row[1:3] for row in rows_in(read(tmp_path)))
    assert found == Counter((label, split) for label in "ab" for split in ("train", "test"))


def test_only_an_image_that_a_table_leaves_blank_is_healthy(tmp_path):
    files(tmp_path, [f"{n}.png" for n in range(6)])
    rows = [("0.png", "a|b", "train"), ("1.png", "", "train"), ("2.png", "#N/A", "train")]
    rows += [("3.png", "", "test"), ("4.png", "", "test")]
    write(tmp_path / "t.csv", ["path", "labels", "split"], rows)
    listing = read(tmp_path, finding="a")
    assert labels_of(listing) == ["a", "no a", "", "", "", ""]
    assert "1 rows with no finding at all as 'no a'" in " ".join(listing.notes)


@pytest.mark.parametrize(
    "form",
    ["train/patient{}/study1/x.png", "set/p10/p10000{}/s5/x.png", "x/sub-{}/x.png"],
)
def test_patients_in_a_tables_paths_are_its_groups(tmp_path, form):
    paths = [form.format(f"{n:03}").replace("p10", f"p1{n % 2}") for n in range(6)]
    table = write(tmp_path / "t.csv", ["path", "label"], zip(paths, "ababab", strict=True))
    for options in ({}, {"groups": "folders"}):
        assert len(set(read(table, **options).table.group)) == 6
    assert not any(read(table, groups="none").table.group)


def test_other_folders_in_a_tables_paths_are_pointed_out_and_classes_are_not(tmp_path):
    rows = [(f"bags/{name}/x.png", "ab"[at % 2]) for at, name in enumerate(["C1", "C2", "C3"])]
    table = write(tmp_path / "t.csv", ["path", "label"], rows)
    assert "`columns.group=2`" in read(table).notes[0]
    assert list(read(table, group="2").table.group) == ["C1", "C2", "C3"]
    assert list(read(table, groups="folders").table.group) == ["C1", "C2", "C3"]
    deeper = [(f"day{at}/{path}", label) for at, (path, label) in enumerate(rows)]
    with pytest.raises(FeatcacheError, match=r"finds no folders.*`columns.group=3`"):
        read(write(table, ["path", "label"], deeper), groups="folders")
    listing = read(write(table, ["path", "label"], [("p16/x.png", "a"), ("p53/x.png", "b")]))
    assert not any(listing.table.group) and not listing.notes


def test_a_table_beside_class_folders_still_gives_its_patients(tmp_path):
    write(tmp_path / "t.csv", ["path", "label", "patient"], [("a/1.png", 0, 7), ("b/2.png", 1, 7)])
    found = rows_in(read(files(tmp_path, ["a/1.png", "b/2.png"])))
    assert found == [("a/1.png", "a", "", "7"), ("b/2.png", "b", "", "7")]


def test_roboflows_copies_of_a_picture_are_one_group(tmp_path):
    paths = ["test/a/x_jpg.rf.0a.jpg", "train/a/x_jpg.rf.1b.jpg", "train/b/y_jpg.rf.2c.jpg"]
    table = read(files(tmp_path, paths)).table
    assert list(table.group) == ["x_jpg", "x_jpg", "y_jpg"]


def test_placeholders_for_a_patient_are_counted(tmp_path):
    patients = ["7", "#N/A", "#REF!", "unknown", "", "8"]
    rows = [(f"{at}.png", at % 2, "x", patient) for at, patient in enumerate(patients)]
    table = write(tmp_path / "t.csv", ["path", "label", "site", "patient"], rows)
    for named in ({}, {"group": "site+patient"}):
        listing = read(table, **named)
        assert [bool(group) for group in listing.table.group] == [True, *[False] * 4, True]
        assert "4 images have no patient" in listing.notes[0] and "'#N/A'" in listing.notes[0]


def class_folders(root):
    return files(root, ["a/1.png", "b/2.png"])


def split_file(root):
    (root / "s.json").write_text('{"train": [["1.png", 0, "a"], ["2.png", 1, "b"]]}')
    return root / "s.json"


def manifest(root):
    write(root / "t.csv", ["path", "label"], [("1.png", "a"), ("2.png", "b")])
    (root / "m.toml").write_text('[[layout]]\nkind = "table"\nfiles.all = "t.csv"')
    return root / "m.toml"


def no_labels(root):
    return write(root / "t.csv", ["path"], [["1.png"]])


def images_alone(root):
    np.savez(root / "a.npz", images=np.zeros((2, 4, 4), "u1"))
    return root / "a.npz"


@pytest.mark.parametrize("make", [class_folders, split_file, manifest, no_labels, images_alone])
def test_an_option_that_cannot_apply_is_refused(tmp_path, make):
    read(source := make(tmp_path))
    options = [{role: "x"} for role in ("path", "label", "split", "group", "finding")]
    options += [{role: "3"} for role in ("label", "split", "group")]
    for option in [*options, {"several": "drop"}, {"groups": "folders"}]:
        with pytest.raises(FeatcacheError):
            read(source, **option)


def test_the_reader_does_what_a_layout_says_and_no_more(tmp_path):
    grid = Grid.of_paths("t", ["train/cat/patient1/x.png", "test/test/dog/patient2/y.png"])
    layout = Layout(label=[3], group=[1], passed_through=["test/test"])
    found = [row[1:] for row in rows_in(read_layout(layout, grid, tmp_path))]
    assert found == [("patient1", "", "train"), ("patient2", "", "test")]


def test_the_layout_is_printed_and_stored_but_not_exported(tmp_path, vit, messages):
    touch_images(tmp_path / "in", ["x/train/a/1.png", "x/train/a/1_mask.png", "x/test/b/2.png"])
    output = featcache.extract(tmp_path / "in", tmp_path / "c.h5", model=vit).output
    assert (
        "labels from folder level 3; splits from folder level 2; 1 masks left out" in messages.text
    )
    with featcache.Cache(output) as cache:
        assert cache.header.dataset.layout == Layout(label=[3], split=[2], left_out={"masks": 1})
    with featcache.Cache(featcache.export(output, tmp_path / "shared.h5")) as shared:
        assert shared.header.dataset.layout is None


def test_a_csv_that_is_edited_keeps_its_separator_rows_and_mark(tmp_path):
    text = '\ufeffpath;label;note\n1.png; a ;"x;y"\n\n2.png\n'
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    assert EditableCsv.read(tmp_path / "t.csv").text().splitlines() == text.splitlines()
