"""`target` and `where`, through every command that takes them."""

import numpy as np
import pytest

import adapters
import featcache
from tests.support.caches import read_csv

ROWS = np.arange(240)
SEX = np.array(["F", "M"])[ROWS // 2 % 2]
VIEW = np.array(["PA", "AP", "lateral"])[ROWS // 4 % 3]
SPLIT = np.where(ROWS < 180, "train", "test")
HAS_SEX = ROWS % 5 > 0


@pytest.fixture
def study(tmp_path):
    """The features show both the label and the sex, which a fifth of the rows lack."""
    features = np.random.default_rng(0).normal(size=(240, 8)) + 2
    features[:, 0] += 8 * (ROWS % 2)
    features[:, 1] += 8 * (SEX == "M")
    columns = {"sex": np.where(HAS_SEX, SEX, ""), "view": VIEW}
    labels = np.array(["well", "ill"])[ROWS % 2]
    return featcache.from_arrays(
        tmp_path / "c.h5", features, labels=labels, splits=SPLIT, columns=columns
    ).path


def test_a_model_remembers_its_target_and_is_scored_on_it(study, tmp_path, run):
    assert (
        run("fit", study, "-o", tmp_path / "m.h5", "--target", "sex", "--where", "view=PA,AP").code
        == 0
    )
    model = adapters.load(tmp_path / "m.h5")
    trained = HAS_SEX & (SPLIT == "train") & (VIEW != "lateral")
    assert model.classes == ["F", "M"] and model.labels_used == trained.sum()
    found = adapters.evaluate(model, study, where={"view": "lateral"})
    assert set(found.rows) == set(ROWS[HAS_SEX & (SPLIT == "test") & (VIEW == "lateral")])
    assert found.metrics["accuracy", ""].value == 1


def test_a_study_is_named_after_its_target_and_never_mixes_rows(study, tmp_path, run):
    options = (
        "adapt",
        study,
        "-o",
        tmp_path / "s",
        "--method",
        "layer-ridge",
        "--shots",
        8,
        "--no-report",
    )
    assert run(*options, "--target", "sex", "--where", "view=PA").code == 0
    rows = read_csv(tmp_path / "s/results.csv")
    scored = (HAS_SEX & (SPLIT == "test") & (VIEW == "PA")).sum()
    assert {(row["dataset"], row["queries"]) for row in rows} == {("c, sex", str(scored))}
    assert "with other images" in run(*options, "--target", "sex").err


def test_suggestions_for_a_target_come_back_as_its_labels(study, tmp_path):
    found = adapters.suggest(study, 5, tmp_path / "n.csv", target="sex", where="view=AP")
    rows = found.path.astype(int)
    assert (
        not HAS_SEX[rows].any()
        and set(VIEW[rows]) == {"AP"}
        and list(found.guess) == list(SEX[rows])
    )
    found.assign(sex=SEX[rows]).to_csv(tmp_path / "n.csv", index=False)
    with pytest.raises(featcache.FeatcacheError, match="no label in it yet"):
        adapters.suggest(study, 5, tmp_path / "n.csv", target="sex")
    before, after = (
        adapters.fit(study, target="sex", labels=t) for t in (None, tmp_path / "n.csv")
    )
    assert after.labels_used == before.labels_used + 5


def test_the_labeller_labels_the_target_and_leaves_the_labels(study, tmp_path):
    labeller = adapters.Labeller(study, tmp_path / "l.csv", target="sex")
    items = labeller.next_images(4)
    labeller.record({item.row: SEX[item.row] for item in items})
    assert sum(labeller.counts().values()) == (HAS_SEX & (SPLIT == "train")).sum() + 4
    assert labeller.model().description.target == "sex"
    assert [row["sex"] for row in read_csv(tmp_path / "l.csv")] == [SEX[item.row] for item in items]


def test_a_model_remembers_its_finding(study):
    model = adapters.fit(study, target="view", columns=featcache.Columns(finding="PA"))
    found = adapters.evaluate(model, study)
    assert found.confusion().sum(axis=1).to_dict() == {"no PA": 40, "PA": 20}


def test_a_column_label_corrects_only_the_target_that_gave_the_labels(study, tmp_path):
    with featcache.Cache(study) as cache:
        table, features = cache.table(), cache.features("embedding")
    columns = {"dx": table.label, "sex": SEX}
    cache = featcache.from_arrays(
        tmp_path / "dx.h5", features, labels=table.label, splits=SPLIT, columns=columns
    )
    flipped = table.assign(label=table.label.map({"ill": "well", "well": "ill"}))
    flipped[["path", "label"]].to_csv(fixes := tmp_path / "l.csv", index=False)
    model = adapters.fit(cache, target="dx", suspects=tmp_path / "s.csv")
    assert (tmp_path / "s.csv").read_text().startswith("path,dx,looks_like")
    assert adapters.evaluate(model, cache, labels=fixes).metrics["accuracy", ""].value == 0
    with pytest.raises(featcache.FeatcacheError, match=r"columns 'label'.*must have that name"):
        adapters.fit(cache, target="sex", labels=fixes)


def test_another_split_is_scored_if_it_is_picked_but_never_a_training_image(study, tmp_path):
    (tmp_path / "l.csv").write_text("path,split\n" + "".join(f"{row},val\n" for row in range(30)))
    model = adapters.fit(study, labels=tmp_path / "l.csv")
    found = adapters.evaluate(model, study, labels=tmp_path / "l.csv", where="split=train,val")
    assert list(found.rows) == list(range(30))


def test_labelling_afresh_keeps_the_classes_and_refuses_what_a_table_would_lose(study, tmp_path):
    (tmp_path / "forget.csv").write_text("path,label\n" + "".join(f"{row},\n" for row in ROWS))
    labeller = adapters.Labeller(study, [tmp_path / "forget.csv", tmp_path / "l.csv"])
    row = labeller.next_images(1)[0].row
    for label in ("N/A", float("nan"), 1):
        with pytest.raises(featcache.FeatcacheError, match="label"):
            labeller.record({row: label})
    labeller.record({row: "ill"})
    with pytest.raises(featcache.FeatcacheError, match="training labels only of 'ill'"):
        labeller.model()
