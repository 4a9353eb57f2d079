import platform

import pytest
import torch

from featcache import kernels
from featcache.kernels import SMALLEST_PRODUCT, dot_products

LAYOUTS = {
    "plain": lambda values: values,
    "transposed": lambda values: values.T.contiguous().T,
    "some columns": lambda values: values.repeat(1, 2)[:, : values.shape[1]],
    "some columns, transposed": lambda values: values.T.repeat(1, 2)[:, : len(values)].T,
    "every other row": lambda values: values.repeat_interleave(2, 0)[::2],
}


@pytest.fixture(autouse=True)
def with_avx512(monkeypatch):
    """oneDNN's products run on any x86, though they are used only where they are faster."""
    monkeypatch.setattr(kernels, "HAS_AVX512", True)


@pytest.mark.parametrize("draws", [1, 3])
def test_each_draw_has_its_own_product(draws):
    a, b = torch.randn(2, draws, 90, 80, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(dot_products(a, b), torch.einsum("drw,dow->dro", a, b), atol=1e-4)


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


@pytest.mark.parametrize("shape", [(4, 4, 4), (100, 70, 130), (100, 130, 70)])
def test_gradients_pass_through_at_every_size(shape):
    rows, width, others = shape
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(n, width, generator=generator, requires_grad=True) for n in (rows, others))
    ours, torchs = (
        torch.autograd.grad(p.sin().sum(), (a, b)) for p in (dot_products(a, b), a @ b.T)
    )
    assert all(torch.allclose(x, y, atol=1e-3) for x, y in zip(ours, torchs, strict=True))


@pytest.mark.parametrize("operator", [None, lambda rows, *_: 0 * rows], ids=["gone", "wrong"])
def test_plain_torch_takes_over_if_a_private_operator_changes(operator, monkeypatch):
    monkeypatch.setattr(kernels, "_pass_self_check", kernels._pass_self_check.__wrapped__)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    assert not kernels.has_kernels(torch.device("cpu"), torch.float32)
    assert torch.equal(dot_products(torch.eye(100), torch.eye(100)), torch.eye(100))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86")
@pytest.mark.parametrize("avx512", [False, True])
def test_the_kernels_pass_their_own_check(avx512, monkeypatch):
    monkeypatch.setattr(kernels, "HAS_AVX512", avx512)
    monkeypatch.setattr(kernels, "_pass_self_check", kernels._pass_self_check.__wrapped__)
    assert kernels.has_kernels(torch.device("cpu"), torch.float32)
