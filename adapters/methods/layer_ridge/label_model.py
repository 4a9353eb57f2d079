"""How likely each support label is to be right, given the other images.

A label is taken to be the true class with probability 1 - noise, and any other class otherwise.
The true class follows a softmax of the leave-one-out logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from adapters.episodes.task import balanced_weights

SHARPNESSES = torch.logspace(0, 1.6, 17).tolist()
NOISE_RATES = (0.0, 0.005, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4)
# Labels are presumed right as firmly as if this many had been checked.
CHECKED_LABELS = 8
# In naming suspects, some labels are taken to be wrong even if none need be.
SUSPICIOUS_RATES = NOISE_RATES[3:]
TRUSTING_RATES = NOISE_RATES[:1]


@dataclass(frozen=True)
class LabelModel:
    sharpness: float
    noise: float
    log_likelihood: float

    @classmethod
    def of(
        cls, logits: Tensor, labels: Tensor, rates: tuple[float, ...] = NOISE_RATES
    ) -> "LabelModel":
        """logits: leave-one-out, [images, classes]. Classes count alike."""
        weights = balanced_weights(labels)
        margins = (logits - logits.gather(1, labels[:, None])).T.contiguous()
        own = torch.stack([1 / (sharpness * margins).exp_().sum(0) for sharpness in SHARPNESSES])
        noise = own.new_tensor(rates)[:, None, None]
        seen = (1 - noise) * own + noise / (logits.shape[1] - 1) * (1 - own)
        scores = (
            seen.clamp(min=1e-30).log() @ weights.to(seen)
            + CHECKED_LABELS * (1 - noise[:, 0]).log()
        )
        rate, sharpness = divmod(int(scores.argmax()), len(SHARPNESSES))
        return cls(SHARPNESSES[sharpness], rates[rate], float(scores.max()))

    def posterior(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[images, classes]: the probability of each true class, given the label too."""
        odds = logits.new_tensor((1 - self.noise) * (logits.shape[1] - 1) / self.noise).log()
        return (
            (self.sharpness * logits)
            .scatter_add_(1, labels[:, None], odds.expand(len(labels), 1))
            .softmax(1)
        )
