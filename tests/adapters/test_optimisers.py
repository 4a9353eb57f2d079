from functools import partial

import pytest
import torch

from adapters.methods.optimisers import Adam, AdamW, CoOpSgd, HalfAdamW

OURS_AND_TORCHS = {
    "Adam": (partial(Adam, decay=0.3), partial(torch.optim.Adam, weight_decay=0.3)),
    "AdamW": (
        partial(AdamW, eps=0.1, decay=0.3),
        partial(torch.optim.AdamW, eps=0.1, weight_decay=0.3),
    ),
    "SGD": (CoOpSgd, partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4)),
}


@pytest.mark.parametrize("name", OURS_AND_TORCHS)
def test_the_updates_are_those_of_torchs_optimisers(name):
    start = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
    found, expected = (start.clone().requires_grad_() for _ in range(2))
    ours, torchs = OURS_AND_TORCHS[name]
    ours, torchs = ours([found], 0.1), torchs([expected], 0.1)
    for _ in range(6):
        torchs.zero_grad()
        (found.T.sin().sum() + expected.T.sin().sum()).backward()
        ours.step(0.1)
        torchs.step()
    assert torch.allclose(found, expected, atol=1e-6) and not torch.allclose(found, start)


def test_half_adamw_moves_a_matrix_as_torch_does_in_float16():
    gradient = torch.logspace(-4, 0, 40).view(4, 10)
    ours, half, full = torch.zeros(4, 10), torch.zeros(4, 10).half(), torch.zeros(4, 10)
    optimiser = HalfAdamW([ours], 1e-3, eps=1e-4, decay=0.1)
    torchs = torch.optim.AdamW([half, full], 1e-3, eps=1e-4, weight_decay=0.1)
    for _ in range(5):
        ours.grad, half.grad, full.grad = gradient, gradient.half(), gradient
        optimiser.step(1e-3)
        torchs.step()
    assert torch.allclose(ours, half.float(), rtol=0.02) and (ours / full).max() > 20
