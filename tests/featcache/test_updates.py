"""A second run over the first: nothing that was said or made is lost."""

import os
import shutil
import stat

import pytest

import adapters
import featcache
from featcache import Cache, Columns, FeatcacheError
from featcache.atomic import _this_computer, atomic_file
from tests.support.caches import assert_same_rows, contents
from tests.support.pictures import COLOURS, save


@pytest.fixture
def clinic(tmp_path):
    """A flat folder, and a table with names of its own."""
    lines = ["scan,finding,who"]
    for number in range(24):
        label = list(COLOURS)[number % 3]
        save(tmp_path / f"scans/{number}.png", colour=COLOURS[label])
        lines.append(f"{number}.png,{label},w{number // 2}")
    (tmp_path / "scans/t.csv").write_text("\n".join(lines))
    return tmp_path / "scans"


def said(path):
    with Cache(path) as cache:
        prompts = {name: list(found.sentence) for name, found in cache.all_prompts().items()}
        table = cache.table().set_index("sha256")[["label", "group"]].dropna()
        return cache.header.dataset.classes, cache.header.encoder, prompts, table.to_dict()


def test_what_was_said_once_stays_until_it_is_changed(clinic, vit, tmp_path):
    (tmp_path / "t.txt").write_text("so {}.")
    options = {"columns": Columns("scan", "finding", group="who"), "wording": {"red": "scarlet"}}
    options |= {"prompts": tmp_path / "t.txt", "resize": "pad", "range": (0, 9), "exclude": "23.*"}
    output = featcache.extract(
        clinic / "t.csv", tmp_path / "c.h5", model=vit, name="ours", **options
    ).output
    first = said(output)
    assert featcache.extract(clinic / "t.csv", output).encoded == 0 and said(output) == first

    (clinic / "0.png").rename(clinic / "renamed.png")
    save(clinic / "new.png")
    from_the_folder = featcache.extract(clinic, output)
    assert (from_the_folder.encoded, from_the_folder.census.unlabelled) == (1, 1)
    assert said(output) == first and featcache.info(output)["name"] == "ours"

    changed = featcache.extract(
        clinic, output, wording={"red": "ruby"}, groups="none", exclude=[]
    ).census
    assert (changed.wording["red"], changed.groups, changed.images) == ("ruby", 0, 25)
    with pytest.raises(FeatcacheError, match="`wording` names 'pink'"):
        featcache.extract(clinic, output, wording={"pink": "rose"})


@pytest.mark.parametrize(
    "how", ["a shorter list", "files gone from a list", "other files of those names"]
)
def test_more_than_a_few_rows_leave_only_with_a_yes(how, clinic, vit, tmp_path):
    source, output = clinic / "t.csv", tmp_path / "c.h5"
    for number in range(24, 80):
        save(clinic / f"{number}.png")
        source.write_text(source.read_text() + f"\n{number}.png,red,")
    featcache.extract(source, output, model=vit, columns=Columns("scan", "finding"))
    before = output.read_bytes()
    if how == "a shorter list":
        source.write_text("\n".join(source.read_text().splitlines()[:-7]))
    for number in range(73, 80):
        if how == "files gone from a list":
            (clinic / f"{number}.png").unlink()
        elif how == "other files of those names":
            source = save(clinic / f"{number}.png", key=-number).parent
    with pytest.raises(FeatcacheError, match=r"7 of the 80 images.*`drop_missing`"):
        featcache.extract(source, output)
    assert output.read_bytes() == before
    assert (
        sum(featcache.extract(source, output, drop_missing=True).census.counts["all"].values())
        == 73
    )


def test_renaming_every_file_drops_nothing(own_images, vit, tmp_path):
    featcache.extract(own_images, tmp_path / "c.h5", model=vit)
    for path in list(own_images.rglob("*.png")):
        path.rename(path.with_stem(path.stem + "-final"))
    assert featcache.extract(own_images, tmp_path / "c.h5").encoded == 0


def test_train_per_class_never_empties_a_class_silently(own_images, vit, tmp_path):
    shutil.rmtree(own_images / "train/red")
    shutil.copytree(own_images / "test/red", own_images / "train/red")
    with pytest.raises(FeatcacheError, match="no training image of 'red'"):
        featcache.extract(own_images, tmp_path / "c.h5", model=vit, train_per_class=2)


def test_classes_may_come_before_any_label(clinic, vit, tmp_path):
    (clinic / "t.csv").unlink()
    output = featcache.extract(clinic, tmp_path / "c.h5", model=vit, classes=["red", "blue"]).output
    featcache.extract(clinic, output)
    assert adapters.fit(output, method="zero-shot").predict(output).probabilities.shape == (24, 2)


def test_an_encoder_is_added_without_redoing_the_first(images, vit, tiny, tmp_path):
    one = featcache.extract(images, tmp_path / "one.h5", model=vit).output
    both = shutil.copy(one, tmp_path / "both.h5")
    assert featcache.extract(images, both, model=[vit, tiny("resnet")]).encoded == 54
    assert featcache.extract(images, both).encoded == 0
    other = featcache.extract(images, tmp_path / "other.h5", model=tiny("resnet")).output
    joined = {key: [*row, *contents(other)[key]] for key, row in contents(one).items()}
    assert_same_rows(contents(both), joined)

    runs = [
        adapters.adapt(c, method="tcla,layer-ridge", shots=2, seeds=1).runs for c in (one, both)
    ]
    errors = [[run.calibration_error for run in each] for each in runs]
    assert errors[0][0] == errors[1][0] and errors[0][1] != errors[1][1]
    model = adapters.fit(both)
    of_files, of_cache = model.predict(images), model.predict(both)
    same_order = [list(of_cache.paths).index(path) for path in of_files.paths]
    assert abs(of_files.probabilities - of_cache.probabilities[same_order]).max() < 2e-3


def test_our_own_figures_are_never_images(own_images, vit, tmp_path):
    first = featcache.extract(
        own_images, tmp_path / "c.h5", model=vit, preview=own_images / "seen.png"
    )
    adapters.adapt(
        first.output, method="zero-shot", shots=1, seeds=1, output=own_images / "results"
    )
    again = featcache.extract(own_images, first.output, preview=own_images / "seen.png").census
    assert (again.images, again.classes) == (54, ["blue", "green", "red"])


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("export c.h5 -o s.h5 --key s.h5", "also another output"),
        (
            "export c.h5 -o s.h5 --key other.h5 --overwrite",
            "is a featcache cache, not an export's key",
        ),
        ("export c.h5 -o m.h5 --overwrite", "is a fitted model, not a featcache cache"),
        ("fit c.h5 -o new.h5 --suspects other.h5", "is a featcache cache"),
        ("fit c.h5 -o new.h5 --suspects new.h5", "also another output"),
        ("fit c.h5 -o new.h5 --suspects labels.csv", "not a table of suspect labels"),
        ("predict m.h5 c.h5 -o labels.csv", "not a table of predictions"),
        ("predict m.h5 colours -o colours/val/red/valred0.png", "not a table of predictions"),
        ("extract colours -o m.h5 --overwrite", "is a fitted model"),
        ("extract colours -o labels.csv --overwrite", "not a featcache cache"),
        ("extract colours --dry-run --preview colours/val/red/valred0.png", "not a preview"),
        ("adapt c.h5 -o paper", "no part of a featcache study"),
    ],
)
def test_no_output_replaces_an_input_another_output_or_another_kind(
    command, says, run, cache, own_images, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("c.h5", "other.h5"):
        shutil.copy(cache, name)
    adapters.fit(cache, "m.h5", method="zero-shot")
    os.mkdir("paper")
    for name in ("labels.csv", "paper/tables.tex"):
        (tmp_path / name).write_text("path,label\nweeks of work")

    def files():
        return {p: p.read_bytes() for p in tmp_path.rglob("[!.]*") if p.is_file()}

    before, ran = files(), run(*command.split())
    assert ran.code == 1 and says in ran.err and files() == before


def test_a_private_file_stays_private(own_cache, own_images, tmp_path):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    own_cache.chmod(0o600)
    (tmp_path / "t.txt").write_text("so {}.")
    featcache.add_prompts(own_cache, tmp_path / "t.txt")
    save(own_images / "train/red/new.png")
    featcache.extract(own_images, own_cache, shard="0/1")
    assert mode(tmp_path / "own.h5.parts") == 0o700
    featcache.extract(own_images, own_cache)
    featcache.export(own_cache, tmp_path / "shared.h5", key=tmp_path / "key.csv")
    assert mode(own_cache) == mode(tmp_path / "key.csv") == 0o600


def test_the_next_write_clears_what_a_killed_one_left_but_not_a_live_ones_file(cache, tmp_path):
    left = tmp_path / f".shared.h5.{_this_computer()}{'0a' * 12}.tmp"
    left.write_bytes(b"half of a cache")
    with atomic_file(tmp_path / "slow.txt") as file:
        file.write(b"still writing")
        file.flush()
        left.write_bytes(b"half of a cache")
        featcache.export(cache, tmp_path / "shared.h5")
    assert sorted(os.listdir(tmp_path)) == ["shared.h5", "slow.txt"]
