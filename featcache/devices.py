"""Picks the torch device."""

import os

import torch

from featcache.errors import FeatcacheError


def pick_device(name: str | None, *, float64: bool = False) -> torch.device:
    """`auto` or None takes CUDA, then Apple's MPS, then the CPU. MPS has no float64."""
    has_mps = torch.backends.mps.is_available()
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps and not float64 else "cpu"
    try:
        device = torch.device(str(name).lower())
    except RuntimeError:
        raise FeatcacheError(f"--device {name}: use auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
        if device.index is None:  # under torchrun, each rank of a node takes a GPU of its own
            index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
            return torch.device("cuda", index)
    elif device.type == "mps" and has_mps:
        if float64:
            raise FeatcacheError("--device mps: adapting needs float64, which it lacks. Use cpu.")
    elif device.type != "cpu":
        raise FeatcacheError(f"--device {name}: this machine has no such device.")
    return device
