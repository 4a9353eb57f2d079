"""What SCAN learns beyond SimNL: the style bank, the cross-attention and the visual branch (3.3)."""

import math

import torch
from torch import Tensor
from torch.linalg import multi_dot
from torch.nn.functional import layer_norm, normalize, relu

from adapters.episodes.task import Task, class_means
from adapters.methods.dual import Residuals
from adapters.methods.training import learnt, random_weights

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
            texts = texts + (relu(self.texts @ into_hidden) @ into_styles).softmax(-1) @ bank
        if self.attention:
            query, key, value, output = self.attention
            # multi_dot finds the cheap order, which differs between ten classes and a thousand.
            scores = multi_dot(
                [texts.flatten(0, 1) / math.sqrt(KEY_WIDTH), query, key, self.keys.T]
            )
            attended = (scores.softmax(1) @ self.keys @ value @ output).view_as(texts)
            texts = attended if self._literal else texts + attended
        return texts

    def adapted_keys(self) -> Tensor:
        if not self.visual:
            return super().adapted_keys()
        enhanced = layer_norm(self._prototypes + self.on_keys, self.keys.shape[1:])
        prototypes = normalize(enhanced @ self.visual[0], dim=1)
        if self._literal:
            return prototypes.index_select(0, self.labels)
        return self.keys + (prototypes - self._at_the_start).index_select(0, self.labels)
