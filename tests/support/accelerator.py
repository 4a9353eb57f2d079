"""A pretend accelerator, on torch's PrivateUse1 backend. It computes on the CPU, by a GPU's rules.

Mixing its tensors with the CPU's fails, and so does handing one to NumPy.
"""

import torch
from torch.utils.backend_registration import _DummyBackendModule as Backend
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend as register

aten = torch.ops.aten
NAME = "pretend"
# As on CUDA, these take CPU tensors as well: as the source of a copy, or as indices.
COPIES = {aten.copy_, aten._to_copy, aten.to}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Module(Backend):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


register(NAME, Module())
DEVICE = torch.device(NAME, 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        shape = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **shape
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{NAME}({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})


def _run(operator, *args, **kwargs):
    kind, wrappers = operator.overloadpacket, {}

    def on_the_cpu(value, may_be_there):
        if isinstance(value, OnDevice):
            wrappers[id(value.held)] = value
            return value.held
        if isinstance(value, torch.Tensor) and value.ndim and not may_be_there:
            raise RuntimeError(f"{operator} was given tensors on both {NAME} and the CPU")
        if isinstance(value, list | tuple):
            return [on_the_cpu(each, may_be_there) for each in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrapped(held):
        if isinstance(held, list | tuple):
            return type(held)(map(wrapped, held))
        if not isinstance(held, torch.Tensor):
            return held
        return wrappers[id(held)] if id(held) in wrappers else OnDevice(held)

    result = operator(
        *(
            on_the_cpu(a, kind in COPIES or (kind in INDEXING and at == 1))
            for at, a in enumerate(args)
        ),
        **{name: on_the_cpu(value, False) for name, value in kwargs.items()},
    )
    to_the_cpu = kwargs.get("device") == torch.device("cpu")
    if to_the_cpu or (kind is aten.copy_ and not isinstance(args[0], OnDevice)):
        return result
    return wrapped(result)


# Operators with no tensor among their arguments, and copies that bypass Python's dispatch.
_library = torch.library.Library("_", "IMPL")
_library.fallback(_run, "PrivateUse1")
_aten = torch.library.Library("aten", "IMPL")
_aten.impl(
    "_copy_from", lambda source, to, _=False: _run(aten.copy_.default, to, source), "PrivateUse1"
)
