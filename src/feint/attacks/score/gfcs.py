"""GFCS: gradient first, coimage second."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.score.greedy import Best
from feint.attacks.score.priors import margin_weights, only, weighted_gradient
from feint.core.reply import Ask
from feint.core.rows import Rows, where
from feint.core.settings import Amount
from feint.models.surrogate import Surrogate


@dataclass
class State(Rows):
    best: Best
    order: Tensor
    """[N, S]: the order in which surrogates are tried at this iterate."""
    failures: Tensor
    """[N]: trials that have failed at this iterate."""


class GFCS(QueryAttack[State]):
    """Trials along surrogates' gradients, then random ones (Lord et al., ICLR 2022).

    One or two queries and one surrogate pass a step. When every surrogate's loss gradient has
    failed at an iterate, directions are gradients of randomly weighted logits (ODS).

    The original is for L2, with a step of 2 at a radius of 12.3. `step_size` is that share of the
    radius. For L∞ feint steps along the direction's sign, by at least one grey level.
    """

    step_size: Amount = 0.163

    @property
    def needs(self) -> Needs:
        return Needs(scores=True, surrogates="same classes")

    def start(self, task: Task, ask: Ask) -> State:
        return State(Best.clean(task), _shuffled(task, -1), torch.zeros_like(task.passes))

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        best, goal, count = state.best, task.goal, len(task.surrogates)
        draws = task.draws.at(t)
        by_gradient = state.failures < count
        next_in_order = state.order.gather(1, state.failures[:, None] % count)[:, 0]
        chosen = torch.where(by_gradient, next_in_order, draws.at("surrogate").integers(count))
        margin = margin_weights(goal, best.scores)
        coimage = draws.at("weights").signed(best.scores.shape[1])

        def objective(surrogate: Surrogate, pixels: Tensor, rows: Tensor) -> Tensor:
            logits = surrogate.aligned(pixels)
            gain = -goal[rows].log_odds(logits) if goal.targeted else (logits * margin[rows]).sum(1)
            return torch.where(by_gradient[rows], gain, (logits * coimage[rows]).sum(1))

        gradient = weighted_gradient(objective, only(chosen, task), best.x, task)
        size = max(self.step_size * task.threat.per_value(best.x), 1 / 255)
        move = size * task.threat.steepest(gradient)

        first = best.keep_better(ask(task.project(best.x + move)), goal)
        second = first.keep_better(ask(task.project(best.x - move), where=~first.improved), goal)
        improved = first.improved | second.improved
        order = where(improved, _shuffled(task, t), state.order)
        return State(second, order, torch.where(improved, 0, state.failures + 1))


def _shuffled(task: Task, t: int) -> Tensor:
    return task.draws.at(t, "order").uniform(len(task.surrogates)).argsort(1)
