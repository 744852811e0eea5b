"""What a victim answers, and the one way in which an attack gets an answer."""

from dataclasses import dataclass, fields
from typing import Literal, Protocol, Self

import torch
from torch import Tensor

from feint.core.rows import Rows

Feedback = Literal["scores", "top-k", "label"]


@dataclass
class Reply(Rows):
    pixels: Tensor
    """[N, C, H, W]: the 8-bit images that were evaluated, in [0, 1]."""
    answered: Tensor
    """[N]: false for rows that were not sent or that failed. Their other fields mean nothing."""
    label: Tensor
    """[N]: the top class."""
    scores: Tensor
    """[N, K]: finite logits or log-probabilities. K is 0 for a victim that gives only labels."""
    known: Tensor
    """[N, K]: which scores the victim gave. The others hold a value below the lowest known."""

    @classmethod
    def blank(cls, pixels: Tensor, width: int) -> Self:
        label = torch.full((len(pixels),), -1, device=pixels.device)
        scores = pixels.new_zeros(len(pixels), width)
        return cls(pixels, label == 0, label, scores, scores.bool())

    def fill(self, rows: Tensor, part: Reply) -> None:
        for field in fields(self)[1:]:
            getattr(self, field.name)[rows] = getattr(part, field.name)


class Ask(Protocol):
    @property
    def live(self) -> Tensor:
        """[N]: rows that are not fooled, failed or out of budget. Only these are ever sent."""

    def __call__(self, candidates: Tensor, where: Tensor | None = None) -> Reply:
        """Send one candidate for each live row that the mask allows, at one query each."""

    def fail(self, mask: Tensor, reason: str) -> None:
        """End unfooled rows as errors, where going on would wrongly make them look robust."""
