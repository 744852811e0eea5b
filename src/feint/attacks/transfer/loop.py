"""The momentum loop, of which every transfer attack is a setting or a choice of copies."""

import itertools
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor

from feint.attacks.base import Needs, Task, TransferAttack
from feint.attacks.transfer.transforms import diversified, smoothed
from feint.core.draws import Draws
from feint.core.graphs import constant
from feint.core.rows import per_row, spans
from feint.core.settings import Amount

Copies = Iterator[tuple[float, Tensor]]
"""Weighted copies of the iterate, each a differentiable function of it, made one at a time."""


class MIFGSM(TransferAttack):
    """Momentum iterative FGSM (Dong et al., CVPR 2018). One pass a step for each surrogate.

    Several surrogates are fused by averaging their logits. `step_size` is in the run's norm and
    defaults to eps / steps. `diversity` is DIM's probability and `kernel` the side of TIM's
    Gaussian. `origin` is the pixel value that padding and scaling treat as zero: grey as in the
    authors' code, which works in [-1, 1], or black as in TransferAttack.
    """

    steps: PositiveInt = 10
    step_size: Amount | None = None
    momentum: float = Field(default=1.0, ge=0)
    nesterov: bool = False
    random_start: bool = False
    diversity: float = Field(default=0.0, ge=0, le=1)
    kernel: PositiveInt = 1
    origin: Literal["grey", "black"] = "grey"
    loss: Literal["cross-entropy", "logit"] = "cross-entropy"

    @field_validator("kernel")
    @classmethod
    def _odd(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError("must be odd")
        return kernel

    @property
    def needs(self) -> Needs:
        return Needs(surrogates="same classes")

    @property
    def zero(self) -> float:
        return 0.5 if self.origin == "grey" else 0.0

    def copies(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        yield 1.0, z

    def default_step(self, task: Task) -> float:
        """The step as a share of the radius."""
        return 1 / self.steps

    def estimator(self, task: Task) -> Callable[[Tensor, int], Tensor]:
        """The gradient at step t. A method that remembers earlier steps does so in this closure."""
        return lambda z, t: self.gradient(z, task, task.draws.at(t))

    def craft(self, task: Task) -> Tensor:
        parts = spans(len(task.clean), task.setting.batch_size)
        return torch.cat([self._iterate(task[span]) for span in parts])

    def _iterate(self, task: Task) -> Tensor:
        threat, z = task.threat, task.clean
        share = (
            self.step_size / threat.eps
            if self.step_size and threat.eps
            else self.default_step(task)
        )
        size = share * threat.per_value(z)
        if self.random_start:
            noise = task.draws.at("start").signed(*z.shape[1:])
            z = threat.clip(z + threat.per_value(z) * noise, task.clean)
        velocity, estimate = torch.zeros_like(z), self.estimator(task)
        for t in range(self.steps):
            ahead = z + size * self.momentum * velocity if self.nesterov else z
            gradient = smoothed(estimate(ahead, t), self.kernel)
            scale = gradient.abs().flatten(1).mean(1).clamp(min=1e-30)
            velocity = self.momentum * velocity + gradient / per_row(scale, gradient)
            z = threat.clip(z + size * threat.steepest(velocity), task.clean)
        return task.project(z)

    @torch.enable_grad()
    def gradient(self, z: Tensor, task: Task, draws: Draws) -> Tensor:
        """The weighted sum over the copies. Only one batch of them is in memory at a time."""
        z, total = z.detach().requires_grad_(), torch.zeros_like(z)
        together = max(1, task.setting.batch_size // len(z))
        for group in itertools.batched(self.copies(z, task, draws), together, strict=False):
            weights, images = zip(*group, strict=True)
            rows = torch.arange(len(z), device=z.device).repeat(len(group))
            batch = torch.cat(images)
            if self.diversity:
                batch = diversified(batch, draws.at("dim")[rows], self.diversity, self.zero)
            gains = self._gain(batch, task, rows).view(len(group), -1).sum(1)
            total += torch.autograd.grad(gains @ constant(weights, z.device).float(), z)[0]
            task.passes += len(group) * len(task.surrogates)
        return total.nan_to_num(0, 0, 0)

    def _gain(self, batch: Tensor, task: Task, rows: Tensor) -> Tensor:
        logits = torch.stack([surrogate.aligned(batch) for surrogate in task.surrogates]).mean(0)
        goal = task.goal[rows]
        if self.loss == "logit":
            return goal.sign * goal.own(logits)
        # Cross-entropy written through the log-odds keeps its gradient where a softmax saturates.
        return -goal.sign * torch.nn.functional.softplus(goal.sign * goal.log_odds(logits))
