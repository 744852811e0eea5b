"""The victim's gradient, estimated from the steps that a search has already paid for."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.transfer.transforms import smoothed
from feint.core.rows import Rows, is_large, length


def _prior(gradient: Tensor) -> Tensor:
    """The covariance that a gradient is expected to have: neighbouring pixels go together."""
    size, sigma = (7, 1.5) if is_large(gradient) else (3, 1.0)
    return 0.3 * gradient + 0.7 * smoothed(gradient, size, sigma)


@dataclass
class Secants(Rows):
    """The latest steps, kept or not, each with the change of every score that it caused.

    Keeping all the scores lets old steps inform the loss as it is now, whichever rival leads.
    """

    steps: Tensor
    """[N, room, d], each of unit length. `count` of them are filled, cyclically."""
    changes: Tensor
    """[N, room, K], for a step of unit length."""
    gram: Tensor
    count: int
    window: int

    @classmethod
    def empty(cls, images: Tensor, classes: int, window: int) -> Self:
        count, size = images.flatten(1).shape
        shapes = ((count, 0, size), (count, 0, classes), (count, 0, 0))
        steps, changes, gram = map(images.new_zeros, shapes)
        return cls(steps, changes, gram, 0, window)

    def add(self, step: Tensor, change: Tensor) -> None:
        slot, room = self.count % self.window, self.steps.shape[1]
        if slot == room:
            # Most images finish early, so room is made only for those that last.
            more = min(max(room, 4), self.window - room)
            self.steps, self.changes = (
                F.pad(v, (0, 0, 0, more)) for v in (self.steps, self.changes)
            )
            self.gram = F.pad(self.gram, (0, more, 0, more))
        size = length(step).clamp(min=1e-3)
        self.steps[:, slot] = (step / size).flatten(1)
        self.changes[:, slot] = change / size.flatten(1)
        overlaps = _prior(step / size).flatten(1)[:, None] @ self.steps.mT
        self.gram[:, slot] = self.gram[:, :, slot] = overlaps[:, 0]
        self.count += 1

    def gradient(self, weights: Tensor, like: Tensor) -> Tensor:
        """The ridge estimate of the gradient of the scores under [N, K] weights."""
        filled = min(self.count, self.window)
        age = (self.count - 1 - torch.arange(filled, device=like.device)) % self.window
        penalty = torch.diag(0.2 + 0.008 * age)  # Older steps were taken further from here.
        slopes = (self.changes[:, :filled] * weights[:, None]).sum(2, keepdim=True)
        factor = torch.linalg.cholesky(self.gram[:, :filled, :filled] + penalty)
        mix = torch.cholesky_solve(slopes, factor).mT
        return _prior((mix @ self.steps[:, :filled]).view_as(like))
