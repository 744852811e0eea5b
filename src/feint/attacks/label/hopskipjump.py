"""HopSkipJump: a walk along the decision boundary."""

from dataclasses import replace

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import QueryAttack, Task
from feint.attacks.outside import Foothold, adopted, find_foothold, within
from feint.core.reply import Ask
from feint.core.rows import per_row, unit, where

_HALVINGS = 10


class HopSkipJump(QueryAttack[Foothold]):
    """Estimates the boundary's normal from labels, and slides along it (Chen et al., S&P 2020).

    A step costs `probes`·√t queries, a few to size the jump, and ten to bisect. It starts from
    noise or, when targeted, from one of the user's other images that the model puts in the target
    class: an image for which none is found is an error, not a sign of robustness.

    Departures for the 8-bit grid: probes move each value by about `probe_levels` grey levels,
    where the paper's would all round away; points are dithered; bisections stop at ten halvings.
    """

    probes: PositiveInt = 100
    probe_levels: float = Field(default=1.0, gt=0)

    def start(self, task: Task, ask: Ask) -> Foothold:
        nothing = Foothold(task.clean, torch.zeros_like(ask.live))
        state = find_foothold(nothing, lambda reply: task.goal.met(reply.label), task, ask)
        return replace(state, point=_to_boundary(state.point, state.found, task, -1, ask))

    def step(self, state: Foothold, task: Task, t: int, ask: Ask) -> Foothold:
        if not state.found.all():
            corner = task.draws.at(t).at("start").uniform(*task.clean.shape[1:]).round()
            state = adopted(state, corner, lambda reply: task.goal.met(reply.label), ask)
        point = state.point
        direction = task.threat.steepest(self._normal(point, state.found, task, t, ask))
        size = (task.threat.distance(point, task.clean) / (t + 1) ** 0.5).float()
        if task.threat.norm == "l2":
            size /= point[0].numel() ** 0.5
        jumping, dither = state.found, _dither(task, t)
        for halving in range(_HALVINGS):
            if not (ask.live & jumping).any():
                break
            jump = state.point + per_row(size, point) * direction / 2**halving
            reply = ask(jump + dither, where=jumping)
            landed = reply.answered & task.goal.met(reply.label)
            point, jumping = where(landed, reply.pixels, point), jumping & ~landed
        return replace(state, point=_to_boundary(point, state.found, task, t, ask))

    def _normal(self, point: Tensor, mask: Tensor, task: Task, t: int, ask: Ask) -> Tensor:
        count = min(int(self.probes * (t + 1) ** 0.5), 10_000)
        weighted, plain = torch.zeros_like(point), torch.zeros_like(point)
        balance = torch.zeros_like(mask, dtype=point.dtype)
        for index in range(count):
            if not (ask.live & mask).any():
                break
            draws = task.draws.at(t, index)
            noise = (draws.normal if task.threat.norm == "l2" else draws.signed)(*point.shape[1:])
            reply = ask(point + self.probe_levels / 255 * unit(noise), where=mask)
            side = torch.where(task.goal.met(reply.label), 1.0, -1.0)
            probe = reply.pixels - point
            weighted.addcmul_(per_row(side, point), probe)
            plain += probe
            balance += side
        baseline = torch.where(balance.abs() == count, 0, balance / count)
        return weighted - per_row(baseline, point) * plain


def _dither(task: Task, t: int) -> Tensor:
    return task.draws.at(t, "dither").signed(*task.clean.shape[1:]) * 0.499 / 255


def _to_boundary(point: Tensor, mask: Tensor, task: Task, t: int, ask: Ask) -> Tensor:
    """Bisect towards the clean image, and return the adversarial end."""
    outer, dither = point, _dither(task, t)
    high = task.threat.distance(point, task.clean).float()
    low = torch.zeros_like(high)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        reply = ask(within(outer, middle, task) + dither, where=mask)
        crossed = reply.answered & task.goal.met(reply.label)
        point = where(crossed, reply.pixels, point)
        low, high = torch.where(crossed, low, middle), torch.where(crossed, middle, high)
    return point
