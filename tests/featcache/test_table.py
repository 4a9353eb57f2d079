"""The one table: its overlay, and its units."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featcache.table.spelling import comparable
from featcache.table.table import NO_ROW, Table

ROWS = st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from(["", *"pqrs"])), min_size=1)


def table(rows):
    """rows: (hash, group)."""
    hashes, groups = zip(*rows, strict=True)
    return Table.of(hashes, group=groups).with_hashes(hashes)


@given(ROWS)
def test_a_unit_is_all_that_a_chain_of_patients_and_copies_ties_together(rows):
    tied = np.array([[h == k or (g != "" and g == o) for k, o in rows] for h, g in rows])
    for _ in rows:
        tied = tied @ tied
    images = table(rows)
    assert ((images.units()[:, None] == images.units()) == tied).all()
    assert (images.overlapping(np.arange(len(rows)) == 0) == tied[0]).all()


@given(ROWS, st.randoms(use_true_random=False))
def test_units_are_numbered_alike_whatever_the_names_and_the_order(rows, random):
    order = random.sample(range(len(rows)), len(rows))
    other_name = dict(zip("pqrs", random.sample("abcd", 4), strict=True)) | {"": ""}
    changed = table([(rows[row][0], other_name[rows[row][1]]) for row in order])
    assert list(changed.units()) == list(table(rows).units()[order])


def test_an_overlay_changes_only_what_the_top_speaks_of():
    below = Table.of("xyz", label="aab", group="ppq", columns={"sex": "FFM"})
    top = Table.of("zx", label=["c", ""], group=["", "r"], columns={"age": ["", "40"]})
    rows = np.array([1, NO_ROW, 0])
    laid = below.overlay(top, rows)
    assert {name: list(laid.column(name)) for name in laid.column_names} == {
        "label": ["a", "a", "c"],
        "group": ["r", "p", "q"],
        "sex": ["F", "F", "M"],
        "age": ["40", "", ""],
    }
    assert laid.classes == ("a", "b", "c") and list(below.label_names) == ["a", "a", "b"]
    assert list(below.overlay(top, rows, clearing=["label"]).label_names) == ["", "a", "c"]


def test_a_further_column_never_takes_a_roles_name():
    images = Table.of("x", label="a", columns={"label": "b", "path": "c"})
    assert (images.label_names[0], images.path[0]) == ("a", "x")
    assert list(images.columns) == ["label.1", "path.1"]


@pytest.mark.parametrize("site", ["", "cache 1/", "cache 3fa9/cache 2/"])
def test_a_sites_mark_does_not_hide_the_spelling_of_an_id(site):
    assert comparable(site + "007") == comparable(site + "7.0") == site + "7"
    assert comparable(site + "Unknown") == comparable(site + "#N/A") == ""
