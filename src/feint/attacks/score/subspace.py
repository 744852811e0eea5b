"""Subspace Attack: a bandit search among the gradients of surrogates with dropout."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.score.priors import margin_weights, only, weighted_gradient
from feint.core.draws import Draws
from feint.core.reply import Ask
from feint.core.rows import Rows, length, per_row, unit
from feint.core.settings import Amount
from feint.models.surrogate import Surrogate


@dataclass
class State(Rows):
    x: Tensor
    """Inside the ball, and not rounded."""
    scores: Tensor
    estimate: Tensor
    """The direction in which the victim's margin is thought to fall."""


class Subspace(QueryAttack[State]):
    """Bandit gradient estimation along surrogates' gradients (Guo et al., NeurIPS 2019).

    A step costs one surrogate pass and three queries, of which the original counts two.
    `step_size` is a share of the radius and `exploration` the paper's δ. From the tenth step the
    surrogates' dropout rate rises towards `dropout`, so that their gradients differ.

    Departures: the original's surrogates are built with dropout and skip residual blocks. feint
    takes any surrogate, and drops values from the last feature map at each resolution, or none if
    it is a plain function. Probes move each value by about `probe_levels` grey levels, where the
    published ones would mostly round away, and the step is retuned to twice the published one.
    """

    step_size: Amount = 0.25
    probe_levels: float = Field(default=1.0, ge=0.5)
    exploration: PositiveFloat = 0.1
    dropout: float = Field(default=0.5, ge=0, lt=1)

    @property
    def needs(self) -> Needs:
        return Needs(scores=True, surrogates="same classes")

    def start(self, task: Task, ask: Ask) -> State:
        return State(task.clean, task.clean_scores, torch.zeros_like(task.clean))

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        goal, threat, draws = task.goal, task.threat, task.draws.at(t)
        weights = margin_weights(goal, state.scores)
        rate = self.dropout * (1 - math.exp(-0.01 * max(t - 10, 0)))

        def gain(surrogate: Surrogate, pixels: Tensor, rows: Tensor) -> Tensor:
            with _dropout(surrogate, rate, draws[rows]):
                return (surrogate.aligned(pixels) * weights[rows]).sum(1)

        chosen = draws.at("surrogate").integers(len(task.surrogates))
        u = weighted_gradient(gain, only(chosen, task), state.x, task)
        u /= length(u)
        ahead, behind = (
            ask(state.x + self.probe_levels / 255 * unit(state.estimate + shift * u))
            for shift in (self.exploration, -self.exploration)
        )
        vote = (goal.loss(behind.scores) - goal.loss(ahead.scores)).sign()
        estimate = state.estimate + per_row(vote / u.flatten(1).abs().sum(1).clamp(min=1), u) * u

        move = self.step_size * threat.per_value(u) * threat.steepest(estimate)
        x = threat.clip(state.x + move, task.clean)
        return State(x, ask(task.project(x)).scores, estimate)


@contextlib.contextmanager
def _dropout(surrogate: Surrogate, rate: float, draws: Draws) -> Iterator[None]:
    def drop(site: Draws, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        kept = site.uniform(*output.shape[1:]) >= rate
        return output * kept / (1 - rate)

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(surrogate.taps if rate else ()):
            hook = functools.partial(drop, draws.at("dropout", index))
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
