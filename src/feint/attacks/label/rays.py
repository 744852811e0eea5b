"""RayS: a search over sign vectors for the nearest decision boundary."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.attacks.base import QueryAttack, Task
from feint.core.reply import Ask
from feint.core.rows import Rows, where

WHOLE_RANGE = 255.0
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

    @property
    def found(self) -> Tensor:
        return self.radius < WHOLE_RANGE

    @property
    def bisecting(self) -> Tensor:
        return self.radius - self.low > _TOLERANCE


class RayS(QueryAttack[State]):
    """Flips blocks of a sign vector, and keeps flips that shorten the ray (Chen and Gu, KDD 2020).

    One query a step: a flip's check, or one halving of that image's own bisection. Most queries
    lie outside the ball, and count for nothing until one inside is adversarial. The original is
    for L∞; for L2 the same rays are judged by their length. Targeted runs often find no ray that
    reaches the target, however far: such an image is an error, not a sign of robustness.

    Departure: whole grey levels would hide any gain of less than a level, so values are dithered
    and a fractional radius is met on average.
    """

    def start(self, task: Task, ask: Ask) -> State:
        return along(torch.ones_like(task.clean), task)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        state = advanced(state, task, ask, state.signs)
        give_up_unstarted(state.found, task, ask)
        return state


def along(direction: Tensor, task: Task) -> State:
    """A search that starts from the signs of `direction`."""
    signs = torch.where(direction.flatten(1) < 0, -1.0, 1.0)
    radius, zero = torch.full_like(signs[:, 0], WHOLE_RANGE), torch.zeros_like(task.passes)
    dither = task.draws.at("dither").uniform(signs.shape[1])
    return State(signs, radius, radius, zero + 1, zero, dither)


def advanced(state: State, task: Task, ask: Ask, proposal: Tensor) -> State:
    """One query: go on bisecting, or try the proposed signs if they are new, or the next block."""
    size = state.signs.shape[1]
    flipping = ~state.bisecting & (proposal == state.signs).all(1)
    extent = -(-size // state.blocks)
    inside = torch.arange(size, device=extent.device) // extent[:, None] == state.block[:, None]
    signs = torch.where(inside & flipping[:, None], -proposal, proposal)
    # A new direction is checked just inside the best radius, so that only a strict gain passes.
    radius = torch.where(state.bisecting, (state.low + state.radius) / 2, state.radius - _TOLERANCE)
    block = state.block + flipping
    swept = block * extent >= size
    return replace(
        tried(state, signs, radius, ask.live, task, ask),
        blocks=torch.where(swept & (extent > 1), 2 * state.blocks, state.blocks),
        block=torch.where(swept, 0, block),
    )


def tried(state: State, signs: Tensor, radius: Tensor, mask: Tensor, task: Task, ask: Ask) -> State:
    """Query a point on a ray. A new ray that is adversarial there starts a bisection."""
    answered, crossed = ask_along(signs, radius, state.dither, mask, task, ask)
    low = torch.where(state.bisecting & answered & ~crossed, radius, state.low)
    return replace(
        state,
        signs=where(crossed, signs, state.signs),
        radius=torch.where(crossed, radius, state.radius),
        low=torch.where(crossed & ~state.bisecting, 0, low),
    )


def ask_along(
    signs: Tensor, radius: Tensor, dither: Tensor, mask: Tensor, task: Task, ask: Ask
) -> tuple[Tensor, Tensor]:
    """Which rows were answered `radius` grey levels along their rays, and which met the goal."""
    delta = (radius[:, None] + dither).floor_().mul_(signs).view_as(task.clean)
    reply = ask(torch.add(task.clean, delta, alpha=1 / 255), where=mask)
    return reply.answered, reply.answered & task.goal.met(reply.label)


def give_up_unstarted(found: Tensor, task: Task, ask: Ask) -> None:
    """A targeted search that has spent its budget without a first ray has measured nothing."""
    if task.goal.targeted:
        ask.fail(~found & ~ask.live, "no ray reached the target class: use auto or hopskipjump")
