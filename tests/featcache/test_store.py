import os
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import adapters
import featcache
from featcache import Cache, FeatcacheError
from featcache.layers import Layer
from featcache.records import Record
from featcache.store import writer
from featcache.store.container import Container
from featcache.store.writer import Reserved, new_container, write_container

STORED = Path(__file__).parents[1] / "data"


def everything(path):
    with Cache(path) as cache:
        return {name: cache.read(name).tobytes() for name in cache.array_names}


def test_no_flipped_byte_or_truncation_changes_anything_silently(tmp_path):
    whole, expected = (STORED / "format-1.h5").read_bytes(), everything(STORED / "format-1.h5")
    choices, refused = random.Random(0), 0
    for trial in range(1000):
        data = bytearray(whole)
        at = choices.randrange(len(data))
        if trial % 10 == 0:
            del data[at:]
        elif trial % 10 == 1:  # a download that set its size aside, and stopped
            data[at:] = bytes(len(data) - at)
        else:
            data[at] ^= choices.randrange(1, 256)
        (tmp_path / "damaged.h5").write_bytes(data)
        try:
            assert everything(tmp_path / "damaged.h5") == expected
        except FeatcacheError:
            refused += 1
    assert refused > 700


def test_every_command_that_reads_a_damaged_row_stops(own_cache, images, vit, run, tmp_path):
    assert run("fit", own_cache, "-o", tmp_path / "m.h5").code == 0
    with h5py.File(own_cache, "r+") as file:
        file["visual/block02/mean"][3, 0] += 1
        file["visual/block02/mean"][50, 0] += 1
    for command in (
        ["verify", own_cache],
        ["adapt", own_cache, "--method", "layer-ridge", "--shots", "1"],
        ["fit", own_cache, "-o", tmp_path / "m2.h5"],
        ["predict", tmp_path / "m.h5", own_cache, "-o", tmp_path / "p.csv"],
        ["export", own_cache, "-o", tmp_path / "shared.h5"],
        ["extract", images, "-o", own_cache, "--model", vit],
    ):
        stopped = run(*command)
        assert stopped.code == 1 and "of /visual/block02/mean fails its checksum" in stopped.err
    assert {path.name for path in tmp_path.iterdir() if path.is_file()} == {"own.h5", "m.h5"}


def _virtual(file, name, values):
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource("elsewhere.h5", "x", values.shape)
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    "replace",
    [
        lambda file, name, _: file.__setitem__(name, h5py.ExternalLink("elsewhere.h5", "x")),
        lambda file, name, _: file.__setitem__(name, h5py.SoftLink("/visual/block01/cls")),
        lambda file, name, v: file.create_dataset(
            name, v.shape, v.dtype, external=[("other.bin", 0, v.nbytes)]
        ),
        lambda file, name, v: file.create_dataset(name, data=v, compression="gzip"),
        lambda file, name, v: file.create_dataset(name, (len(v), 10**9), v.dtype),
        lambda file, name, v: file.create_dataset(name, v.shape, v.dtype),
        lambda file, name, v: file.create_dataset(name, data=v[:, :3]),
        lambda file, name, v: file.create_dataset(name, data=["text"] * len(v)),
        lambda file, name, v: None,
        _virtual,
    ],
    ids=[
        "external link",
        "soft link",
        "external data",
        "filter",
        "huge",
        "unwritten",
        "shape",
        "type",
        "missing",
        "virtual",
    ],
)
def test_a_file_outside_the_format_is_refused_on_opening(own_cache, replace):
    with h5py.File(own_cache, "r+") as file:
        values = file["visual/embedding"][...]
        del file["visual/embedding"]
        replace(file, "visual/embedding", values)
    with pytest.raises(FeatcacheError, match="/visual/embedding"):
        Cache(own_cache)


def test_a_newer_format_is_refused_with_advice(own_cache):
    with h5py.File(own_cache, "r+") as file:
        file.attrs["format_version"] = np.int32(4)
    with pytest.raises(FeatcacheError, match="Upgrade featcache"):
        featcache.info(own_cache)


def test_files_of_format_1_still_open_whole():
    cache, info = STORED / "format-1.h5", featcache.info(STORED / "format-1.h5")
    assert featcache.verify(cache) == 438
    assert (info["images"], info["classes"], info["format_version"]) == (
        12,
        ["blue", "green", "red"],
        1,
    )
    assert set(info["prompts"]) == {"templates", "descriptions", "negative", "contrastive"}
    assert adapters.adapt(cache, method="layer-ridge", shots=2, seeds=1).runs[0].accuracy == 1
    with np.load(STORED / "format-1-probabilities.npz") as expected:
        for method in expected:
            found = adapters.predict(STORED / f"format-1-{method}.h5", cache)
            by_path = found.probabilities[np.argsort(found.paths)]
            assert np.allclose(by_path, expected[method], atol=1e-3)


def test_rows_come_back_in_the_order_asked_for(tmp_path):
    values = np.random.default_rng(0).normal(size=(9000, 3)).astype("f2")
    write_container(tmp_path / "f.h5", "part", Record(), {"x": values})
    with Container(tmp_path / "f.h5", "part") as file:
        for rows in ([5, 5, 2], range(100, 200), range(0, 900, 3), range(8999, 0, -7), []):
            rows = np.array(rows, int)
            assert (file.read("x", rows) == values[rows]).all()


def test_a_file_with_a_hole_or_a_non_finite_value_is_never_published(tmp_path):
    with (
        pytest.raises(RuntimeError, match="never written"),
        new_container(tmp_path / "f.h5", "part", Record(), {"x": Reserved((2, 1))}) as rows,
    ):
        rows.put("x", np.array([0]), np.ones((1, 1)))
    with pytest.raises(FeatcacheError, match="non-finite"):
        write_container(tmp_path / "f.h5", "part", Record(), {"x": np.array([[np.inf]], "f2")})
    assert not os.listdir(tmp_path)


def test_too_little_space_is_found_before_writing(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(writer.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 8, 1000))
    with pytest.raises(FeatcacheError, match=r"needs .* has 1\.0 kB free"):
        featcache.export(cache, tmp_path / "shared.h5")


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("embedding", (0, 0, "embedding")),
        ("block07/cls", (0, 7, "cls")),
        ("2/embedding", (1, 0, "embedding")),
        ("11/block012/mean", (10, 12, "mean")),
    ],
)
def test_a_layer_prints_as_its_name(name, parts):
    layer = Layer.named(name)
    assert (layer.encoder, layer.block, layer.pooling) == parts and str(layer) == name
