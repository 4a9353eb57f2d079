"""`from_arrays` takes what users of NumPy, pandas and torch have, or says why not."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from featcache import FeatcacheError, from_arrays

FEATURES = np.array([[1, 0.5], [2, 0], [0, 4]])
NUMBERS = np.array([2, 0, 1])


@pytest.mark.parametrize(
    "features",
    [
        torch.tensor(FEATURES, requires_grad=True),
        torch.tensor(FEATURES, dtype=torch.bfloat16),
        list(torch.tensor(FEATURES, dtype=torch.bfloat16)),
        torch.tensor(FEATURES)[:, :, None, None],
        pd.DataFrame(FEATURES).astype(object),
        sparse.csr_array(FEATURES),
        FEATURES.tolist(),
    ],
    ids=lambda features: type(features).__name__,
)
def test_features_of_any_library(features, tmp_path):
    assert (from_arrays(tmp_path / "c.h5", features).features() == FEATURES).all()


@pytest.mark.parametrize(
    "labels",
    [
        NUMBERS[:, None],
        NUMBERS.astype("S"),
        NUMBERS.astype(np.float32),
        np.eye(3)[NUMBERS],
        np.eye(3, dtype=bool)[NUMBERS],
        sparse.csr_array(np.eye(3)[NUMBERS]),
        torch.tensor(NUMBERS, dtype=torch.bfloat16),
        list(torch.tensor(NUMBERS)),
        list(torch.tensor(NUMBERS)[:, None]),
        pd.DataFrame({"y": NUMBERS}),
        pd.Series(NUMBERS, index=[9, 8, 7], dtype="category"),
        pd.get_dummies(NUMBERS)[[1, 2, 0]],
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_of_any_library(labels, tmp_path):
    cache = from_arrays(tmp_path / "c.h5", FEATURES, labels=labels)
    assert list(cache.table().label) == ["2", "0", "1"]


def test_gaps_are_no_label(tmp_path):
    for labels in ([1.0, np.nan, None], pd.array([1, pd.NA, None]), [[0, 1], [0, 0], [0, 0]]):
        with from_arrays(tmp_path / "c.h5", FEATURES, labels=labels) as cache:
            assert list(cache.images.label_names) == ["1", "", ""]


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"labels": np.ones((3, 2))}, "not one-hot"),
        ({"labels": np.full((3, 2), 0.5)}, "not one-hot"),
        ({"labels": [["a"], ["a", "b"], []]}, "several values"),
        ({"labels": {"a": 0, "b": 1, "c": 2}}, "in order"),
        ({"groups": np.eye(3)}, "one value for each image"),
        ({"columns": {"sex": "FM"}}, "2 entries"),
        ({"features": np.ones((3, 4, 5))}, r"\[3, 4, 5\]"),
        ({"features": [[1], [1, 2]]}, "must be numbers"),
    ],
)
def test_anything_else_is_refused_with_its_cause(given, says, tmp_path):
    with pytest.raises(FeatcacheError, match=says):
        from_arrays(tmp_path / "c.h5", **{"features": FEATURES} | given)


def test_paths_do_not_say_where_the_images_were(tmp_path):
    paths = [tmp_path / name for name in ("a/1.png", "a/2.png", "ab/1.png")]
    cache = from_arrays(tmp_path / "c.h5", FEATURES, paths=paths)
    assert list(cache.images.path) == ["a/1.png", "a/2.png", "ab/1.png"]
