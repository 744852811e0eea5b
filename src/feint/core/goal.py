"""What the adversary wants the model to answer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.rows import Rows


@dataclass
class Goal(Rows):
    """For each image a class: the one to reach if targeted, otherwise the one to leave."""

    classes: Tensor
    targeted: bool

    @property
    def sign(self) -> int:
        """1 where a higher score for the class is progress, -1 where a lower one is."""
        return 1 if self.targeted else -1

    def met(self, labels: Tensor) -> Tensor:
        return (labels == self.classes) == self.targeted

    def own(self, scores: Tensor) -> Tensor:
        """[N] scores of the class in question, out of [N, K]."""
        return scores.gather(1, self.classes[:, None])[:, 0]

    def rivals(self, scores: Tensor) -> Tensor:
        """[N, K] scores with the class in question struck out."""
        return scores.scatter(1, self.classes[:, None], -torch.inf)

    def margin(self, scores: Tensor) -> Tensor:
        """The Carlini-Wagner margin, which is negative once the goal is met."""
        return self.sign * (self.rivals(scores).amax(1) - self.own(scores))

    def log_odds(self, scores: Tensor) -> Tensor:
        """The smooth margin. It orders images as cross-entropy does, and never saturates."""
        return self.sign * (self.rivals(scores).logsumexp(1) - self.own(scores))

    def loss(self, scores: Tensor) -> Tensor:
        """What Square and GFCS lower: the margin, or the target's cross-entropy."""
        return self.log_odds(scores) if self.targeted else self.margin(scores)

    def cross_entropy(self, scores: Tensor) -> Tensor:
        """Cross-entropy, signed so that lower is better for the adversary."""
        return self.sign * F.cross_entropy(scores, self.classes, reduction="none")

    def contrast(self, scores: Tensor) -> Tensor:
        """[N, K] weights on the scores along which the log-odds improve fastest."""
        own = torch.zeros_like(scores).scatter(1, self.classes[:, None], 1)
        return self.sign * (own - self.rivals(scores).softmax(1))
