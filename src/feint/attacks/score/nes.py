"""NES: gradients estimated from pairs of random probes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import Attack, Needs, QueryAttack, Setting, Task
from feint.attacks.outside import Foothold, find_foothold, within
from feint.core.reply import Ask, Reply
from feint.core.rows import Rows, per_row, unit, where
from feint.core.settings import Amount

_PLATEAU = 5
_TRIALS = 6


class Estimator(Attack):
    """The settings and the gradient estimate that both forms of NES have."""

    pairs: PositiveInt = 5
    probe_levels: float = Field(default=2.0, ge=0.5)
    step_size: Amount = 0.2
    momentum: float = Field(default=0.9, ge=0, lt=1)

    @property
    def needs(self) -> Needs:
        return Needs(scores=True)

    def descent(
        self, loss: Callable[[Tensor], Tensor], x: Tensor, task: Task, t: int, ask: Ask
    ) -> Tensor:
        """The direction in which `loss` of the scores falls, up to a constant factor."""
        total = torch.zeros_like(x)
        for pair in range(self.pairs):
            noise = task.draws.at(t, pair).normal(*x.shape[1:]).mul_(self.probe_levels / 255)
            ahead, behind = ask(x + noise), ask(x - noise)
            fall = loss(behind.scores) - loss(ahead.scores)
            total.addcmul_(per_row(fall, x), ahead.pixels - behind.pixels)
        return total


@dataclass
class State(Rows):
    x: Tensor
    """Inside the ball, and not rounded."""
    velocity: Tensor
    size: Tensor
    """[N]: how far a step moves each value."""
    history: Tensor
    """[N, 5]: the latest losses, oldest first, and infinite from before the step was halved."""


class NES(Estimator, QueryAttack[State]):
    """Natural evolution strategies with antithetic probes (Ilyas et al., ICML 2018).

    A step costs 2·`pairs` probes and one query of the new image, which the original does not
    count. Probes have a deviation of `probe_levels` grey levels. `step_size` is a share of the
    radius, and is halved when five steps bring no gain.

    Where a targeted run sees only the top k scores, the paper's partial-information form runs. It
    starts from one of the user's other images for which the target is listed, and shrinks the
    distance while it stays listed. An image for which none is found is an error.

    Departures: the published probes of a quarter of a grey level would round away, so they are
    larger, and there are 5 pairs for its 25. The loss is the log-odds, which order images as
    cross-entropy does. The step stops halving at an eighth of its first size.
    The top-k form shrinks while the target leads, rather than above a set probability, backs off
    step and shrinkage together, and starts from the clean image if that lists the target.
    """

    def adapted(self, setting: Setting) -> Attack:
        partial = setting.targeted and setting.feedback == "top-k"
        return TopKNES(**self.model_dump(include=set(Estimator.model_fields))) if partial else self

    def start(self, task: Task, ask: Ask) -> State:
        loss = task.goal.log_odds(task.clean_scores)
        size = torch.full_like(loss, self.step_size * task.threat.per_value(task.clean))
        history = loss.new_full((len(loss), _PLATEAU), torch.inf)
        return State(task.clean, torch.zeros_like(task.clean), size, history)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        threat, loss = task.threat, task.goal.log_odds
        velocity = self.descent(loss, state.x, task, t, ask).lerp_(state.velocity, self.momentum)
        move = per_row(state.size, velocity) * threat.steepest(velocity)
        x = threat.clip(state.x + move, task.clean)

        history = torch.cat([state.history[:, 1:], loss(ask(task.project(x)).scores)[:, None]], 1)
        stalled = history[:, -1] > history[:, 0]
        floor = self.step_size * threat.per_value(x) / 8
        size = torch.where(stalled, (state.size / 2).clamp(min=floor), state.size)
        return State(x, velocity, size, history.masked_fill(stalled[:, None], torch.inf))


@dataclass
class TopKState(Rows):
    x: Tensor
    """An image for which the target is listed, within `radius` of the clean one."""
    velocity: Tensor
    radius: Tensor
    shrinkage: Tensor
    """[N]: the share of the radius that the next step tries to take off."""
    leading: Tensor
    """[N]: whether the target is on top at `x`."""


class TopKNES(Estimator, QueryAttack[TopKState]):
    """The partial-information form of `NES`. A step costs its probes and one to six trials."""

    def start(self, task: Task, ask: Ask) -> TopKState:
        def listed(reply: Reply) -> Tensor:
            return task.goal.own(reply.known)

        assert task.reply is not None
        x = find_foothold(Foothold(task.clean, listed(task.reply)), listed, task, ask).point
        radius = task.threat.distance(x, task.clean).float().clamp(min=task.threat.eps)
        half = torch.full_like(radius, 0.5)
        return TopKState(x, torch.zeros_like(x), radius, half, ~listed(task.reply))

    def step(self, state: TopKState, task: Task, t: int, ask: Ask) -> TopKState:
        threat, goal = task.threat, task.goal
        # A probe that drops the target scores far lower, so estimates differ greatly in length.
        estimate = unit(self.descent(lambda scores: -goal.own(scores), state.x, task, t, ask))
        velocity = estimate.lerp_(state.velocity, self.momentum)
        move = self.step_size * threat.per_value(velocity) * threat.steepest(velocity)

        x, radius, shrinkage, leading = state.x, state.radius, state.shrinkage, state.leading
        trying = ask.live
        for trial in range(_TRIALS):
            cut = state.leading * shrinkage * (trial < _TRIALS - 1)
            smaller = (state.radius * (1 - cut)).clamp(min=threat.eps)
            point = within(state.x + move / 2 ** (trial / 2), smaller, task).clamp_(0, 1)
            reply = ask(where(smaller <= threat.eps, task.project(point), point), where=trying)
            kept = reply.answered & goal.own(reply.known)
            x, radius = where(kept, point, x), torch.where(kept, smaller, radius)
            leading, trying = torch.where(kept, goal.met(reply.label), leading), trying & ~kept
            shrinkage = torch.where(trying, shrinkage / 2, shrinkage)
            if not (trying & ask.live).any():
                break
        shrinkage = torch.where(state.leading, 2 * shrinkage, shrinkage).clamp(0.01, 0.5)
        return TopKState(x, velocity, radius, shrinkage, leading)
