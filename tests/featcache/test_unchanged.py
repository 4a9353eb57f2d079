"""A run with nothing new loads no encoder, and any other does just what it would have done."""

import shutil
from pathlib import Path

import pytest

import featcache
from featcache import Cache, internal
from featcache.extraction import encoding
from featcache.extraction.options import names_the_same
from tests.support.caches import assert_same_rows, contents
from tests.support.pictures import save


def first_in(folder):
    return sorted(folder.iterdir())[0]


CHANGED_FILES = {
    "added": lambda red: save(red / "new.png"),
    "edited": lambda red: save(first_in(red), colour=(9, 99, 199)),
    "deleted": lambda red: first_in(red).unlink(),
    "renamed": lambda red: first_in(red).rename(red / "other.png"),
    "relabelled": lambda red: shutil.move(first_in(red), red.parent / "blue"),
    "damaged": lambda red: first_in(red).write_bytes(b"no picture"),
    "mended": lambda red: save(red / "zz-broken.png"),
    "a broken one deleted": lambda red: (red / "zz-broken.png").unlink(),
}
CHANGED_OPTIONS = [
    {"views": 2},
    {"view_area": (0.9, 1)},
    {"wording": {"red": "scarlet"}},
    {"prompts": "words.txt"},
    {"name": "ours"},
    {"classes": ["pink"]},
    {"train_per_class": 7},
    {"exclude": "*red0*"},
]


@pytest.fixture
def earlier(own_images, vit, tmp_path, monkeypatch):
    """A cache whose tiny encoder passes for a published one."""
    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_text("so {}.")
    (own_images / "train/red/zz-broken.png").write_bytes(b"no picture")
    monkeypatch.setattr("featcache.extraction.options.names_the_same", lambda *_: True)
    return featcache.extract(own_images, "c.h5", model=vit, views=1)


def test_with_nothing_new_no_encoder_is_loaded_and_nothing_written(
    earlier, own_images, monkeypatch
):
    stamp = internal.stamp_of(earlier.output)
    monkeypatch.setattr(encoding, "load_encoders", None)
    again = featcache.extract(own_images, earlier.output, precision="auto")
    assert (again.encoded, again.census, again.size) == (0, earlier.census, earlier.size)
    assert internal.stamp_of(earlier.output) == stamp


@pytest.mark.parametrize("change", [*CHANGED_FILES, *CHANGED_OPTIONS], ids=str)
def test_no_change_is_missed(change, earlier, own_images, monkeypatch):
    options = change if isinstance(change, dict) else {}
    if not options:
        CHANGED_FILES[change](own_images / "train/red")
    stamp, long_way = internal.stamp_of(earlier.output), shutil.copy(earlier.output, "long.h5")
    featcache.extract(own_images, earlier.output, drop_missing=True, **options)
    assert internal.stamp_of(earlier.output) != stamp
    monkeypatch.setattr("featcache.extraction.options.names_the_same", lambda *_: False)
    featcache.extract(own_images, long_way, drop_missing=True, **options)
    assert_same_rows(contents(earlier.output), contents(long_way))
    with Cache(earlier.output) as found, Cache(long_way) as expected:
        assert found.table().equals(expected.table()) and found.skipped == expected.skipped


@pytest.mark.parametrize("options", [{"resize": "pad"}, {"range": (0, 9)}], ids=str)
def test_other_pixels_are_still_refused(options, earlier, own_images):
    with pytest.raises(featcache.FeatcacheError, match="overwrite"):
        featcache.extract(own_images, earlier.output, **options)


def test_only_published_encoders_are_known_by_their_names(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Cache(cache) as opened:
        local = opened.header.encoder
    clip, dino = (
        local.model_copy(update={"local": False, "name": n}) for n in ("A/b", "hf-hub:c/d")
    )
    assert names_the_same([], [clip]) and names_the_same(["c/d", "A/b"], [clip, dino])
    assert not any(names_the_same(names, [local]) for names in ([], [local.name]))
    assert not any(
        names_the_same(names, [clip]) for names in (["c/d"], ["A/b", "c/d"], ["A/b"] * 2)
    )
    Path("A/b").mkdir(parents=True)
    assert not names_the_same(["A/b"], [clip])
