"""SimBA: greedy steps along an orthonormal basis."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Needs, QueryAttack, Task
from feint.core.reply import Ask
from feint.core.rows import Rows, is_large, per_row
from feint.core.settings import Amount


@dataclass
class State(Rows):
    x: Tensor
    """The clean image plus every step that was kept, neither clipped nor rounded."""
    loss: Tensor
    order: Tensor
    """[N, d]: the coordinates in the order in which they are tried."""


class SimBA(QueryAttack[State]):
    """Tries each vector of the DCT or pixel basis with both signs (Guo et al., ICML 2019).

    One query a step, or two if the first does not help. `step_size` is the L2 length of a step.
    The DCT's lowest frequencies come first: the share `low` of each side, which is a quarter above
    64 px and otherwise all, and then bands a quarter as wide.

    Departures: the original has no radius. feint projects each query into the ball and leaves the
    sum of the steps unclipped, as the authors' later L∞ mode does for the DCT. Their step of 0.2
    is under half a grey level at 224 px, so a DCT step is at least an eighth of the ball's longest
    vector, and values are dithered. Scores are compared as log-odds, which never saturate. When
    the basis runs out, it is used again.
    """

    basis: Literal["dct", "pixel"] = "dct"
    step_size: Amount | None = None
    low: float | None = Field(default=None, gt=0, le=1)

    @property
    def needs(self) -> Needs:
        return Needs(scores=True)

    def start(self, task: Task, ask: Ask) -> State:
        shape = task.clean.shape[1:]
        rank = task.draws.at("order").uniform(*shape)
        if self.basis == "dct":
            rank += _bands(task.clean, self.low or (1 / 4 if is_large(shape) else 1))
        dither = task.draws.at("dither").signed(*shape) * 0.499 / 255
        loss = task.goal.log_odds(task.clean_scores)
        return State(task.clean + dither, loss, rank.flatten(1).argsort(stable=True))

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        move = self._size(task) * self._vector(state.order[:, t % state.order.shape[1]], task)
        loss, taken = state.loss, torch.zeros_like(state.loss)
        for sign in (-1, 1):
            reply = ask(task.project(torch.add(state.x, move, alpha=sign)), where=taken == 0)
            found = task.goal.log_odds(reply.scores)
            better = reply.answered & (found < loss)
            loss, taken = torch.where(better, found, loss), torch.where(better, sign, taken)
        return State(torch.addcmul(state.x, per_row(taken, move), move), loss, state.order)

    def _size(self, task: Task) -> float:
        longest = task.threat.per_value(task.clean) * task.clean[0].numel() ** 0.5
        return self.step_size or max(0.2, longest / 8 if self.basis == "dct" else 0)

    def _vector(self, index: Tensor, task: Task) -> Tensor:
        """[N, C, H, W]: a basis vector for each row, as the product of three along the axes."""
        channels, height, width = task.clean.shape[1:]
        colour = _axis("pixel", channels, index.device)[index // (height * width)]
        down = _axis(self.basis, height, index.device)[index // width % height]
        across = _axis(self.basis, width, index.device)[index % width]
        return colour[:, :, None, None] * down[:, None, :, None] * across[:, None, None, :]


@functools.cache
def _axis(basis: str, side: int, device: torch.device) -> Tensor:
    """[side, side]: an orthonormal basis of one axis, a vector to a row."""
    if basis == "pixel":
        return torch.eye(side, device=device)
    along = torch.arange(side, device=device)
    return F.normalize(torch.cos(math.pi * along[:, None] * (along + 0.5) / side), dim=1)


def _bands(images: Tensor, low: float) -> Tensor:
    """[H, W]: 0 for the lowest frequencies, and 1, 2, ... for the L-shaped bands around them."""
    down, across = (torch.arange(n, device=images.device) / n for n in images.shape[2:])
    return ((torch.maximum(down[:, None], across) - low) // (low / 4) + 1).clamp(min=0)
