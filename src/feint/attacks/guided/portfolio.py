"""For each image: which kind of move has been paying, and how large a step it can take."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Task
from feint.core.draws import Draws
from feint.core.rows import Rows, where


class Move(enum.IntEnum):
    CLASS = 0
    FEATURE = 1
    PATCH = 2
    WAVE = 3


@dataclass
class Portfolio(Rows):
    payoff: Tensor
    """[N, moves]: recent gain a query, in units of `typical`."""
    share: Tensor
    """[N, moves]: the step, as a share of the radius."""
    typical: Tensor
    """[N]: recent gain a query over all moves. Gains shrink as a search goes on."""

    @classmethod
    def initial(cls, task: Task) -> Self:
        """Class moves are favoured where a surrogate has the class in question."""
        shared = torch.zeros_like(task.goal.classes, dtype=torch.bool)
        for surrogate in task.surrogates:
            shared |= surrogate.position_of(task.goal.classes) >= 0
        closed_set, open_set = task.clean.new_tensor([[[3, 0.5, 0.5, 0.5]], [[0.4, 1.5, 1, 1]]])
        payoff = where(shared, closed_set, open_set)
        return cls(payoff, torch.full_like(payoff, 0.6), torch.zeros_like(payoff[:, 0]))

    def choose(self, offered: Sequence[bool], adaptive: bool, draws: Draws) -> Tensor:
        """[N] moves. Each keeps a small chance, since another may start to pay later."""
        allowed = self.payoff.new_tensor(offered)
        payoff = allowed * (self.payoff if adaptive else torch.ones_like(self.payoff))
        odds = (F.normalize(payoff, torch.inf).square() + 0.05 * allowed).cumsum(1)
        return (odds[:, :-1] <= draws.uniform(1) * odds[:, -1:]).sum(1)

    def updated(self, moves: Tensor, gain: Tensor, t: int) -> Self:
        tried, gain = F.one_hot(moves, len(Move)).bool(), gain.clamp(min=0)
        typical = self.typical.lerp(gain, max(1 / (t + 1), 0.05))
        earned = (gain / typical.clamp(min=1e-12)).clamp(max=5)
        share = (self.share * torch.where(gain > 0, 1.1, 0.95)[:, None]).clamp(0.12, 1)
        return type(self)(
            torch.where(tried, self.payoff.lerp(earned[:, None], 0.1), self.payoff),
            torch.where(tried, share, self.share),
            typical,
        )
