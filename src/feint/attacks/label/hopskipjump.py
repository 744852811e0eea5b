"""HopSkipJump: a walk along the decision boundary."""

from dataclasses import dataclass, replace

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import QueryAttack, Task
from feint.core.reply import Ask
from feint.core.rows import Rows, per_row, unit, where
from feint.core.threat import to_levels

_HALVINGS = 10


@dataclass
class State(Rows):
    point: Tensor
    """An adversarial image, where `found`."""
    found: Tensor


class HopSkipJump(QueryAttack[State]):
    """Estimates the boundary's normal from labels, and slides along it (Chen et al., S&P 2020).

    A step costs `probes`·√t queries, a few to size the jump, and ten to bisect. It starts from
    noise or, when targeted, from one of the user's other images that the model puts in the target
    class: an image for which none is found is an error, not a sign of robustness.

    Departures for the 8-bit grid: probes move each value by about `probe_levels` grey levels,
    where the paper's would all round away; points are dithered; bisections stop at ten halvings.
    """

    probes: PositiveInt = 100
    probe_levels: float = Field(default=1.0, gt=0)

    def start(self, task: Task, ask: Ask) -> State:
        state = State(task.clean, torch.zeros_like(ask.live))
        if task.goal.targeted:
            pool = task.setting.pool()
            # Images labelled as the target come first.
            order = (pool.labels != task.goal.classes[:, None]).byte().argsort(dim=1, stable=True)
            for chosen in order.T:
                state = _adopt(state, pool.pixels[chosen] / 255, task, ask)
        for index in range(200):
            if not (ask.live & ~state.found).any():
                break
            noise = task.draws.at("start", index).uniform(*task.clean.shape[1:])
            # Flat colours come in between, since a model may put all noise in one class.
            state = _adopt(
                state, noise[..., :1, :1].expand_as(noise) if index % 2 else noise, task, ask
            )
        if task.goal.targeted:
            ask.fail(~state.found, "no image of the target class was found to start from: add one")
        return replace(state, point=_to_boundary(state.point, state.found, task, -1, ask))

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        point, draws = state.point, task.draws.at(t)
        if (ask.live & ~state.found).any():
            state = _adopt(state, draws.at("start").uniform(*point.shape[1:]).round(), task, ask)
            point = state.point
        direction = task.threat.steepest(self._normal(point, state.found, task, t, ask))
        size = (task.threat.distance(point, task.clean) / (t + 1) ** 0.5).float()
        if task.threat.norm == "l2":
            size /= point[0].numel() ** 0.5
        jumping = state.found
        for halving in range(_HALVINGS):
            jump = state.point + per_row(size, point) * direction / 2**halving
            reply = ask(_dithered(jump, task, t), where=jumping)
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
            weighted += per_row(side, point) * (reply.pixels - point)
            plain += reply.pixels - point
            balance += side
        baseline = torch.where(balance.abs() == count, 0, balance / count)
        return weighted - per_row(baseline, point) * plain


def _adopt(state: State, candidates: Tensor, task: Task, ask: Ask) -> State:
    reply = ask(candidates, where=~state.found)
    hit = reply.answered & task.goal.met(reply.label)
    return State(where(hit, reply.pixels, state.point), state.found | hit)


def _dithered(images: Tensor, task: Task, t: int) -> Tensor:
    return (
        to_levels(images + task.draws.at(t, "dither").signed(*images.shape[1:]) * 0.499 / 255) / 255
    )


def _to_boundary(point: Tensor, mask: Tensor, task: Task, t: int, ask: Ask) -> Tensor:
    """Bisect towards the clean image, and return the adversarial end."""
    delta = point - task.clean
    reach = per_row(delta.flatten(1).abs().amax(1), delta)
    low, high = torch.zeros_like(reach), torch.ones_like(reach)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        part = (
            middle * delta
            if task.threat.norm == "l2"
            else delta.clamp(-middle * reach, middle * reach)
        )
        reply = ask(_dithered(task.clean + part, task, t), where=mask)
        crossed = reply.answered & task.goal.met(reply.label)
        point, low, high = (
            where(crossed, reply.pixels, point),
            where(crossed, low, middle),
            where(crossed, middle, high),
        )
    return point
