"""What SCAN learns beyond SimNL: the style bank, the cross-attention and the visual branch (3.3)."""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, normalize, relu

from adapters.episodes.task import Task, class_means
from adapters.methods.dual import Residuals, ShiftedKeys
from adapters.methods.training import learnt, random_weights
from featcache.kernels import product

KEY_WIDTH = 64  # of the attention's queries and keys; its values keep the full width


class ScanNetwork(Residuals):
    """With `literal`, attention replaces the text and every key is its class's prototype."""

    def __init__(
        self,
        frozen: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
        task: Task,
        *,
        styles: int,
        attention: bool,
        visual: bool,
        literal: bool,
    ) -> None:
        super().__init__(*frozen)
        self._literal = literal
        width, device, generator = self.keys.shape[1], self.keys.device, task.generator()
        identity = torch.eye(width, device=device)
        self.style: list[Tensor] = []
        if styles:
            hidden = max(width // 4, 1)
            self.style = [
                random_weights((width, hidden), width, generator, device),
                random_weights((hidden, styles), hidden, generator, device),
                learnt(identity.new_zeros(styles, width)),
            ]
        self.attention: list[Tensor] = []
        if attention:
            shapes = (width, KEY_WIDTH), (KEY_WIDTH, width)
            self.attention = [random_weights(shape, width, generator, device) for shape in shapes]
            self.attention += [learnt(identity), learnt(identity if literal else 0 * identity)]
        self.visual = [learnt(identity)] if visual else []
        self._prototypes = class_means(self.keys, self.labels, task.classes)
        self._at_the_start = normalize(layer_norm(self._prototypes, (width,)), dim=1)

    def positive_parameters(self) -> list[Tensor]:
        return [*super().positive_parameters(), *self.style, *self.attention, *self.visual]

    def adapted_texts(self) -> Tensor:
        texts = super().adapted_texts()
        if self.style:
            into_hidden, into_styles, bank = self.style
            shares = relu(product(self.texts.flatten(0, 1), into_hidden)) @ into_styles
            texts = texts + (shares.softmax(1) @ bank).view_as(texts)
        if self.attention:
            query, key, value, output = self.attention
            asked = product(texts.flatten(0, 1), query) / math.sqrt(KEY_WIDTH)
            scores = product(asked, product(key, self.keys.T))
            attended = reduce(product, [scores.softmax(1), self.keys, value, output]).view_as(texts)
            texts = attended if self._literal else texts + attended
        return texts

    def adapted_keys(self) -> ShiftedKeys:
        if not self.visual:
            return super().adapted_keys()
        enhanced = layer_norm(self._prototypes + self.on_keys, self.keys.shape[1:])
        prototypes = normalize(product(enhanced, self.visual[0]), dim=1)
        if self._literal:
            return ShiftedKeys(torch.zeros_like(self.keys), prototypes, self.labels)
        return ShiftedKeys(self.keys, prototypes - self._at_the_start, self.labels)
