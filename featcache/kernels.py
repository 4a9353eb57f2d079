"""oneDNN's products and convolutions on x86, with weights packed once and activations fused in.

These are the operators that torch.compile emits for a frozen model. Calling them directly needs no
compiler and no warm-up. Biases stay in float32: rounded to bfloat16, a folded batch norm's would
cause most of a ResNet's deviation.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_onednn = torch.ops.mkldnn
USUAL_ROWS = 512
# In multiplications. Below it, preparing a kernel for each new shape costs more than it gains.
SMALLEST_PRODUCT = 500_000


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    on_x86 = device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64")
    if not on_x86 or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(_onednn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def dot_products(rows: Tensor, others: Tensor) -> Tensor:
    """rows @ others.T, outside autograd. torch's own product leaves half of an AMD core unused."""
    if rows.numel() * len(others) < SMALLEST_PRODUCT or not has_kernels(rows.device, rows.dtype):
        return rows @ others.T
    return _onednn._linear_pointwise(rows, others, None, "none", [], "")


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right for two matrices, by `dot_products`, with gradients."""
    return _Product.apply(left, right)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return dot_products(left, right.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (for_left, for_right) = context.saved_tensors, context.needs_input_grad
        return (
            dot_products(gradient, right) if for_left else None,
            dot_products(left.T, gradient.T) if for_right else None,
        )


class Linear:
    """Computes in `dtype`. `scale` is a LayerScale that follows the layer, and is folded into it."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, scale: Any = None
    ) -> None:
        if (gain := getattr(scale, "gamma", None)) is not None:
            weight, bias = weight * gain[:, None], bias * gain
        self._dtype = dtype
        self._arguments = _onednn._reorder_linear_weight(weight.to(dtype), USUAL_ROWS), bias

    def __call__(self, rows: Tensor, activation: str = "none") -> Tensor:
        return _onednn._linear_pointwise(rows.to(self._dtype), *self._arguments, activation, [], "")

    def in_float32(self, rows: Tensor) -> Tensor:
        return self(rows).float()

    def add(self, rows: Tensor, onto: Tensor) -> Tensor:
        """The product plus float32 `onto`, in float32. It may be written over `onto`."""
        if self._dtype != onto.dtype:
            return onto.add_(self(rows))
        return _onednn._linear_pointwise.binary(rows, onto, *self._arguments, "add")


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
        if not self._weight.is_mkldnn:  # the best layout depends on the input's size
            reorder = _onednn._reorder_convolution_weight
            self._weight = reorder(self._weight, *self._geometry, list(maps.shape))
        return maps.to(self._weight.dtype), self._weight, self._bias, *self._geometry
