"""Descriptive columns: which a cache keeps, and what `target`, `where` and `labels` make of them."""

import shutil

import numpy as np
import pytest
import torch

import adapters
import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.partition import Partition, unlabelled_rows
from adapters.labelling.ledger import Ledger
from featcache import Cache, Columns, FeatcacheError
from featcache.extraction import encoding
from featcache.internal import csv_text, table_for
from tests.support.caches import read_csv
from tests.support.pictures import COLOURS, colour_folders, save

CPU = torch.device("cpu")
ROWS = [
    {
        "path": f"{number}.png",
        "dx": list(COLOURS)[number % 3],
        "patient_id": f"p{number // 2}",
        "name": f"Smith {number // 2}",
        "sex": "FM"[number // 2 % 2],
        "view": ["PA", "AP", "L", "AP"][number % 4],
        "depth": ["", "1", "2.0", "2"][number // 6],
        "folder": "/home/smith/scans",
    }
    for number in range(24)
]


def written(path, rows, *columns):
    columns = columns or list(rows[0])
    path.write_text(csv_text([columns, *([row[name] for name in columns] for row in rows)]))
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    for row in ROWS:
        save(folder / row["path"], key=f"clinic {row['path']}", colour=COLOURS[row["dx"]])
    return written(folder / "all.csv", ROWS)


@pytest.fixture(scope="module")
def extracted(source, vit):
    return featcache.extract(source, source.with_name("clinic.h5"), model=vit).output


@pytest.fixture
def clinic(extracted, tmp_path):
    with Cache(shutil.copy(extracted, tmp_path / "clinic.h5")) as cache:
        yield cache


def columns_of(cache):
    return list(featcache.info(cache)["columns"])


def test_a_cache_keeps_what_describes_people_and_nothing_that_names_one(clinic, run):
    table = clinic.table().fillna("").set_index("path")
    assert list(table.columns) == [
        "label",
        "split",
        "group",
        "sha256",
        "dx",
        "sex",
        "view",
        "depth",
    ]
    assert all(
        table.at[row["path"], name] == row[name] for row in ROWS for name in table.columns[4:]
    )
    assert b"mith" not in clinic.path.read_bytes()
    assert "view (3 values)" in run("info", clinic.path).out


def test_columns_are_added_and_dropped_with_no_encoder(clinic, source, monkeypatch, messages):
    monkeypatch.setattr("featcache.extraction.options.names_the_same", lambda *_: True)
    monkeypatch.setattr(encoding, "load_encoders", None)
    featcache.extract(source, clinic.path)
    assert "Leaving out the columns 'name', 'folder'" in messages.text
    featcache.extract(source, clinic.path, keep_columns="name")
    assert columns_of(clinic.path) == ["dx", "name", "sex", "view", "depth"]
    sites = [row | {"site": "ab"[at % 2]} for at, row in enumerate(ROWS)]
    featcache.extract(written(source.with_name("s.csv"), sites, "path", "dx", "site"), clinic.path)
    assert set(columns_of(clinic.path)) == {"dx", "name", "sex", "view", "depth", "site"}
    featcache.extract(source, clinic.path, keep_columns="none")
    assert columns_of(clinic.path) == []
    for name, says in (("sx", "'sex'"), ("folder", "absolute paths")):
        with pytest.raises(FeatcacheError, match=says):
            featcache.extract(source, clinic.path, keep_columns=[name])


def test_an_export_keeps_only_the_columns_that_it_is_given(clinic, tmp_path, run):
    assert columns_of(featcache.export(clinic, tmp_path / "bare.h5")) == []
    assert (
        run("export", clinic.path, "-o", tmp_path / "e.h5", "--keep-columns", "sex,view").code == 0
    )
    assert columns_of(tmp_path / "e.h5") == ["sex", "view"]


def test_a_merge_fills_gaps_and_empties_what_the_caches_disagree_on(tmp_path):
    features = np.random.default_rng(0).random((4, 3))
    one = {"sex": ["F", None, "M"], "age": [1, 2, 3]}
    other = {"sex": ["F", "F", "M"], "site": "xyz"}
    caches = [
        featcache.from_arrays(tmp_path / "a.h5", features[:3], paths="abc", columns=one),
        featcache.from_arrays(tmp_path / "b.h5", features[1:], paths="bcd", columns=other),
    ]
    merged = featcache.merge(caches, tmp_path / "m.h5").table().fillna("")
    assert merged[["path", "sex", "age", "site"]].values.tolist() == [
        ["a", "F", "1", ""],
        ["b", "F", "2", "x"],
        ["c", "", "3", "y"],
        ["d", "M", "", "z"],
    ]


def test_a_target_replaces_the_labels_the_classes_and_their_prompts(clinic):
    dataset = Dataset(clinic, CPU, target="Depth", every_class=True)
    expected = {row["path"]: row["depth"].removesuffix(".0") for row in ROWS}
    assert dict(zip(dataset.images.path, dataset.images.label_names, strict=True)) == expected
    assert dataset.labels == dataset.without_prompts == ["1", "2"] and not dataset.prompts.sets
    assert not Dataset(clinic, CPU, target="dx").without_prompts
    with pytest.raises(FeatcacheError, match=r"no column 'age'.*'sex', 'view'"):
        table_for(clinic, target="age")


def test_another_target_gets_prompts_of_its_own_which_last(clinic, source, tmp_path, run):
    advice = Dataset(clinic, CPU, target="sex").how_to_add_prompts()
    assert advice == "`add_prompts()` with `target=sex` and `classes=F,M`"
    options = "--target", "sex", "--classes", "F,M", "--wording", "F=woman"
    assert run("prompts", clinic.path, *options).code == 0
    featcache.extract(source, clinic.path, name="again")
    shared = featcache.export(clinic.path, tmp_path / "e.h5", keep_columns="sex")
    with featcache.merge([shared, clinic.path], tmp_path / "m.h5") as merged:
        dataset = Dataset(merged, CPU, target="sex")
        assert not dataset.without_prompts and merged.classes == clinic.classes
        assert dataset.texts.sets["templates"].sentence[0] == "a photo of a woman."
    assert not featcache.info(featcache.export(clinic.path, tmp_path / "bare.h5"))["targets"]


@pytest.mark.parametrize(
    "where",
    [
        {"view": ["PA", "AP"], "depth": 2},
        ["view=pa, AP", "depth=2"],
        {"view": "PA,AP", "depth": [2.0]},
    ],
    ids=str,
)
def test_where_picks_the_rows_that_meet_every_condition(where, clinic):
    images = table_for(clinic, where=where)
    expected = {row["path"] for row in ROWS if row["view"] != "L" and row["depth"].startswith("2")}
    assert set(images.path[images.picked]) == set(images.path[images.labelled]) == expected


@pytest.mark.parametrize(
    ("where", "says"),
    [
        ("view=XR", "no value 'XR'. It has 'AP', 'L', 'PA'"),
        ("vue=PA", "no column 'vue'"),
        ("view", "has no '='"),
        (["view=PA", "view=AP"], "No row"),
    ],
)
def test_a_where_that_cannot_be_met_says_what_there_is(where, says, clinic):
    with pytest.raises(FeatcacheError, match=says):
        table_for(clinic, where=where)


def test_rows_that_are_not_picked_are_never_used_but_still_leak(tmp_path):
    rows = {
        "free": ("a", "train", "p", "in"),
        "leaks": ("b", "train", "q", "in"),
        "other": ("b", "train", "r", "out"),
        "hidden test": ("b", "test", "q", "out"),
        "scored": ("a", "test", "s", "in"),
        "new": ("", "", "t", "in"),
        "hidden new": ("", "", "u", "out"),
    }
    labels, splits, groups, side = zip(*rows.values(), strict=True)
    given = {"labels": labels, "splits": splits, "groups": groups, "columns": {"side": side}}
    cache = featcache.from_arrays(tmp_path / "c.h5", np.eye(7), paths=list(rows), **given)
    images = Dataset(cache, CPU, where="side=in").images
    used = [*Partition(images).sides(0)[:2], unlabelled_rows(images)]
    assert [list(images.path[some]) for some in used] == [["free"], ["scored"], ["new"]]


def test_a_labels_table_brings_all_its_columns(clinic, tmp_path):
    images = table_for(clinic, [written(tmp_path / "t.csv", ROWS, "path", "name")], target="name")
    assert len(images.classes) == 12
    with pytest.raises(FeatcacheError, match="no labels are read from the columns"):
        table_for(clinic, [tmp_path / "t.csv"])


def test_table_options_with_nothing_to_work_on_are_refused(clinic):
    for columns in (Columns(finding="red"), Columns(group="sex"), Columns(several="drop")):
        with pytest.raises(FeatcacheError, match="`labels`"):
            table_for(clinic, columns=columns)
    images = table_for(clinic, columns=Columns(finding="red"), target="label")
    assert set(images.classes) == {"red", "no red"}


ODD_ROWS = [
    {"scan": row["path"], "verdict": row["dx"] + "|grey" * (at % 4 == 0), "study_id": at // 2}
    for at, row in enumerate(ROWS)
]


@pytest.mark.parametrize(
    ("choice", "options"),
    [
        ({"finding": "grey"}, {"exclude": "1?.png"}),
        ({"several": "drop"}, {}),
        ({"several": "keep"}, {"train_per_class": 1}),
    ],
    ids=str,
)
def test_the_table_that_built_a_cache_is_accepted_as_it_is(choice, options, source, vit, tmp_path):
    twice = {"scan": "0.png", "verdict": "blue", "study_id": 0}
    table = written(source.with_name("odd.csv"), [*ODD_ROWS, twice])
    columns = Columns("scan", "verdict", **choice)
    featcache.extract(
        table, tmp_path / "c.h5", model=vit, columns=columns, groups="none", **options
    )
    with Cache(tmp_path / "c.h5") as cache:
        assert list(table_for(cache, [table]).label_names) == list(cache.images.label_names)
        fix = written(tmp_path / "fix.csv", [{"path": cache.images.path[0], "label": "other"}])
        assert table_for(cache, [fix]).label_names[0] == "other"


def test_rows_that_the_cache_lacks_are_counted_unless_hardly_any_match(clinic, tmp_path, messages):
    strangers = [{"path": f"x{number}.png", "dx": "pink"} for number in range(100)]
    some, hardly = (
        written(tmp_path / f"{count}.csv", ROWS[:count] + strangers, "path", "dx")
        for count in (9, 1)
    )
    assert table_for(clinic, [some]).classes == clinic.images.classes
    assert "100 of its 109 rows" in messages.text
    with pytest.raises(FeatcacheError, match="holds no image"):
        table_for(clinic, [hardly])


def test_labelling_another_target_writes_its_own_column(clinic, tmp_path):
    ledger = Ledger(clinic, [tmp_path / "mine.csv"], Columns(), target="depth")
    row = int(np.flatnonzero(ledger.labels < 0)[0])
    ledger.allow(np.array([row]))
    ledger.record({row: "2"}, {})
    assert read_csv(ledger.file) == [{"path": clinic.images.path[row], "depth": "2"}]
    assert ledger.dataset().images.label_names[row] == "2"


def test_info_describes_a_model(clinic, tmp_path, run):
    adapters.fit(clinic, tmp_path / "m.h5", method="layer-ridge")
    described = featcache.info(tmp_path / "m.h5")
    assert (described["kind"], described["classes"]) == ("model", clinic.classes)
    assert "24 labels" in run("info", tmp_path / "m.h5").out


def test_under_a_finding_an_empty_cell_is_healthy_and_a_row_with_no_entry_is_not(tmp_path):
    features = np.random.default_rng(0).random((4, 3))
    seen = {"seen": ["mass|cyst", "cyst", ""]}
    caches = [
        featcache.from_arrays(tmp_path / "a.h5", features[:3], paths="abc", columns=seen),
        featcache.from_arrays(tmp_path / "b.h5", features[2:], paths="cd"),
    ]
    with featcache.merge(caches[::-1], tmp_path / "m.h5") as merged:
        images = table_for(merged, columns=Columns(finding="mass"), target="seen")
        assert merged.table().seen.count() == 2
    labels = dict(zip(images.path, images.label_names, strict=True))
    assert labels == {"a": "mass", "b": "no mass", "c": "no mass", "d": ""}


def test_a_tables_labels_count_under_a_target_only_when_they_are_named(clinic, tmp_path):
    rows = [{"path": "0.png", "label": "blue|green", "sex": "X"}]
    table = written(tmp_path / "t.csv", rows)
    assert table_for(clinic, [table], target="sex").classes == ("F", "M", "X")
    found = table_for(clinic, [table], Columns(finding="green"), target="label")
    assert found.label_names[found.path == "0.png"] == "green"


@pytest.mark.parametrize("said", [Columns(label="none"), Columns(label="1")])
def test_what_was_said_of_folders_does_not_hide_a_tables_cells(said, vit, tmp_path):
    folder = colour_folders(tmp_path / "images", {"": 1})
    featcache.extract(folder, tmp_path / "c.h5", model=vit, columns=said, groups="none")
    with Cache(tmp_path / "c.h5") as cache:
        row = {"path": cache.images.path[0], "dx": "other", "patient_id": "p1"}
        images = table_for(cache, [written(tmp_path / "t.csv", [row])])
        assert (images.label_names[0], images.group[0]) == ("other", "p1")
        (tmp_path / "bare.txt").write_text("".join(f"{path} other\n" for path in cache.images.path))
        assert set(table_for(cache, [tmp_path / "bare.txt"]).label_names) == {"other"}


def test_a_table_may_bring_just_the_column_that_evaluate_splits_by(clinic, tmp_path):
    rows = [{"path": row["path"], "ward": "ab"[at // 12]} for at, row in enumerate(ROWS)]
    table = written(tmp_path / "t.csv", rows)
    assert adapters.evaluate(clinic, folds=2, by="sex,ward", labels=table).subgroups


def test_a_columns_case_never_makes_a_second_one(clinic, source, tmp_path):
    def of(path, **columns):
        features = np.random.default_rng(len(path.name)).normal(size=(2, 4))
        return featcache.from_arrays(path, features, paths=[path.name, "b"], columns=columns).path

    sites = of(tmp_path / "a.h5", Sex=["F", "M"]), of(tmp_path / "bb.h5", sex=["M", "M"])
    with featcache.merge(sites, tmp_path / "m.h5") as merged:
        assert list(merged.images.columns) == ["Sex"] and sorted(merged.table().Sex) == list("FMMM")

    corrected = [{**row, "Sex": "F"} for row in ROWS]
    with Cache(clinic) as cache:
        images = table_for(
            cache, [written(tmp_path / "t.csv", corrected, "path", "Sex")], target="sex"
        )
    assert images.classes == ("F",)
    featcache.extract(
        written(tmp_path / "u.csv", corrected, "path", "dx", "Sex"), clinic, root=source.parent
    )
    assert [name for name in columns_of(clinic) if name.lower() == "sex"] == ["Sex"]


def test_answers_about_one_finding_leave_the_others_and_a_blank_is_none(tmp_path):
    columns = {"findings": ["A|B", "A|B", "A", "B", "", "", *["N/A"] * 6]}
    features = np.random.default_rng(0).normal(size=(12, 4)) + 2
    cache, answers = (
        featcache.from_arrays(tmp_path / "c.h5", features, columns=columns),
        tmp_path / "l.csv",
    )
    about_a = {"target": "findings", "columns": Columns(finding="A")}
    adapters.suggest(cache, 3, blank := tmp_path / "s.csv", **about_a)
    assert adapters.fit(cache, labels=blank, **about_a).labels_used == 6

    adapters.Labeller(cache, answers, **about_a).record({0: "no A", 6: "A", 7: None})
    of_a, of_b = (
        table_for(cache, [answers], Columns(finding=f), "findings", None, ["findings: A"])
        for f in "AB"
    )
    assert list(of_a.label_names[[0, 1, 6, 7]]) == ["no A", "A", "A", ""]
    assert list(of_b.label_names[[0, 1, 6, 7]]) == ["B", "B", "", ""]


def test_another_hospitals_table_does_not_relabel_files_of_the_same_name(clinic, source, tmp_path):
    rows = [{**row, "path": f"B/{row['path']}"} for row in ROWS]
    table = written(tmp_path / "b.csv", rows, "path", "dx")
    shutil.copytree(source.parent, tmp_path / "B")
    with Cache(clinic) as cache:
        assert table_for(cache, [table]).labelled.all()
        for file in (tmp_path / "B").glob("*.png"):
            file.write_bytes(file.read_bytes() + b"other")
        with pytest.raises(FeatcacheError, match="are other files"):
            table_for(cache, [table])


def test_notes_ids_and_places_are_not_kept_even_with_no_groups(source, vit, tmp_path):
    rows = [{**row, "notes": "", "link": "file:///home/smith"} for row in ROWS]
    rows[0]["notes"] = "Mrs Smith, 555 1234"
    table = written(tmp_path / "t.csv", rows, "path", "dx", "patient_id", "notes", "link", "sex")
    options = {"root": source.parent, "groups": "none", "columns": Columns(label="dx")}
    featcache.extract(table, tmp_path / "c.h5", model=vit, **options)
    assert sorted(columns_of(tmp_path / "c.h5")) == ["dx", "sex"]


def test_a_column_that_the_labels_have_left_behind_is_named(clinic, source, tmp_path, messages):
    rows = [{**row, "label": row["dx"]} for row in ROWS]
    rows[0]["label"] = ROWS[1]["dx"]
    table = written(tmp_path / "t.csv", rows, "path", "label")
    featcache.extract(table, clinic, root=source.parent, columns=Columns(label="label"))
    assert "'dx' is from an earlier table, and differs from the labels in 1 rows" in messages.text


def test_a_model_fitted_on_a_tables_column_is_scored_on_that_column(clinic, tmp_path):
    table = written(tmp_path / "t.csv", ROWS, "path", "sex")
    model = adapters.fit(clinic, labels=table, columns=Columns(label="sex"), shots=1)
    assert adapters.evaluate(model, clinic).target == "sex"


def test_where_takes_all_of_a_patient_however_the_id_is_spelled(tmp_path):
    cache = featcache.from_arrays(tmp_path / "c.h5", np.eye(3), groups=["007", "7", "8"])
    assert list(table_for(cache, where="group=7").picked) == [True, True, False]
