"""What the adversary wants the model to answer."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.reply import Reply
from feint.core.rows import Rows


@dataclass
class Goal(Rows):
    """For each image a class: the one to reach if targeted, otherwise the one to leave."""

    classes: Tensor
    targeted: bool
    banned: Tensor | None = None
    """[N, k]: classes of which none may stay in the top k. They stand in for `classes` below."""

    @property
    def sign(self) -> int:
        """1 where a higher score for the class is progress, -1 where a lower one is."""
        return 1 if self.targeted else -1

    def removing(self, top: int, clean: Reply) -> Goal:
        """This goal, extended to all of the `top` classes that the clean replies list first."""
        if top == 1:
            return self
        best = clean.scores.topk(top).indices
        return Goal(self.classes, False, best.where(clean.known.gather(1, best), best[:, :1]))

    def met(self, labels: Tensor) -> Tensor:
        return (labels == self.classes) == self.targeted

    def reached(self, reply: Reply) -> Tensor:
        """[N]: the verdict on a whole reply."""
        if self.banned is None:
            return reply.answered & self.met(reply.label)
        listed = reply.known.gather(1, self.banned).any(1)
        return reply.answered & (~listed | (self.margin(reply.scores) < 0))

    def own(self, scores: Tensor) -> Tensor:
        """[N] scores of the class in question, out of [N, K]."""
        if self.banned is not None:
            return scores.gather(1, self.banned).amax(1)
        return scores.gather(1, self.classes[:, None])[:, 0]

    def rivals(self, scores: Tensor) -> Tensor:
        """[N, K] scores with the class in question struck out."""
        if self.banned is None:
            return scores.scatter(1, self.classes[:, None], -torch.inf)
        # It is the k-th best of the others that must get past.
        others = scores.scatter(1, self.banned, -torch.inf)
        return others.scatter(1, others.topk(self.banned.shape[1] - 1).indices, -torch.inf)

    def shares(self, scores: Tensor) -> Tensor:
        """[N, K]: 1 for the class in question, or spread over the banned ones as they lead."""
        if self.banned is None:
            return torch.zeros_like(scores).scatter(1, self.classes[:, None], 1)
        leads = scores.gather(1, self.banned).softmax(1)
        return torch.zeros_like(scores).scatter_add(1, self.banned, leads)

    def margin(self, scores: Tensor) -> Tensor:
        """The Carlini-Wagner margin, which is negative once the goal is met."""
        return self.sign * (self.rivals(scores).amax(1) - self.own(scores))

    def log_odds(self, scores: Tensor) -> Tensor:
        """The smooth margin. It orders images as cross-entropy does, and never saturates."""
        own = (
            self.own(scores) if self.banned is None else scores.gather(1, self.banned).logsumexp(1)
        )
        return self.sign * (self.rivals(scores).logsumexp(1) - own)

    def loss(self, scores: Tensor) -> Tensor:
        """What Square and GFCS lower: the margin, or the target's cross-entropy."""
        return self.log_odds(scores) if self.targeted else self.margin(scores)

    def cross_entropy(self, scores: Tensor) -> Tensor:
        """Cross-entropy, signed so that lower is better for the adversary."""
        return self.sign * F.cross_entropy(scores, self.classes, reduction="none")

    def contrast(self, scores: Tensor) -> Tensor:
        """[N, K] weights on the scores along which the log-odds improve fastest."""
        return self.sign * (self.shares(scores) - self.rivals(scores).softmax(1))
