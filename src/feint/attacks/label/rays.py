"""RayS: a search over sign vectors for the nearest decision boundary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.base import QueryAttack, Task
from feint.core.reply import Ask
from feint.core.rows import Rows, per_row, where

_WHOLE_RANGE = 255.0
_TOLERANCE = 0.02
"""Bisection ends at this width, in grey levels."""


@dataclass
class State(Rows):
    signs: Tensor
    """[N, d]: the best direction, flattened channel first."""
    radius: Tensor
    """[N]: grey levels along it at which the image is adversarial, or 255 if none is known."""
    low: Tensor
    """[N]: the lower end of the running bisection, or `radius` when none is running."""
    blocks: Tensor
    """[N]: how many blocks the current level has."""
    block: Tensor
    dither: Tensor
    """[N, d] in [0, 1): added before rounding down, so that a radius may be fractional."""


class RayS(QueryAttack[State]):
    """Flips blocks of a sign vector, and keeps flips that shorten the ray (Chen and Gu, KDD 2020).

    One query a step: a flip's check, or one halving of that image's own bisection. Most queries
    lie outside the ball, and count for nothing until one inside is adversarial. The original is
    for L∞; for L2 the same rays are judged by their length. Targeted runs seldom find a first ray.

    Departure: whole grey levels would hide any gain of less than a level, so values are dithered
    and a fractional radius is met on average.
    """

    def start(self, task: Task, ask: Ask) -> State:
        return along(torch.ones_like(task.clean), task)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        size = state.signs.shape[1]
        bisecting = state.radius - state.low > _TOLERANCE
        extent = -(-size // state.blocks)
        flipped = (
            torch.arange(size, device=extent.device) // extent[:, None] == state.block[:, None]
        )
        signs = torch.where(flipped & ~bisecting[:, None], -state.signs, state.signs)
        # A flip is checked just inside the best radius, so that only a strict gain passes.
        radius = torch.where(bisecting, (state.low + state.radius) / 2, state.radius - _TOLERANCE)

        levels = (per_row(radius, signs) + state.dither).floor()
        reply = ask(task.clean + (signs * levels / 255).view_as(task.clean))
        crossed = reply.answered & task.goal.met(reply.label)

        low = torch.where(bisecting, torch.where(crossed, state.low, radius), state.low)
        low = torch.where(crossed & ~bisecting, 0, low)
        block = state.block + ~bisecting
        swept = block * extent >= size
        return State(
            signs=where(crossed, signs, state.signs),
            radius=torch.where(crossed, radius, state.radius),
            low=low,
            blocks=torch.where(swept & (extent > 1), 2 * state.blocks, state.blocks),
            block=torch.where(swept, 0, block),
            dither=state.dither,
        )


def along(direction: Tensor, task: Task) -> State:
    """A search that starts from the signs of `direction`."""
    signs = torch.where(direction.flatten(1) < 0, -1.0, 1.0)
    radius = torch.full_like(signs[:, 0], _WHOLE_RANGE)
    zero = torch.zeros_like(task.passes)
    return State(
        signs, radius, radius, zero + 1, zero, task.draws.at("dither").uniform(signs.shape[1])
    )
