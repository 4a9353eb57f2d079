"""What must survive an export or a merge: who is who, and which label is whose."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import adapters
import featcache
from featcache import Cache, FeatcacheError
from featcache.internal import Trace, csv_text, table_for
from featcache.sharing.merging import merge as merging
from featcache.sharing.merging import tables
from tests.support.caches import read_csv, write_labels


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scans(name, ids, visit=None, grouped=True, seed=0, **more):
    """A cache with one image for each id. Those of one `visit` are the same in any cache."""
    paths = [f"{visit or name}-{at}" for at in range(len(ids))]
    features = [np.random.default_rng([zlib.crc32(p.encode()), seed]).random(8) for p in paths]
    given = {"labels": ["ab"[at % 2] for at in range(len(ids))], "groups": ids if grouped else None}
    return featcache.from_arrays(f"{name}.h5", features, paths=paths, **given | more)


def groups_table(name, cache, ids):
    Path(name).write_text(csv_text([("path", "group"), *zip(cache.images.path, ids, strict=True)]))
    return name


def scored(model, cache, **options):
    return sorted(adapters.evaluate(model, cache, **options).names)


@pytest.fixture
def two_sites():
    sites = [scans("a", ["007", "7", "unknown", "unknown"]), scans("b", ["7", "8"])]
    return featcache.merge(sites, "both.h5", separate_patients=True)


def test_separate_patients_are_still_spelt_as_anywhere_else(two_sites):
    units = two_sites.images.units()
    assert (
        units[0] == units[1] and len(set(units)) == 5 and featcache.info(two_sites)["groups"] == 3
    )


@pytest.mark.parametrize("shared", [False, True])
def test_a_later_visit_of_one_of_two_sites_is_a_question(shared, two_sites):
    cache = featcache.export(two_sites, "e.h5") if shared else two_sites
    model, later = adapters.fit(cache), scans("later", ["7", "9", "10"])
    for command in (
        lambda: adapters.evaluate(model, later),
        lambda: featcache.merge([cache, later], "m.h5"),
        lambda: adapters.adapt(cache, test=later, shots=1, seeds=1),
    ):
        with pytest.raises(FeatcacheError, match=r"Cannot tell whether.*`separate_patients`"):
            command()
    assert len(scored(model, later, separate_patients=True)) == 3
    answer = groups_table("answer.csv", later, [two_sites.images.group[0], "9", "10"])
    assert scored(model, later, labels=answer) == ["later-1", "later-2"]


def test_a_tables_ids_are_the_caches_own_patients(two_sites):
    """Though the cache has them as codes, or under a site's mark."""
    for cache in (two_sites, Cache(featcache.export(two_sites, "e.h5"))):
        Path("t.csv").write_text(f"path,group\n{cache.images.path[0]},07")
        assert list(table_for(cache, ["t.csv"]).units()) == list(cache.images.units())
        Path("t.csv").write_text(f"path,group\n{cache.images.path[2]},7")
        with pytest.raises(FeatcacheError, match="cannot tell whether"):
            table_for(cache, ["t.csv"])


def test_patients_that_only_a_table_named_stay_out_of_the_score():
    ids, labels = list("pqrspqtu"), [*"abab", *[None] * 4]
    cache = scans("c", ids, grouped=False, labels=labels)
    model = adapters.fit(
        cache, "m.h5", method="layer-ridge", labels=groups_table("groups.csv", cache, ids)
    )
    later = write_labels(Path("later.csv"), zip(cache.images.path[4:], "abab", strict=True))
    assert scored("m.h5", cache, labels=later) == ["c-6", "c-7"]

    grown = scans("grown", [*ids, "r", "v"], visit="c", grouped=False)
    for other in (grown, scans("other", ["p", "w"], grouped=False)):
        with pytest.raises(FeatcacheError, match="Give the same table with `labels`"):
            adapters.evaluate(model, other)
    again = groups_table("again.csv", grown, [*ids, "r", "v"])
    assert scored(model, grown, labels=again) == ["c-6", "c-7", "c-9"]


def test_an_empty_trace_is_from_no_cache(two_sites):
    nothing = Trace.of(two_sites, two_sites.images.take(np.arange(0)))
    assert not nothing.is_from(two_sites.images)
    assert not nothing.overlapping(two_sites, two_sites.images, False).any()


def test_an_image_has_one_code_in_every_export_and_its_unit_one_number():
    ids = [f"p{number // 3}" for number in range(24)]
    small = scans("small", ids[:12], visit="c")
    features, table = scans("c", ids).features()[::-1], Cache("c.h5").table()[::-1]
    columns = {"paths": table.path, "labels": table.label, "groups": table.group}
    grown = featcache.from_arrays("grown.h5", features, **columns)
    codes = []
    for cache in (small, grown):
        with Cache(featcache.export(cache, "e.h5", key="key.csv", overwrite=True)) as shared:
            assert list(shared.arrays()[2]) == list(cache.arrays()[2])
        codes.append({row["code"]: row["path"] for row in read_csv("key.csv")})
    assert len(codes[0]) == 12 and codes[0].items() <= codes[1].items()


@pytest.mark.parametrize("steps", range(3))
def test_a_kill_never_leaves_an_old_key_beside_a_new_export(steps, monkeypatch):
    featcache.export(scans("old", "pq"), "e.h5", key="key.csv")
    new, allowed = scans("new", "rst"), iter(range(steps))

    def dying(act):
        def step(path, *rest, **options):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            return act(path, *rest, **options)

        return step

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in ("replace", "unlink"):
            patch.setattr(os, name, dying(getattr(os, name)))
        featcache.export(new, "e.h5", key="key.csv", overwrite=True)
    if Path("key.csv").exists() and Path("e.h5").exists():
        assert [row["code"] for row in read_csv("key.csv")] == list(Cache("e.h5").images.path)


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_runs_to_one_output_one_is_refused(overwrite, monkeypatch):
    one, other = scans("a", "pq"), scans("b", "rs")

    def with_a_rival(write):
        def overtaken(output, *rest, **options):
            with ThreadPoolExecutor() as rival:
                rival.submit(scans, output.stem, "xyz").result().close()
            write(output, *rest, **options)

        return overtaken

    monkeypatch.setattr(merging, "write_cache", with_a_rival(merging.write_cache))
    monkeypatch.setattr("featcache.sharing.export.write_cache", merging.write_cache)
    with pytest.raises(FeatcacheError, match="Another run"):
        featcache.merge([one, other], "m.h5", overwrite=overwrite)
    with pytest.raises(FeatcacheError, match="Another run"):
        featcache.export(one, "e.h5", key="key.csv", overwrite=overwrite)
    assert len(Cache("m.h5").images) == len(Cache("e.h5").images) == 3
    assert not Path("key.csv").exists()


def test_merging_copies_of_one_picture_takes_work_in_proportion(monkeypatch):
    count, calls = 2000, []
    ids = list(map(str, range(count)))
    caches = [
        featcache.from_arrays("a.h5", np.ones((count, 2)), groups=ids),
        featcache.from_arrays("b.h5", np.ones((count, 2)), groups=ids[::-1], labels="a" * count),
    ]
    monkeypatch.setattr(tables, "_key", lambda *a, key=tables._key: calls.append(0) or key(*a))
    merged = featcache.merge(caches, "m.h5").images
    assert list(merged.group) == ids and merged.labelled.all() and len(calls) <= 4 * count


def test_classes_that_differ_in_case_get_advice_that_merge_can_give():
    caches = [
        scans("a", "pq", labels=["disc", "square"]),
        scans("b", "rs", labels=["Disc", "Square"]),
    ]
    with pytest.raises(
        FeatcacheError, match=r"'disc' of .*a.h5 and 'Disc' of .*b.h5.*`extract\(\)` again"
    ):
        featcache.merge(caches, "m.h5")


@pytest.mark.parametrize(
    "options", [{}, {"locking": True}, {"locking": "best-effort"}, {"mode": "r+"}]
)
def test_a_cache_opens_while_plain_h5py_has_it_open(options):
    scans("c", "pq").close()
    with h5py.File("c.h5", **options) as file:
        assert featcache.verify("c.h5") and len(file["images/path"]) == 2


def test_the_features_digest_follows_the_features_alone(cache):
    with Cache(cache) as original, Cache(featcache.export(cache, "e.h5")) as shared:
        assert original.features_digest() == shared.features_digest()
    features = scans("c", "pqr").features()
    digests = [
        featcache.from_arrays(f"{at}.h5", each).features_digest()
        for at, each in enumerate([features, features[::-1], features + 1])
    ]
    assert digests[0] == digests[1] != digests[2]


def test_the_library_reads_what_the_command_line_takes(own_cache):
    for layers, kept in (("none", 1), ("2,4", 5), (2, 3)):
        with Cache(featcache.export(own_cache, "e.h5", layers=layers, overwrite=True)) as shared:
            assert len(shared.taps) == kept
    with pytest.raises(FeatcacheError, match="`layers` takes a list of whole numbers"):
        featcache.export(own_cache, "f.h5", layers="last")
    featcache.add_prompts(scans("c", "pq").path, classes="cat, dog")
    assert Cache("c.h5").classes == ["a", "b", "cat", "dog"]
