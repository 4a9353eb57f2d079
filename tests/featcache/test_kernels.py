import pytest
import torch

from featcache.kernels import SMALLEST_PRODUCT, dot_products

LAYOUTS = {
    "plain": lambda values: values,
    "transposed": lambda values: values.T.contiguous().T,
    "some columns": lambda values: values.repeat(1, 2)[:, : values.shape[1]],
    "some columns, transposed": lambda values: values.T.repeat(1, 2)[:, : len(values)].T,
    "every other row": lambda values: values.repeat_interleave(2, 0)[::2],
}


@pytest.mark.parametrize("shape", [(70, 130, 90), (1, 1000, 600), (600, 1000, 1), (800, 1, 800)])
@pytest.mark.parametrize("first", LAYOUTS)
def test_large_products_are_right_whatever_the_strides(first, shape):
    rows, width, others = shape
    assert rows * width * others >= SMALLEST_PRODUCT
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(count, width, generator=generator) for count in (rows, others))
    for second in LAYOUTS.values():
        found = dot_products(LAYOUTS[first](a), second(b))
        assert torch.allclose(found.double(), a.double() @ b.double().T, atol=2e-4)
