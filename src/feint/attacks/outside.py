"""For searches that begin outside the ball, at an image that the victim already accepts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.base import Task
from feint.core.reply import Ask, Reply
from feint.core.rows import Rows, length, per_row, where

_NOISE_TRIALS = 200


@dataclass
class Foothold(Rows):
    point: Tensor
    """An image that the victim accepts, where `found`."""
    found: Tensor


def find_foothold(
    known: Foothold, accepts: Callable[[Reply], Tensor], task: Task, ask: Ask
) -> Foothold:
    """Query for the rows that have none. A targeted row that stays without is an error."""
    for candidates in _candidates(task):
        if not (ask.live & ~known.found).any():
            break
        known = adopted(known, candidates, accepts, ask)
    if task.goal.targeted:
        ask.fail(~known.found, "no image of the target class was found to start from: add one")
    return known


def adopted(
    known: Foothold, candidates: Tensor, accepts: Callable[[Reply], Tensor], ask: Ask
) -> Foothold:
    reply = ask(candidates, where=~known.found)
    hit = reply.answered & accepts(reply)
    return Foothold(where(hit, reply.pixels, known.point), known.found | hit)


def within(point: Tensor, radius: Tensor, task: Task) -> Tensor:
    """`point` pulled into a ball of each row's own radius, without rounding."""
    delta, radius = point - task.clean, per_row(radius, point)
    if task.threat.norm == "linf":
        return task.clean + delta.clamp(-radius, radius)
    return task.clean + delta * (radius / length(delta)).clamp(max=1)


def _candidates(task: Task) -> Iterator[Tensor]:
    if task.goal.targeted:
        pool = task.setting.pool()
        # Images labelled as the target come first.
        order = torch.argsort((pool.labels != task.goal.classes[:, None]).byte(), stable=True)
        yield from (pool.pixels[chosen] / 255 for chosen in order.T)
    for index in range(_NOISE_TRIALS):
        noise = task.draws.at("start", index).uniform(*task.clean.shape[1:])
        # Flat colours come in between, since a model may put all noise in one class.
        yield noise[..., :1, :1].expand_as(noise) if index % 2 else noise
