"""Picks the torch device, and keeps float32 exact on it."""

import logging
import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from featcache.errors import FeatcacheError

log = logging.getLogger(__name__)

BUILDS = "https://pytorch.org/get-started/locally/"


def pick_device(name: str | None, *, float64: bool = False, insist: bool = False) -> torch.device:
    """`auto` or None takes CUDA, then Apple's MPS, then the CPU. MPS has no `float64`.

    An NVIDIA GPU that torch cannot use is passed over with a warning or, with `insist`, is an error.
    """
    if name in (None, "auto"):
        return _best_device(float64, insist)
    try:
        device = torch.device(str(name).lower())
    except RuntimeError:
        raise FeatcacheError(f"`device={name}`: use auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cuda" and (fault := _nvidia_fault(device)):
        raise FeatcacheError(fault)
    if not _exists(device):
        raise FeatcacheError(f"`device={name}`: this machine has no such device.")
    if device.type == "mps" and float64:
        raise FeatcacheError("`device=mps`: adapting needs float64, which it lacks. Use cpu.")
    return _own_gpu() if device == torch.device("cuda") else device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def reuse_freed_memory() -> None:
    """Once it has freed a block this large, glibc keeps smaller ones, and does not map them afresh."""
    torch.empty(31 * 1024**2, dtype=torch.uint8)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Forbid TF32 and bfloat16 in place of float32, whatever the caller or cuDNN prefers."""
    backends: Any = torch.backends
    operators = [backends.cuda.matmul, backends.cudnn.conv]
    operators += backends.mkldnn.matmul, backends.mkldnn.conv
    rounding = [
        (op, op.fp32_precision) for op in operators if op.fp32_precision in ("tf32", "bf16")
    ]
    for operator, _ in rounding:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operator, before in rounding:
            operator.fp32_precision = "none"  # it may have inherited its setting, and should again
            if operator.fp32_precision != before:
                operator.fp32_precision = before


def _best_device(float64: bool, insist: bool) -> torch.device:
    if fault := _nvidia_fault(torch.device("cuda")):
        if insist:
            raise FeatcacheError(f"{fault} To use the processor instead, pass `device=cpu`.")
        log.warning(f"{fault} Using the processor instead.")
    elif torch.cuda.is_available():
        return _own_gpu()
    return torch.device("mps" if torch.backends.mps.is_available() and not float64 else "cpu")


def _own_gpu() -> torch.device:
    """Under torchrun, each rank of a node takes a GPU of its own."""
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def _exists(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    if not (module and hasattr(module, "device_count") and module.is_available()):
        return False
    return (device.index or 0) < module.device_count()


def _nvidia_fault(device: torch.device) -> str:
    """Why torch cannot use this machine's NVIDIA GPU, and the fix. Empty if it can, or there is none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")  # torch names a driver's fault only in a warning
        if torch.cuda.is_available():
            return _kernel_fault(_own_gpu() if device.index is None else device)
    if not (gpu := _nvidia_gpu()):
        return ""
    if torch.version.cuda is None:
        return (
            f"This machine has a GPU ({gpu}), but torch {torch.__version__} was built without CUDA. "
            f"Install a CUDA build from {BUILDS}."
        )
    said = f" It says: {_first_line(caught[0].message)}" if caught else ""
    return (
        f"torch {torch.__version__} cannot use this machine's GPU ({gpu}). Update the driver to one "
        f"for CUDA {torch.version.cuda}, or install a build for an older CUDA from {BUILDS}.{said}"
    )


def _kernel_fault(device: torch.device) -> str:
    """torch calls a GPU available even if the build holds no code for it."""
    if not _exists(device):
        return ""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            return (
                f"torch cannot start on {device}: {_first_line(error)}. See what nvidia-smi shows."
            )
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"torch {torch.__version__} was built for {', '.join(torch.cuda.get_arch_list())}, and "
            f"{device_name(device)} is sm_{major}{minor}. Install a build that has it from {BUILDS}."
        )
    return ""


def _nvidia_gpu() -> str:
    """The first GPU's name and driver, as the driver reports them, unless the user has hidden it."""
    program = shutil.which("nvidia-smi")
    if not program or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return ""
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        return _first_line(listed.stdout).replace(", ", ", driver ")
    return ""


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]
