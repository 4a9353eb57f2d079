import hashlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.episodes.draws import Sampler
from adapters.episodes.noise import with_label_noise
from adapters.episodes.partition import Partition
from featcache import FeatcacheError
from featcache.table.table import Table

LABELS = ["a", "b", "c"]


def table(rows):
    """rows: (content, label, split, group)."""
    content, label, split, group = (np.array(column, object) for column in zip(*rows, strict=True))
    hashes = np.array([hashlib.sha256(text.encode()).hexdigest() for text in content], object)
    names = [[*LABELS, ""][number] for number in label]
    return Table.of(content, label=names, split=split, group=group, classes=LABELS).with_hashes(
        hashes
    )


def plain(count, split=""):
    return [(f"{split}{label}-{n}", label, split, "") for label in range(3) for n in range(count)]


def drawn(images, seed, shots, outside=None, **options):
    barred = None if outside is None else images.overlapping_other(outside)
    partition = Partition(images, outside is None, barred)
    episode = Sampler(partition, LABELS, "cache.h5", **options).draw(seed, shots)
    return [set(images.path[rows]) for rows in (episode.support, episode.validation, episode.query)]


def test_the_support_is_the_first_k_by_the_documented_hash():
    images = table(plain(9))
    order = {
        p: hashlib.sha256(f"7:{h}".encode()).digest()
        for p, h in zip(images.path, images.sha256, strict=True)
    }
    expected = {
        p for c in range(3) for p in sorted(images.path[images.label == c], key=order.get)[:2]
    }
    support, _, query = drawn(images, 7, 2)
    assert support == expected and query == set(images.path) - expected


@given(st.integers(0, 1000), st.permutations(range(36)), st.booleans())
def test_draws_are_nested_and_blind_to_row_order_and_group_names(seed, order, grouped):
    images = table(
        [
            (name, label, "", f"{label}g{at // 2}" * grouped)
            for at, (name, label, _, _) in enumerate(plain(12))
        ]
    )
    renamed = replace(images, group=np.array([group[::-1] for group in images.group], object))
    assert drawn(renamed.take(np.array(order)), seed, 3) == drawn(images, seed, 3)
    assert drawn(images, seed, 1)[0] < drawn(images, seed, 2)[0] < drawn(images, seed, 4)[0]


def test_leaks_conflicts_and_unlabelled_rows_are_never_drawn_and_copies_count_once():
    awkward = [
        ("test0-0", 0, "train", ""),
        ("same patient", 1, "train", "p1"),
        ("same patient", 1, "train", ""),
        ("held out", 1, "test", "p1"),
        ("test2-0", 2, "train", "p2"),
        ("patient known by a copy", 2, "train", "p2"),
        ("two labels", 0, "train", ""),
        ("two labels", 2, "train", ""),
        ("train0-0", 0, "train", ""),
        ("no label", -1, "train", ""),
        ("no label either", -1, "test", ""),
    ]
    images = table(plain(2, "train") + plain(1, "test") + awkward)
    episode = Sampler(Partition(images), LABELS, "").draw(0, None)
    assert sorted(images.path[episode.support]) == [row[0] for row in plain(2, "train")]
    assert set(images.path[episode.query]) == {"test0-0", "test1-0", "test2-0", "held out"}


def test_without_splits_no_copy_of_a_support_image_is_scored():
    images = table(plain(3) * 2)
    episode = Sampler(Partition(images), LABELS, "").draw(0, 2)
    assert len(episode.query) == 6 and set(images.path[episode.query]).isdisjoint(
        images.path[episode.support]
    )


def test_with_groups_each_seed_holds_out_half_of_them_whatever_the_shots():
    images = table(
        [(name, label, "", f"g{at // 2}") for at, (name, label, _, _) in enumerate(plain(8))]
    )
    sampler, queries = Sampler(Partition(images), LABELS, ""), set()
    for seed in range(5):
        few, many = sampler.draw(seed, 1), sampler.draw(seed, 4)
        assert list(few.query) == list(many.query) and len(set(images.group[few.query])) == 6
        assert set(images.group[many.support]).isdisjoint(images.group[many.query])
        queries.add(tuple(few.query))
    assert len(queries) > 1


def test_another_caches_images_and_patients_are_never_drawn():
    images = table([*plain(1), ("shared", 0, "", ""), ("same patient", 1, "", "p1")])
    outside = table([("shared", 0, "", ""), ("other", 1, "", "p1")])
    assert drawn(images, 0, None, outside=outside)[0] == {"0-0", "1-0", "2-0"}


def test_validation_rows_come_from_their_split_or_else_out_of_the_query():
    images = table(plain(8, "train") + plain(6, "val") + plain(2, "test"))
    sizes = {
        (m, k): len(drawn(images, 0, k, validation=m)[1])
        for m in ("none", "few", "full")
        for k in (2, 8)
    }
    assert sizes == {
        ("none", 2): 0,
        ("none", 8): 0,
        ("few", 2): 6,
        ("few", 8): 12,
        ("full", 2): 18,
        ("full", 8): 18,
    }
    images = table(plain(8))
    support, validation, query = drawn(images, 0, 2, validation="few")
    assert support | validation == drawn(images, 0, 4)[0] and query == drawn(images, 0, 4)[2]
    with pytest.raises(FeatcacheError, match="no validation split"):
        drawn(images, 0, 2, validation="full")


def test_a_validation_split_that_is_scored_is_never_tuned_on():
    images = table(plain(4, "train") + plain(2, "val"))
    _, validation, query = drawn(images, 0, 1, validation="few")
    assert query == {row[0] for row in plain(2, "val")} and validation.isdisjoint(query)


@pytest.mark.parametrize(
    ("shots", "says"), [(3, "'c' can give only 2"), (2, "no image of 'c' is left")]
)
def test_a_class_that_is_too_small_is_named(shots, says):
    with pytest.raises(FeatcacheError, match=says):
        drawn(table(plain(5)[:12]), 0, shots)


@pytest.mark.parametrize(("share", "wrong"), [(0.1, 2), (0.25, 6), (0.3, 7), (0.5, 12), (1, 24)])
def test_label_noise_makes_that_share_wrong_and_empties_no_class(share, wrong):
    images = table(plain(9))
    for seed in range(10):
        clean = Sampler(Partition(images), LABELS, "").draw(seed, 8)
        noisy = with_label_noise(clean, share, images.sha256[clean.support])
        assert (noisy.labels != clean.labels).sum() == wrong
        assert np.bincount(noisy.labels, minlength=3).min() >= 7
