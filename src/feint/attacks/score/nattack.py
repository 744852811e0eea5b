"""NAttack: learning a distribution of adversarial examples."""

from dataclasses import dataclass, replace

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.score.difattack import search_gradient
from feint.core.reply import Ask
from feint.core.rows import Rows


@dataclass
class State(Rows):
    origin: Tensor
    """The clean image in tanh space."""
    mean: Tensor
    """[N, C, h, w]: μ, at no more than `side` pixels a side."""


class NAttack(QueryAttack[State]):
    """Evolution strategies on a Gaussian in tanh space (Li et al., ICML 2019).

    `population` queries a step. The Gaussian has deviation `sigma` and its mean moves at the rate
    `eta`, both in tanh space. It is `side` pixels a side, and is enlarged to the image.

    Departures: any sample can succeed, where the original tests the mean every 3,000 queries and
    counts none. Its population of 300 at a rate of 0.008 is retuned for small budgets. Each
    sample's margin has its own rival, and targeted runs, which it lacks, use the target's log-odds.
    """

    population: int = Field(default=10, ge=2)
    sigma: PositiveFloat = 0.1
    eta: PositiveFloat = 0.02
    side: PositiveInt = 32

    @property
    def needs(self) -> Needs:
        return Needs(scores=True)

    def start(self, task: Task, ask: Ask) -> State:
        channels, height, width = task.clean.shape[1:]
        mean = task.draws.at("mean").normal(channels, min(height, self.side), min(width, self.side))
        return State(torch.atanh((2 * task.clean - 1) * (1 - 1e-6)), 0.001 * mean)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        gamma = task.draws.at(t).normal(self.population, *state.mean.shape[1:])
        losses = []
        for noise in gamma.unbind(1):
            shift = torch.add(state.mean, noise, alpha=self.sigma)
            if shift.shape != task.clean.shape:
                shift = F.interpolate(shift, task.clean.shape[2:], mode="bilinear")
            # (tanh(w) + 1) / 2, in one function.
            sample = (state.origin + shift).mul_(2).sigmoid_()
            losses.append(task.goal.loss(ask(task.project(sample)).scores))
        gradient = search_gradient(torch.stack(losses, 1), gamma, self.sigma)
        return replace(state, mean=state.mean - self.eta * gradient)
