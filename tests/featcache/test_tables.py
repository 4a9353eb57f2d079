import json
import unicodedata

import openpyxl
import pandas as pd
import pytest

import featcache
from featcache import Columns, FeatcacheError, internal
from featcache.sources.source import read_source
from featcache.textfiles import read_json, read_toml
from tests.support.listings import rows_in
from tests.support.pictures import touch_images

PATHS = ["images/a 1.png", "images/b.png", "images/deep/007.png"]
EXPECTED = dict(zip(PATHS, ["cat", "dog", "cat"], strict=True))


@pytest.fixture
def folder(tmp_path):
    return touch_images(tmp_path, PATHS)


def listing(folder, text, name="t.csv", **columns):
    (folder / name).write_text(text, encoding="utf-8")
    return read_source(folder / name, given_columns=Columns(**columns)).listing


def labels(folder, text, name="t.csv", **columns):
    return {entry.path: entry.label for entry in rows_in(listing(folder, text, name, **columns))}


def column(folder, header, cells, **columns):
    """The label of each row, or None if it is left out."""
    rows = [f"{at}.png,{cell}" for at, cell in enumerate(cells)]
    found = labels(folder, "\n".join([f"path,{header}", *rows]), **columns)
    return [found.get(f"{at}.png") for at in range(len(cells))]


@pytest.mark.parametrize(
    "text",
    [
        "image_id,dx\na 1,cat\nb,dog\n7,cat",
        "id,file_name,class\n1,a 1.png,cat\n2,B.PNG,dog\n3,deep/007.png,cat",
        "Scan,Diagnosis\na 1.png,cat\nb.png,dog\n007.png,cat",
        "Scan,class_id,class_name\na 1,0,cat\nb,1,dog\n007,0,cat",
        "images/a 1.png,cat\nimages/b.png,dog\nimages/deep/007.png,cat",
        "# a comment\nimages/a 1.png cat\nimages/b.png dog\nimages/deep/007.png cat",
        "cat\ta 1.png\ndog\tb.png\ncat\t007.png",
        "image,cat,dog\na 1,1.0,0.0\nb,0.0,1.0\n007,1.0,0.0",
        "image,cat,dog\na 1,1.000e+00,0\nb,0.000e+00,1\n7.0,TRUE,FALSE",
        "image,cat,dog\na 1,x,\nb,,x\n007,x,",
        'path,label,note\na 1.png,cat,\nb.png,dog,"two\nlines, really"\n007.png,cat,"ends\n"\n',
        "path,label\n" + "\n".join(f"/srv/lab/{p},{label}" for p, label in EXPECTED.items()),
        "path,label\n" + "\n".join(f"E:\\lab\\{p},{label}" for p, label in EXPECTED.items()),
        "path,label\n" + "\n".join(f"../input/{p},{label}" for p, label in EXPECTED.items()),
        "path,label\na 1.png,cat\u200b\nb.png,\ufeffdog\n007.png,cat\u00a0",
    ],
)
def test_the_same_images_and_labels_however_the_table_gives_them(folder, text):
    assert labels(folder, text) == EXPECTED


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "jsonl", "json"])
def test_other_kinds_of_file_read_as_the_csv_does(folder, suffix):
    frame = pd.DataFrame({"file_name": PATHS, "label": [1, None, 0], "patient_id": [7, 7, 8]})
    path = folder / f"t.{suffix}"
    if suffix.startswith("json"):
        frame.to_json(path, orient="records", lines=suffix == "jsonl")
    else:
        (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(path, index=False)
    found = [(entry.label, entry.group) for entry in rows_in(read_source(path).listing)]
    assert found == [("1", "7"), ("", "7"), ("0", "8")]


def test_a_workbook_may_merge_cells_and_have_a_sheet_for_each_split(folder):
    book = openpyxl.Workbook()
    book.active.append(["About these scans"])
    for name, rows in (("Train", [PATHS[0], PATHS[2]]), ("Test", [PATHS[1]])):
        sheet = book.create_sheet(name)
        for row in [("path", "label"), *((path, EXPECTED[path]) for path in rows)]:
            sheet.append(row)
    book["Train"].merge_cells("B2:B3")
    book.save(folder / "t.xlsx")
    found = [entry[1:3] for entry in rows_in(read_source(folder / "t.xlsx").listing)]
    assert found == [("cat", "train"), ("cat", "train"), ("dog", "test")]
    book["Test"].title = "Second reader"
    book.save(folder / "t.xlsx")
    with pytest.raises(FeatcacheError, match="'Train', 'Second reader' all list images"):
        read_source(folder / "t.xlsx")


@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_in_either_form(tmp_path, stored, typed):
    path = unicodedata.normalize(stored, "forêt/é.png")
    text = unicodedata.normalize(typed, f"path,label\n{path},forêt")
    ((found, label),) = labels(touch_images(tmp_path, [path]), text, label="label").items()
    assert (tmp_path / found).exists() and label == "forêt"


def test_an_id_that_two_files_share_is_settled_by_the_row_or_refused(tmp_path):
    touch_images(tmp_path, ["train/1.png", "test/1.png", "train/2.png"])
    found = labels(tmp_path, "id,label,set\n1,a,train\n1,b,test\n2,b,test")
    assert found == {"train/1.png": "a", "test/1.png": "b", "2": "b"}
    with pytest.raises(FeatcacheError, match=r"'1' may be any of 'test/1\.png', 'train/1\.png'"):
        labels(tmp_path, "id,label\n1,a")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('path,label,note\na.png,x,"big\nb.png,y,\nc.png,x,2"\nd.png,y,', "line 2: a quote"),
        ('note,path,label\n"big,a.png,x\n2",b.png,y', "line 2: a quote"),
        ("path,diagnosis,target\na.png,x,0\nb.png,y,0", "which of 'diagnosis', 'target'"),
        ("left,right,label\na.png,b.png,x", "which of 'left', 'right'"),
        ("a.png 1 2\nb.png 3 4", "the other columns are '2', '3'.*`columns.label=2`"),
        ("path,label\na.png,x|y\nb.png,y", "of 2 rows, 1 have several labels"),
        ("path,label\na.png,x; y\nb.png,y", "1 have several labels"),
        ("path,tags\na.png,x y\nb.png,y\nc.png,x", "1 have several labels"),
        ("path,x,y\n" + "a.png,1,0\n" * 5 + "b.png,0,1?", "the class column 'y' holds '1[?]'"),
        ("path,x,y\na.png,1,1\nb.png,0,0\nc.png,-1,0", "1 have none .* 1 have an uncertain"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, text, says):
    with pytest.raises(FeatcacheError, match=says):
        listing(tmp_path, text)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "0.0", "1.00", "1", "NA", "#N/A"], ["0", "0", "1", "1", "", ""]),
        (["1.0", "2.0", "nan"], ["1.0", "2.0", ""]),
        (["1", "01", "1.1", "1.10"], ["1", "01", "1.1", "1.10"]),
        (["NA", "EU", "#REF!", '"tench, Tinca"'], ["NA", "EU", "", "tench, Tinca"]),
    ],
)
def test_spellings_and_gaps_make_no_false_class(tmp_path, cells, expected):
    assert column(tmp_path, "label", cells) == expected


@pytest.mark.parametrize(
    ("header", "cells"),
    [("label", ["a", "b|a", "a|b", "b", ""]), ("a,b", ["1,0", "1,1", "1,1", "0,1", ","])],
)
def test_rows_with_several_labels_are_read_as_the_user_chooses(tmp_path, header, cells):
    assert column(tmp_path, header, cells, finding="A") == ["a", "a", "a", "no a", "no a"]
    assert column(tmp_path, header, cells, several="drop") == ["a", None, None, "b", ""]
    assert column(tmp_path, header, cells, several="keep") == ["a", "a|b", "a|b", "b", ""]


def test_an_uncertain_finding_is_not_an_absent_one(tmp_path):
    cells = ["1.0,", "-1.0,1.0", "0.0,-1.0"]
    assert column(tmp_path, "a,b", cells, finding="a") == ["a", None, "no a"]


def test_only_the_class_columns_that_are_named_are_read(tmp_path):
    assert column(tmp_path, "a,b,c", ["1,0,0", "0,0,1"], label="a") == ["1", "0"]
    assert column(tmp_path, "a,b,male", ["1,0,1", "0,1,0"], label="a+b") == ["a", "b"]


def test_a_column_of_names_gives_the_wording_of_class_numbers(tmp_path):
    text = "Filename,Label,ClassName\na.png,0,SeaLake\nb.png,1,Forest"
    assert listing(tmp_path, text).wording == {"0": "sea lake", "1": "forest"}


def test_corrections_and_predictions_read_the_same_tables(cache, images, tmp_path):
    rows = [{"scan": "testred0", "verdict": "blue"}, {"scan": "valred1", "verdict": "green"}]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    named, paths = Columns("scan", "verdict"), ["test/red/testred0.png", "val/red/valred1.png"]
    with featcache.Cache(cache) as opened:
        corrected = internal.table_for(opened, [path], named)
        changed = corrected.label != opened.images.label
    assert sorted(corrected.path[changed]) == paths
    assert internal.QueryImages([path], images, named).paths == paths


def test_a_suggestion_that_is_not_filled_in_changes_nothing(cache, tmp_path, messages):
    def unlabelled(header):
        (tmp_path / "t.csv").write_text(f"{header}\ntest/red/testred0.png,,blue,")
        with featcache.Cache(cache) as opened:
            return (~internal.table_for(opened, [tmp_path / "t.csv"]).labelled).sum()

    assert unlabelled("path,label,guess,status") == 0 and "not reading" not in messages.text
    assert unlabelled("path,label,note,status") == 1


def test_text_past_a_limit_is_refused(tmp_path):
    with open(tmp_path / "t.csv", "wb") as file:
        file.truncate(4 * 1024**3)
    with pytest.raises(FeatcacheError, match="bytes is past the limit"):
        read_source(tmp_path / "t.csv")
    for text in (".".join(["a"] * 40_000) + " = 1", "[" + " . ".join(['"a"'] * 40_000) + "]"):
        (tmp_path / "t.toml").write_text(text)
        with pytest.raises(FeatcacheError, match="a key is past the limit"):
            read_toml(tmp_path / "t.toml")
    for read, start in ((read_json, ""), (read_toml, "a = ")):
        (tmp_path / "t").write_text(start + "9" * 5000)
        with pytest.raises(FeatcacheError, match="5000 digits"):
            read(tmp_path / "t")
