"""torch's update rules, without its optimiser classes, whose first use imports for two seconds."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

MEAN_DECAY, SQUARE_DECAY = 0.9, 0.999  # Adam's betas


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
            beta1=MEAN_DECAY,
            beta2=SQUARE_DECAY,
            lr=rate,
            weight_decay=self._decay,
            eps=self._eps,
            maximize=False,
        )


class AdamW(Adam):
    """`decay` shrinks the weights directly."""

    decoupled = True


class HalfAdamW(AdamW):
    """AdamW as it acts on a model whose matrices are float16, as OpenAI's CLIP is on a GPU.

    The mean square of a small gradient then rounds to zero, which leaves only `eps` to divide by,
    and makes the step many times longer.
    """

    def _update(self, gradients: list[Tensor], rate: float) -> None:
        states = self.parameters, gradients, self._means, self._mean_squares, self._steps
        for weights, gradient, mean, mean_square, step in zip(*states, strict=True):
            step += 1
            mean.lerp_(gradient, 1 - MEAN_DECAY)
            mean_square.mul_(SQUARE_DECAY).addcmul_(gradient, gradient, value=1 - SQUARE_DECAY)
            if weights.ndim > 1:  # its norms stay in float32
                mean_square.copy_(mean_square.half())
            root = (mean_square / (1 - SQUARE_DECAY**step)).sqrt_().add_(self._eps)
            weights.mul_(1 - rate * self._decay)
            weights.addcdiv_(mean / (1 - MEAN_DECAY**step), root, value=-rate)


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
