"""`report`, saved predictions, sweeps, and base-to-new."""

import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import adapters
import featcache
from adapters.episodes.dataset import Dataset
from adapters.episodes.draws import Episode
from adapters.report.style import wrapped
from featcache import Cache, FeatcacheError
from tests.support.caches import clusters, read_csv
from tests.support.pictures import COLOURS, save

QUICK = {"method": "linear-probe,layer-ridge", "shots": [1, 2], "seeds": 2, "report": False}


def test_report_joins_folders_with_no_cache(tmp_path, run):
    studies = {}
    for seed, name in enumerate(("first_set", "second")):
        cache = clusters(tmp_path / f"{name}.h5", seed=seed)
        studies[name] = adapters.adapt(cache, output=tmp_path / name, **QUICK)
        cache.path.unlink()
    result = run("report", tmp_path / "first_set", tmp_path / "second", "-o", tmp_path / "both")
    assert "on 200 test images" in result.out and (tmp_path / "both/report.html").exists()
    assert r"method & first\_set & second & mean" in (tmp_path / "both/tables.tex").read_text()
    line = result.out.split("At 2 shots")[1].splitlines()[3].split()
    means = [100 * s.summary()[name, 0.0, 2, "layer-ridge"].mean for name, s in studies.items()]
    assert [line[0], *line[1::3]] == [
        "layer-ridge",
        *(f"{m:.1f}" for m in (*means, np.mean(means))),
    ]

    before = (tmp_path / "second/results.csv").read_text()
    assert "AUROC" in run("report", tmp_path / "second", "--metric", "auroc").out
    assert (tmp_path / "second/results.csv").read_text() == before


def test_report_refuses_runs_that_do_not_belong_in_one_table(tmp_path, run):
    for seed in (0, 1):
        adapters.adapt(clusters(tmp_path / "c.h5", seed=seed), output=tmp_path / str(seed), **QUICK)
    assert (
        "other images" in run("report", tmp_path / "0", tmp_path / "1", "-o", tmp_path / "both").err
    )
    assert "no results.csv" in run("report", tmp_path).err


def test_a_table_names_the_cache_that_it_was_scored_on(tmp_path):
    ours, theirs = clusters(tmp_path / "ours.h5"), clusters(tmp_path / "theirs.h5", seed=1)
    assert "on 200 test images of theirs" in str(adapters.adapt(ours, test=theirs, **QUICK))


def test_saved_predictions_give_the_runs_scores_even_if_asked_for_later(tmp_path):
    cache, folder = clusters(tmp_path / "c.h5"), tmp_path / "study"
    adapters.adapt(cache, output=folder, **QUICK)
    study = adapters.adapt(cache, output=folder, save_predictions=True, **QUICK)
    for each in study.runs:
        (file,) = folder.glob(
            f"predictions/c-{each.method}-{each.shots}shots-seed{each.seed}-*.csv"
        )
        true, predicted = zip(
            *((row["true"], row["predicted"]) for row in read_csv(file)), strict=True
        )
        assert balanced_accuracy_score(true, predicted) == pytest.approx(each.balanced_accuracy)
    adapters.adapt(cache, output=folder, overwrite=True, **QUICK)
    assert len(study.runs) == 8 and not list(folder.glob("predictions/*"))


def test_a_list_of_values_is_a_sweep_with_a_figure(cache, tmp_path, run):
    options = "--method", "tcla", "--shots", 2, "--seeds", 1, "-o", tmp_path, "--no-report"
    assert run("adapt", cache, *options, "--set", "tcla.ridge=10,0.1,1").code == 0
    study = adapters.load_study(tmp_path)
    (axes,) = study.figures()["colours"]["sweep"].axes
    across, up = axes.containers[0][0].get_data()
    scores = {each.method: 100 * each.balanced_accuracy for each in study.runs}
    assert list(across) == [0.1, 1, 10] and list(up) == [
        scores[f"tcla+ridge={x:g}"] for x in across
    ]


def test_long_names_stay_whole_and_distinct():
    stages = [f"non-small cell carcinoma of the left lung, stage {stage}" for stage in ("I", "II")]
    assert [name.replace("\n", " ") for name in wrapped(stages)] == stages
    assert len(set(wrapped(["x" * 500 + "a", "x" * 500 + "b"]))) == 2


@pytest.fixture(scope="module")
def five_classes(tmp_path_factory, images, vit):
    folder = shutil.copytree(images, tmp_path_factory.mktemp("five") / "five")
    for label, colour in {"violet": (200, 60, 200), "yellow": (200, 200, 60)}.items():
        for split in ("train", "test"):
            for number in range(6):
                save(folder / split / label / f"{split}{label}{number}.png", colour=colour)
    return featcache.extract(folder, folder.with_suffix(".h5"), model=vit).output


def test_base_to_new(five_classes, cache, tmp_path, messages):
    methods = "zero-shot,layer-ridge,clip-adapter,coop+epochs=30+rate=0.5,cocoop+epochs=1"
    options = {"method": methods, "shots": 2, "seeds": 1, "output": tmp_path, "report": False}
    study = adapters.adapt(five_classes, base_to_new=True, **options)
    assert adapters.load_study(tmp_path).runs == study.runs and "harmonic mean of" in str(study)
    page = adapters.load_study(tmp_path, tmp_path).report.read_text()
    assert "with no label" not in page + messages.text
    assert "18 images of the base classes" in page and "2 new classes (violet; yellow)" in page
    assert "balanced accuracy on the base classes in %" in page
    zero_shot, ridge, *learners = study.runs
    assert {(each.labels_used, each.queries) for each in study.runs[1:]} == {(6, 18)}

    new = Dataset(Cache(five_classes), torch.device("cpu"), classes=["violet", "yellow"])
    rows = np.flatnonzero(new.images.labelled & new.images.in_split("test"))
    predicted = (new.features(rows).unit() @ new.prompts.classifier().T).argmax(1).numpy()
    assert (
        zero_shot.new_accuracy == ridge.new_accuracy == (predicted == new.images.label[rows]).mean()
    )
    assert ridge.harmonic_mean == pytest.approx(2 / (1 / ridge.accuracy + 1 / ridge.new_accuracy))
    assert (
        "new_classes=zero-shot" in ridge.notes and messages.text.count("only its own classes") == 1
    )
    assert not any("zero-shot" in each.notes for each in learners)
    with pytest.raises(FeatcacheError, match="with `base_to_new`"):
        adapters.adapt(five_classes, **options)
    with pytest.raises(FeatcacheError, match="four classes"):
        adapters.adapt(cache, base_to_new=True)


@pytest.mark.parametrize(
    "method", ["clip-adapter", "coop+epochs=2", "prograd+epochs=2", "cocoop+epochs=1"]
)
def test_what_carries_over_to_its_own_classes_is_the_fit_itself(method, cache):
    model, dataset = (
        adapters.fit(cache, method=method, shots=2),
        Dataset(Cache(cache), torch.device("cpu")),
    )
    nothing = np.empty(0, np.int64)
    episode = Episode(0, 0, nothing, nothing, nothing, nothing)
    reordered = Dataset(dataset.cache, dataset.device, classes=sorted(COLOURS, reverse=True))
    carried = model.adapter.for_classes(reordered.task(episode, model.adapter.needs))
    features = dataset.features(np.arange(5))
    assert torch.allclose(
        carried.logits(features).flip(1), model.adapter.logits(features), atol=1e-3
    )
