"""P-RGF: random finite differences, biased towards the surrogates' gradient."""

from dataclasses import dataclass

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.score.priors import weighted_gradient
from feint.core.reply import Ask
from feint.core.rows import Rows, length, per_row, unit, where
from feint.core.settings import Amount
from feint.models.surrogate import Surrogate

_NORM_PROBES = 10


@dataclass
class State(Rows):
    x: Tensor
    """Inside the ball, and not rounded."""
    pixels: Tensor
    """`x` as the victim saw it."""
    loss: Tensor
    steepness: Tensor
    """[N]: the estimated squared length of the victim's gradient."""
    moved: Tensor
    """[N]: whether the last step changed the image."""


class PRGF(QueryAttack[State]):
    """Prior-guided random gradient-free search (Cheng et al., NeurIPS 2019).

    A step costs one pass of each surrogate, one query to measure how well their gradient agrees
    with the victim's, and one for the new image. It takes `probes` more unless they agree well,
    and ten more at steps 0, 3, 10, 20 and so on. `step_size` is a share of the radius, and for
    L∞ at least a grey level.

    Departures: the published probes of 0.03 grey levels would round away, so these move each value
    by about `probe_levels`, and slopes are taken along the rounded probe. Several surrogates add
    their gradients. The loss is the log-odds, also for targeted runs, which the original lacks.
    Its 50 probes are retuned to 10, and its optional low-resolution prior is left out. A step
    that changed nothing is followed by one without the prior, where the original repeats itself.
    """

    probes: PositiveInt = 10
    probe_levels: float = Field(default=1.0, ge=0.5)
    step_size: Amount = 0.125

    @property
    def needs(self) -> Needs:
        return Needs(scores=True, surrogates="same classes")

    def start(self, task: Task, ask: Ask) -> State:
        loss = task.goal.log_odds(task.clean_scores)
        return State(task.clean, task.clean, loss, torch.zeros_like(loss), ask.live)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        goal, threat, shape = task.goal, task.threat, task.clean.shape[1:]

        def gain(surrogate: Surrogate, pixels: Tensor, rows: Tensor) -> Tensor:
            return -goal[rows].log_odds(surrogate.aligned(pixels))

        def slope(direction: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
            """How fast the loss falls along a direction, and the probe that stood for it."""
            reply = ask(torch.add(state.pixels, direction, alpha=self.probe_levels / 255), mask)
            probe = reply.pixels - state.pixels
            fall = (state.loss - goal.log_odds(reply.scores)) * reply.answered
            return fall / length(probe).flatten().clamp(min=1 / 255), probe

        everyone = state.loss.new_ones(len(state.loss), len(task.surrogates))
        prior = unit(weighted_gradient(gain, everyone, state.pixels, task))
        steepness = state.steepness
        if t % 10 == 0 or t == 3:
            noises = (task.draws.at(t, "norm", i).normal(*shape) for i in range(_NORM_PROBES))
            slopes = torch.stack([slope(noise)[0] for noise in noises])
            steepness = shape.numel() * slopes.square().mean(0)
        along = slope(prior, state.moved)[0]
        prior = where(along < 0, -prior, prior)
        bias = prior_share(along.square() / steepness.clamp(min=1e-20), shape.numel(), self.probes)

        unsure, estimate = bias < 1, torch.zeros_like(prior)
        leaning, spread = per_row(bias.sqrt(), prior) * prior, per_row((1 - bias).sqrt(), prior)
        for index in range(self.probes):
            if not (unsure & ask.live).any():
                break
            noise = task.draws.at(t, index).normal(*shape)
            noise -= prior * (noise * prior).mean((1, 2, 3), keepdim=True)
            fall, probe = slope(torch.addcmul(leaning, spread, noise), unsure)
            estimate.addcmul_(per_row(fall, probe), probe)

        size = max(self.step_size * threat.per_value(prior), (threat.norm == "linf") / 255)
        x = threat.clip(
            state.x + size * threat.steepest(where(unsure, estimate, prior)), task.clean
        )
        pixels = task.project(x)
        moved = (pixels != state.pixels).flatten(1).any(1)
        loss = torch.where(moved, goal.log_odds(ask(pixels, where=moved).scores), state.loss)
        return State(x, pixels, loss, steepness, moved)


def prior_share(agreement: Tensor, size: int, probes: int) -> Tensor:
    """The paper's optimal λ, given the squared cosine between the prior and the true gradient."""
    a, r = agreement.double(), size + 2 * probes - 2
    between = (1 - a) * (a * r - 1) / (2 * a * size * probes - a**2 * size * r - 1)
    share = torch.where(a >= (2 * probes - 1) / r, 1, between.nan_to_num().clamp(0, 1))
    return torch.where(a <= 1 / r, 0, share).float()
