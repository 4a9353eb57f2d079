"""GraphAdapter: Tuning Vision-Language Models With Dual Knowledge Graph."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from adapters.episodes.task import Task, class_means
from adapters.methods.base import Needs
from adapters.methods.training import Schedule, learn_class_vectors, learnt, random_weights
from adapters.methods.zero_shot import CosineClassifier

TEXT_GRAPH_SHARE = 0.7


def propagate(text: Tensor, nodes: Tensor) -> Tensor:
    """For each class, the first row of D^-1/2 A D^-1/2 X, where X stacks its text on the nodes.

    text, nodes: [classes, width]. The graphs differ only in that row, so none is built whole.
    """
    unit = normalize(nodes, dim=1)
    links = (normalize(text, dim=1) @ unit.T).clamp(min=0)
    own_degree = 2 + links.sum(1, keepdim=True)
    node_degrees = (unit @ unit.T).clamp(min=0).sum(1) + 1 + links
    return 2 * text / own_degree + (links / (own_degree * node_degrees).sqrt()) @ nodes


@dataclass(kw_only=True, eq=False)
class GraphAdapter(CosineClassifier):
    """Adjusts each class's text by one graph convolution over the texts and one over the images."""

    paper = "Li et al., NeurIPS 2023"
    needs = Needs(views=True)

    beta: Annotated[float, Field(ge=0, le=1)] = 0.6
    epochs: PositiveInt = 100
    rate: PositiveFloat = 1e-3

    def fit(self, task: Task) -> Self:
        text = task.prompts.raw_means()
        images = class_means(task.support.views().mean(1), task.labels, task.classes)
        gathered = torch.stack([propagate(text, text), propagate(text, images)])
        width = text.shape[1]
        weights = random_weights((2, width, width), width, task.generator(), text.device)
        bias = learnt(torch.zeros_like(gathered))

        def class_vectors() -> Tensor:
            from_text, from_images = (gathered @ weights + bias).tanh()
            return torch.lerp(torch.lerp(from_images, from_text, TEXT_GRAPH_SHARE), text, self.beta)

        optimiser = torch.optim.Adam([weights, bias], self.rate, weight_decay=5e-4, fused=True)
        schedule = Schedule.of_epochs(task, self.epochs, 256, warm_up=True)
        return self.keep(learn_class_vectors(task, class_vectors, optimiser, schedule), task)
