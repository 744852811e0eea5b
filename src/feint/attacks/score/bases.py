"""BASES: a search over the weights of a surrogate ensemble."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.score.priors import weighted_gradient
from feint.core.reply import Ask
from feint.core.rows import Rows, where
from feint.models.surrogate import Surrogate


@dataclass
class State(Rows):
    x: Tensor
    weights: Tensor
    """[N, S]."""


class BASES(QueryAttack[State]):
    """Coordinate search on the weights with which surrogates are attacked (Cai et al., 2022).

    A step costs two queries, and each query `steps` passes of every surrogate, so the paper stops
    at 50 queries: give a small --queries. `eta` is the change in a weight. The better of a
    step's two images is kept, even if both are worse than the last. Where the surrogates are
    so simple that their attack converges, the method sends the same few images again and again.

    Departures: the margin leaves out the class in question, where the original sets its logit to
    zero, and has no floor. L2 runs step along the gradient rather than its sign. The
    published `eta` of 0.005, for ten or twenty surrogates, is retuned for three.
    """

    steps: PositiveInt = 10
    eta: PositiveFloat = 0.1

    @property
    def needs(self) -> Needs:
        return Needs(scores=True, surrogates="same classes")

    def start(self, task: Task, ask: Ask) -> State:
        count = len(task.surrogates)
        even = task.clean.new_full((len(task.clean), count), 1 / count)
        return self._tried(task.clean, even, task, ask)[0]

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        change = torch.zeros_like(state.weights)
        change[:, t % len(task.surrogates)] = self.eta
        more, first = self._tried(state.x, state.weights + change, task, ask)
        less, second = self._tried(state.x, state.weights - change, task, ask)
        up = first <= second
        return State(where(up, more.x, less.x), where(up, more.weights, less.weights))

    def _tried(self, x: Tensor, weights: Tensor, task: Task, ask: Ask) -> tuple[State, Tensor]:
        """The paper's perturbation machine, and the victim's margin for what it makes."""

        def gain(surrogate: Surrogate, pixels: Tensor, rows: Tensor) -> Tensor:
            return -task.goal[rows].margin(surrogate.aligned(pixels))

        threat, unfinished = task.threat, weights * ask.live[:, None]
        size = 3 / self.steps * threat.per_value(x)
        for _ in range(self.steps):
            direction = threat.steepest(weighted_gradient(gain, unfinished, x, task))
            x = threat.clip(x + size * direction, task.clean)
        return State(x, weights), task.goal.margin(ask(task.project(x)).scores)
