"""What SCAN learns beyond SimNL: the style bank, the cross-attention and the visual branch (3.3).

Several draws are trained at once, so every shape here has [draws] in front.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize, relu

from adapters.episodes.task import Task, class_means
from adapters.methods.dual_network import Frozen, Keys, Residuals, SharedKeys, ShiftedKeys
from adapters.methods.training import learnt, random_weights
from featcache.internal import dot_products

# Of the attention's one head, and of the style bank's hidden layer. The paper gives neither.
HIDDEN_WIDTH = 16


class RandomWeights:
    """Matrices [inputs, outputs], each draw's from its own generator."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._generators = [task.generator() for task in tasks]
        self._device = tasks[0].labels.device

    def __call__(self, inputs: int, outputs: int) -> nn.Parameter:
        shape, device = (inputs, outputs), self._device
        return learnt(
            torch.stack([random_weights(shape, inputs, g, device) for g in self._generators])
        )


class StyleBank(nn.Module):
    """Section 3.3.1: each text picks a mixture of learnt style vectors, which start at zero."""

    def __init__(self, width: int, styles: int, random: RandomWeights) -> None:
        super().__init__()
        self.into_hidden = random(width, HIDDEN_WIDTH)
        self.into_styles = random(HIDDEN_WIDTH, styles)
        self.bank = learnt(self.into_styles.new_zeros(len(self.into_styles), styles, width))

    def forward(self, texts: Tensor) -> Tensor:
        """[texts, width] to what is added to them, [texts, width]."""
        hidden = relu(texts @ self.into_hidden)
        shares = (hidden @ self.into_styles).softmax(-1)  # [texts, styles]
        return shares @ self.bank


class CrossAttention(nn.Module):
    """Section 3.3.1: the texts attend to the support. The output starts at zero."""

    def __init__(self, width: int, penalty: float, random: RandomWeights) -> None:
        super().__init__()
        self.query = random(width, HIDDEN_WIDTH)
        self.key_and_value = random(width, 2 * HIDDEN_WIDTH)
        self.output = learnt(self.query.new_zeros(len(self.query), HIDDEN_WIDTH, width))

        def add_penalty(weights: Tensor) -> None:
            """The gradient of section 3.5's gamma |theta|^2, which autograd is slow to find."""
            assert weights.grad is not None
            weights.grad.add_(weights.detach(), alpha=2 * penalty)

        for weights in self.parameters():
            weights.register_post_accumulate_grad_hook(add_penalty)

    def forward(self, texts: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """texts: [texts, width]. images: [support, width].

        Returns the output [texts, width], and the attention's shares [texts, support].
        """
        queries = texts @ self.query / math.sqrt(HIDDEN_WIDTH)  # [texts, hidden]
        keys, values = (images @ self.key_and_value).chunk(2, -1)  # [support, hidden] each
        shares = (queries @ keys.mT).softmax(-1)
        return shares @ values @ self.output, shares


class VisualBranch(nn.Module):
    """Section 3.3.2: W_v LayerNorm(v_c + r_c) for each class's prototype v_c, normalised.

    W_v meets only the prototypes, so it is learnt within their span: W_v = I + change^T basis. That
    can send them anywhere, with classes x width numbers to update in place of width x width.
    """

    def __init__(self, prototypes: Tensor) -> None:
        super().__init__()
        self.prototypes = prototypes
        self.untrained = normalize(layer_norm(prototypes, prototypes.shape[-1:]), dim=-1)
        self.basis = torch.linalg.qr(self.untrained.mT).Q.mT.contiguous()  # [rank, width]
        self.change = learnt(torch.zeros_like(self.basis))

    def forward(self, residuals: Tensor) -> Tensor:
        """[classes, width] to unit [classes, width]."""
        enhanced = layer_norm(self.prototypes + residuals, residuals.shape[-1:])
        coordinates = dot_products(enhanced, self.basis)  # [classes, rank]
        return normalize(enhanced + dot_products(coordinates, self.change.mT), dim=-1)


class ScanNetwork(Residuals):
    """With `literal`, attention replaces the text and every key is its class's prototype."""

    def __init__(
        self,
        frozen: Frozen,
        tasks: Sequence[Task],
        *,
        styles: int,
        attention: bool,
        attention_penalty: float,
        visual: bool,
        literal: bool,
    ) -> None:
        super().__init__(frozen)
        width, random = frozen.keys.shape[-1], RandomWeights(tasks)
        prototypes = [
            class_means(keys, task.labels, task.classes)
            for keys, task in zip(frozen.keys, tasks, strict=True)
        ]
        self.literal = literal
        self.style = StyleBank(width, styles, random) if styles else None
        self.attention = CrossAttention(width, attention_penalty, random) if attention else None
        self.visual = VisualBranch(torch.stack(prototypes)) if visual else None

    def adapted_texts(self) -> Tensor:
        frozen = self.frozen
        texts = super().adapted_texts().flatten(-3, -2)  # [2 x classes, width]
        if self.style:
            texts = texts + self.style(frozen.texts.flatten(-3, -2))
        if self.attention:
            output, shares = self.attention(texts, frozen.keys)
            texts = output + (shares @ frozen.keys if self.literal else texts)
        return texts.view_as(frozen.texts)

    def adapted_keys(self) -> Keys:
        if not self.visual:
            return super().adapted_keys()
        prototypes = self.visual(self.on_keys)
        if self.literal:
            return SharedKeys(prototypes, self.frozen.labels)
        return ShiftedKeys(self.frozen.keys, prototypes - self.visual.untrained, self.frozen.labels)
