"""oneDNN's products and convolutions on x86, with weights packed once and activations fused in.

These are the operators that torch.compile emits for a frozen model. Calling them directly needs no
compiler and no warm-up. Biases stay in float32: rounded to bfloat16, a folded batch norm's would
cause most of a ResNet's deviation. `Linear` and `Convolution` are for frozen towers alone.

Float32 products come here only with AVX-512, where torch's own leave half of an AMD core unused.
Without it, torch's are the faster by a fifth.
"""

import platform
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, gelu, linear, silu

_onednn = torch.ops.mkldnn
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
USUAL_ROWS = 512
# In multiplications. Below it, preparing a kernel for each new shape costs more than it gains.
SMALLEST_PRODUCT = 500_000

Activation = Literal["none", "swish", "gelu"]


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and _pass_self_check(dtype)


def dot_products(rows: Tensor, others: Tensor) -> Tensor:
    """rows @ others.mT, with gradients."""
    large = rows.numel() * others.shape[-2] >= SMALLEST_PRODUCT
    if not (HAS_AVX512 and large and has_kernels(rows.device, rows.dtype)):
        return rows @ others.mT
    if rows.ndim == 2:
        return _DotProducts.apply(rows, others)
    return _DotProducts.apply(rows[0], others[0])[None] if len(rows) == 1 else rows @ others.mT


class _DotProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, others: Tensor) -> Tensor:
        context.save_for_backward(rows, others)
        return _onednn._linear_pointwise(_dense(rows), _dense(others), None, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, others = context.saved_tensors
        for_rows, for_others = context.needs_input_grad
        return (
            dot_products(gradient, others.T) if for_rows else None,
            _column_products(gradient, rows) if for_others else None,
        )


def _column_products(first: Tensor, second: Tensor) -> Tensor:
    """first.T @ second. The operator copies a transpose on its left, so the narrower goes there."""
    if first.shape[1] <= second.shape[1]:
        return dot_products(first.T, second.T)
    return dot_products(second.T, first.T).T


def _dense(matrix: Tensor) -> Tensor:
    """oneDNN takes a matrix or a transpose at full speed, but a slice of one 70 times slower."""
    return matrix if matrix.is_contiguous() or matrix.mT.is_contiguous() else matrix.contiguous()


class Linear:
    """Computes in `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._dtype, self._weight, self._bias = dtype, weight.to(dtype), bias
        self._packed = HAS_AVX512 or dtype != torch.float32
        if self._packed:
            self._weight = _onednn._reorder_linear_weight(self._weight, USUAL_ROWS)

    def __call__(self, rows: Tensor, activation: Activation = "none") -> Tensor:
        arguments = rows.to(self._dtype), self._weight, self._bias
        if self._packed:  # the last "none" is GELU's approximation
            return _onednn._linear_pointwise(*arguments, activation, [], "none")
        product = linear(*arguments)
        if activation == "gelu":
            return torch.ops.aten.gelu_(product)
        return silu(product, inplace=True) if activation == "swish" else product

    def in_float32(self, rows: Tensor) -> Tensor:
        return self(rows).float()

    def add(self, rows: Tensor, onto: Tensor) -> Tensor:
        """The product plus float32 `onto`, in float32. It may be written over `onto`."""
        if self._dtype != onto.dtype or not self._packed:
            return onto.add_(self(rows))
        return _onednn._linear_pointwise.binary(rows, onto, self._weight, self._bias, "add")


class Convolution(nn.Module):
    """Computes in `dtype`, on channels-last maps."""

    def __init__(self, layer: Any, dtype: torch.dtype, activation: str = "none") -> None:
        super().__init__()
        self._weight, self._bias = layer.weight.detach().to(dtype), layer.bias
        self._geometry = list(layer.padding), list(layer.stride), list(layer.dilation), layer.groups
        self._activation = activation

    def forward(self, maps: Tensor) -> Tensor:
        return _onednn._convolution_pointwise(*self._arguments(maps), self._activation, [], "")

    def add_and_rectify(self, maps: Tensor, onto: Tensor) -> Tensor:
        """relu(convolution(maps) + onto), written over `onto`."""
        if onto.dtype != torch.float32:  # the fused kernel would want its bias rounded
            return onto.add_(self(maps)).relu_()
        fused = _onednn._convolution_pointwise_.binary
        return fused(onto, *self._arguments(maps), "add", 1.0, "relu", [], "")

    def _arguments(self, maps: Tensor) -> tuple[Any, ...]:
        if not (weight := self._weight).is_mkldnn:  # the best layout depends on the input's size
            reorder = _onednn._reorder_convolution_weight
            self._weight = weight = reorder(weight, *self._geometry, list(maps.shape))
        return maps.to(weight.dtype), weight, self._bias, *self._geometry


@cache
def _pass_self_check(dtype: torch.dtype) -> bool:
    """The operators are private to torch, so any release may drop or change them."""
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not on_x86 or dtype not in (torch.float32, torch.bfloat16):
        return False
    try:
        if dtype == torch.bfloat16 and not _onednn._is_mkldnn_bf16_supported():
            return False
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            pairs = _ours_and_torchs(dtype)
        tolerance = 0.05 if dtype == torch.bfloat16 else 1e-4
        return all(torch.allclose(a.float(), b, atol=tolerance, rtol=tolerance) for a, b in pairs)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _ours_and_torchs(dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator) - 0.5

    rows, weight, bias, onto = random(5, 8), random(8, 8), random(8), random(5, 8)
    dense, product = Linear(weight, bias, dtype), rows @ weight.T
    maps = random(2, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    layer = nn.Conv2d(8, 8, 3, padding=1, device="meta")
    layer.weight, layer.bias = nn.Parameter(random(8, 8, 3, 3)), nn.Parameter(bias)
    convolved = conv2d(maps, layer.weight, bias, padding=1)
    return [
        (_DotProducts.apply(rows.to(dtype), weight.to(dtype)), product),
        (dense(rows, "swish"), silu(product + bias)),
        (dense(rows, "gelu"), gelu(product + bias)),
        (dense.add(rows, onto.clone()), product + bias + onto),
        (Convolution(layer, dtype, "relu")(maps), convolved.relu()),
        (
            Convolution(layer, dtype).add_and_rectify(maps, maps.to(dtype, copy=True)),
            (convolved + maps).relu(),
        ),
    ]
