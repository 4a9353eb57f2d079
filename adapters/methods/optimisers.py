"""torch's update rules, without its optimiser classes, whose first use imports for two seconds."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd


class Optimiser:
    """`rate` is the base that a schedule scales."""

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        self.parameters, self.rate = list(parameters), rate

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Use up the parameters' gradients. One with none has a gradient of zero."""
        gradients = [
            torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters
        ]
        self._update(gradients, rate)
        for parameter in self.parameters:
            parameter.grad = None

    def _update(self, gradients: list[Tensor], rate: float) -> None:
        raise NotImplementedError


class Adam(Optimiser):
    """`decay` is an L2 penalty."""

    decoupled = False

    def __init__(
        self, parameters: Iterable[Tensor], rate: float, *, eps: float = 1e-8, decay: float
    ) -> None:
        super().__init__(parameters, rate)
        self._eps, self._decay = eps, decay
        self._means = [torch.zeros_like(each) for each in self.parameters]
        self._mean_squares = [torch.zeros_like(each) for each in self.parameters]
        self._steps = [each.new_zeros(()) for each in self.parameters]

    def _update(self, gradients: list[Tensor], rate: float) -> None:
        adam(
            self.parameters,
            gradients,
            self._means,
            self._mean_squares,
            [],
            self._steps,
            fused=True,
            decoupled_weight_decay=self.decoupled,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=self._decay,
            eps=self._eps,
            maximize=False,
        )


class AdamW(Adam):
    """`decay` shrinks the weights directly."""

    decoupled = True


class CoOpSgd(Optimiser):
    """The optimiser of CoOp, and of the papers that build on its code."""

    def __init__(self, parameters: Iterable[Tensor], rate: float) -> None:
        super().__init__(parameters, rate)
        self._momenta: list[Tensor | None] = [torch.zeros_like(each) for each in self.parameters]

    def _update(self, gradients: list[Tensor], rate: float) -> None:
        sgd(
            self.parameters,
            gradients,
            self._momenta,
            fused=True,
            weight_decay=5e-4,
            momentum=0.9,
            lr=rate,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
