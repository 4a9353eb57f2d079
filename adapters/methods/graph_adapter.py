"""GraphAdapter: Tuning Vision-Language Models With Dual Knowledge Graph."""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from adapters.episodes.task import Needs, Task, class_means
from adapters.methods.optimisers import Adam
from adapters.methods.training import Schedule, learn_class_vectors, learnt, random_weights
from adapters.methods.zero_shot import CosineClassifier

TEXT_GRAPH_SHARE = 0.7


def propagate(text: Tensor, nodes: Tensor) -> Tensor:
    """For each class, the first row of D^-1/2 A D^-1/2 X, where X stacks its text on the nodes.

    text, nodes: [classes, width]. The graphs differ only in that row, so none is built whole.
    """
    unit = normalize(nodes, dim=1)
    links = (normalize(text, dim=1) @ unit.T).clamp(min=0)
    # A node's link to itself is 2: its own cosine, and the identity that the convolution adds.
    own_degree = 2 + links.sum(1, keepdim=True)  # [classes, 1]
    among_nodes = (unit @ unit.T).clamp(min=0)
    node_degrees = among_nodes.sum(1) + 1 + links  # [classes, nodes]
    scaled_links = links / (own_degree * node_degrees).sqrt()
    return 2 * text / own_degree + scaled_links @ nodes


class DualGraph(nn.Module):
    """One graph convolution over the classes' texts, and one over their mean images."""

    def __init__(
        self, text: Tensor, images: Tensor, beta: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        width = text.shape[1]
        self.text, self.beta = nn.Buffer(text), beta
        # The graphs are fixed, so they are propagated once: [2, classes, width].
        self.propagated = nn.Buffer(torch.stack([propagate(text, text), propagate(text, images)]))
        self.weights = random_weights((2, width, width), width, generator, text.device)
        self.bias = learnt(torch.zeros_like(self.propagated))

    def forward(self) -> Tensor:
        """The class vectors: [classes, width]."""
        from_text, from_images = (self.propagated @ self.weights + self.bias).tanh()
        from_graphs = torch.lerp(from_images, from_text, TEXT_GRAPH_SHARE)
        return torch.lerp(from_graphs, self.text, self.beta)


@dataclass(kw_only=True, eq=False)
class GraphAdapter(CosineClassifier):
    """Adjusts each class's text by one graph convolution over the texts and one over the images.

    Options:
        beta: the share of the original text in the result.
        epochs: passes over the support.
        rate: the learning rate.
    """

    paper = "Li et al., NeurIPS 2023"
    link = "https://arxiv.org/abs/2309.13625"
    needs = Needs(views=True)
    saves = CosineClassifier.saves

    beta: Annotated[float, Field(ge=0, le=1)] = 0.6
    epochs: PositiveInt = 100
    rate: PositiveFloat = 1e-3

    def fit(self, task: Task) -> Self:
        text = task.prompts.raw_means()
        images = class_means(task.support.views().mean(1), task.labels, task.classes)
        network = DualGraph(text, images, self.beta, task.generator())
        optimiser = Adam(network.parameters(), self.rate, decay=5e-4)
        schedule = Schedule.of_epochs(task, self.epochs, 256, warm_up=True)
        return self.keep(learn_class_vectors(task, network, optimiser, schedule), task)
