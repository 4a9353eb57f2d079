"""Every command and every method on a pretend accelerator, and on CUDA where there is one."""

import subprocess
import sys
import warnings
from itertools import islice

import numpy as np
import pytest
import torch

import adapters
import featcache
from adapters.methods.search import best_of
from featcache import FeatcacheError, devices

no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
DEVICES = ["pretend", pytest.param("cuda", marks=no_cuda)]


def test_the_pretend_accelerator_keeps_a_gpus_rules():
    there = torch.ones(3, device="pretend")
    with pytest.raises(RuntimeError, match="both pretend and the CPU"):
        there + torch.ones(3)
    with pytest.raises(RuntimeError, match="both pretend and the CPU"):
        torch.ones(3)[there.long()]
    with pytest.raises((TypeError, RuntimeError)):
        np.asarray(there)
    assert (2 * there)[torch.tensor([0])].cpu().numpy() == [2]


@pytest.fixture
def short_searches(monkeypatch):
    """Each operator costs a trip through Python there, and a grid has thousands of points."""
    for name, module in list(sys.modules.items()):
        if name.startswith("adapters.methods") and hasattr(module, "best_of"):
            monkeypatch.setattr(module, "best_of", lambda all_, *a: best_of(islice(all_, 3), *a))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", adapters.list_methods())
def test_every_method_gives_the_cpus_answers(
    method, device, cache, images, tmp_path, short_searches
):
    options = adapters.list_methods()[method]().options
    settings = {method: {name: 1 for name in ("epochs", "steps") if name in options}}
    (tmp_path / "l.csv").write_text(
        "path,label\n" + "".join(f"train/red/trainred{n}.png,\n" for n in range(5))
    )
    given = {"method": method, "settings": settings}
    runs, scores = [], []
    for on in ("cpu", device):
        runs += adapters.adapt(cache, shots=2, seeds=1, validation="few", device=on, **given).runs
        if method == "ldc":  # it makes no model
            scores.append(runs[-1].auroc)
            continue
        adapters.fit(cache, tmp_path / "m.h5", labels=tmp_path / "l.csv", device=on, **given)
        scores.append(
            adapters.predict(tmp_path / "m.h5", images / "test/red", device=on).probabilities
        )
    assert runs[1].calibration_error == pytest.approx(runs[0].calibration_error, abs=0.02)
    assert np.allclose(*scores, atol=0.02)


@pytest.mark.parametrize("device", DEVICES)
def test_predict_encodes_there_in_the_precision_asked_for(device, cache, images, messages):
    model = adapters.fit(cache, device=device)
    expected = model.predict(cache)
    found = model.predict(images, device=device, precision="float32")
    assert "in float32." in messages.text and sorted(found.paths) == sorted(expected.paths)
    rows = [expected.paths.index(path) for path in found.paths]
    assert np.allclose(found.probabilities, expected.probabilities[rows], atol=2e-3)
    rough = model.predict(images, device="cpu", precision="bfloat16")
    assert 0 < np.abs(rough.probabilities - found.probabilities).max() < 0.2


@pytest.fixture
def nvidia(monkeypatch):
    """A machine whose driver lists a V100."""
    listed = subprocess.CompletedProcess([], 0, "Tesla V100-SXM2-32GB, 470.57\n")
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    monkeypatch.setattr(devices.subprocess, "run", lambda *_, **__: listed)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return monkeypatch


def test_an_old_driver_stops_an_extraction_with_the_cause(
    nvidia, images, vit, cache, tmp_path, messages
):
    nvidia.setattr(
        torch.cuda, "is_available", lambda: bool(warnings.warn("driver is too old", stacklevel=1))
    )
    with pytest.raises(
        FeatcacheError, match=r"V100.*driver 470.*Update the driver.*too old.*device=cpu"
    ):
        featcache.extract(images, tmp_path / "c.h5", model=vit)
    assert featcache.extract(images, tmp_path / "c.h5", model=vit, device="cpu").encoded == 54
    assert adapters.fit(cache).device.type == "cpu" and "Using the processor" in messages.text
    nvidia.setenv("CUDA_VISIBLE_DEVICES", "")
    nvidia.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.pick_device(None, insist=True).type == "cpu"


def test_so_does_a_build_without_cuda(nvidia):
    nvidia.setattr(torch.version, "cuda", None)
    with pytest.raises(FeatcacheError, match=r"built without CUDA\. Install"):
        devices.pick_device("cuda")


def test_and_a_build_that_has_dropped_the_gpu(nvidia):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    answers = {"is_available": True, "device_count": 1, "get_device_name": "Tesla V100"}
    answers |= {"get_device_capability": (7, 0), "get_arch_list": ["sm_75", "sm_90"]}
    for name, answer in answers.items():
        nvidia.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    nvidia.setattr(torch, "ones", no_kernel)
    with pytest.raises(
        FeatcacheError, match=r"for sm_75, sm_90, and Tesla V100 is sm_70\. Install"
    ):
        devices.pick_device(None, insist=True)
