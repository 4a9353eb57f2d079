"""What SCAN learns beyond SimNL: the style bank, the cross-attention and the visual branch (3.3)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize, relu

from adapters.episodes.task import Task, class_means
from adapters.methods.dual_network import Frozen, Residuals, ShiftedKeys
from adapters.methods.training import learnt, random_weights
from featcache import dot_products

KEY_WIDTH = 64  # of the attention's queries and keys; its values keep the full width


class StyleBank(nn.Module):
    """Section 3.3.1: each text picks a mixture of learnt style vectors, which start at zero."""

    def __init__(
        self, width: int, styles: int, generator: torch.Generator, device: torch.device
    ) -> None:
        super().__init__()
        hidden = max(width // 4, 1)
        self.into_hidden = random_weights((width, hidden), width, generator, device)
        self.into_styles = random_weights((hidden, styles), hidden, generator, device)
        self.bank = learnt(torch.zeros(styles, width, device=device))

    def forward(self, texts: Tensor) -> Tensor:
        """[texts, width] to what is added to them, [texts, width]."""
        hidden = relu(dot_products(texts, self.into_hidden.T))
        shares = (hidden @ self.into_styles).softmax(1)  # [texts, styles]
        return shares @ self.bank


class CrossAttention(nn.Module):
    """Section 3.3.1: the texts attend to the support. Unless `literal`, the output starts at zero."""

    def __init__(
        self, width: int, literal: bool, generator: torch.Generator, device: torch.device
    ) -> None:
        super().__init__()
        identity = torch.eye(width, device=device)
        self.query = random_weights((width, KEY_WIDTH), width, generator, device)
        self.key = random_weights((KEY_WIDTH, width), width, generator, device)
        self.value = learnt(identity)
        self.output = learnt(identity if literal else torch.zeros_like(identity))

    def forward(self, texts: Tensor, images: Tensor) -> Tensor:
        """texts: [texts, width]. images: [support, width]. Returns [texts, width]."""
        queries = dot_products(texts, self.query.T) / math.sqrt(KEY_WIDTH)  # [texts, KEY_WIDTH]
        keys = dot_products(self.key, images)  # [KEY_WIDTH, support]
        shares = dot_products(queries, keys.T).softmax(1)  # [texts, support]
        # Averaging before the value projection is the same, and there are fewer texts than images.
        averaged = dot_products(shares, images.T)
        values = dot_products(averaged, self.value.T)
        return dot_products(values, self.output.T)


class VisualBranch(nn.Module):
    """Section 3.3.2: W_v LayerNorm(v_c + r_c) for each class's prototype v_c, normalised."""

    def __init__(self, prototypes: Tensor) -> None:
        super().__init__()
        width = prototypes.shape[1]
        self.prototypes = nn.Buffer(prototypes)
        self.untrained = nn.Buffer(normalize(layer_norm(prototypes, (width,)), dim=1))
        self.projection = learnt(torch.eye(width, device=prototypes.device))

    def forward(self, residuals: Tensor) -> Tensor:
        """[classes, width] to unit [classes, width]."""
        enhanced = layer_norm(self.prototypes + residuals, residuals.shape[1:])
        return normalize(dot_products(enhanced, self.projection.T), dim=1)


class ScanNetwork(Residuals):
    """With `literal`, attention replaces the text and every key is its class's prototype."""

    def __init__(
        self,
        frozen: Frozen,
        task: Task,
        *,
        styles: int,
        attention: bool,
        visual: bool,
        literal: bool,
    ) -> None:
        super().__init__(frozen)
        width, device, generator = frozen.keys.shape[1], frozen.keys.device, task.generator()
        prototypes = class_means(frozen.keys, frozen.labels, task.classes)
        self.literal = literal
        self.style = StyleBank(width, styles, generator, device) if styles else None
        self.attention = CrossAttention(width, literal, generator, device) if attention else None
        self.visual = VisualBranch(prototypes) if visual else None

    def adapted_texts(self) -> Tensor:
        texts = super().adapted_texts()
        if self.style:
            texts = texts + self.style(self.texts.flatten(0, 1)).view_as(texts)
        if self.attention:
            attended = self.attention(texts.flatten(0, 1), self.keys).view_as(texts)
            texts = attended if self.literal else texts + attended
        return texts

    def adapted_keys(self) -> ShiftedKeys:
        if not self.visual:
            return super().adapted_keys()
        prototypes = self.visual(self.on_keys)
        if self.literal:
            return ShiftedKeys(torch.zeros_like(self.keys), prototypes, self.labels)
        return ShiftedKeys(self.keys, prototypes - self.visual.untrained, self.labels)
