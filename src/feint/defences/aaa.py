"""Adversarial Attack on Attackers (Chen et al., NeurIPS 2022)."""

import math
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from feint.defences.base import Defence

_LEAST_MARGIN = 1e-3
"""Keeps the predicted class on top, which the paper's objective does not promise."""
_DEEPEST = -10.0
"""The lesser logits' shift where they should vanish: what the paper's 100 steps of 0.1 allow."""


class AAA(Defence):
    """Rewrite the scores so that the top-two margin moves the wrong way (Chen et al., 2022).

    The new logits u minimise |margin(u) - d*| + β |softmax(u)_c - p|, where d* is the misleading
    margin and p the confidence in the predicted class c. The paper takes 100 steps of Adam. Here
    the minimum is computed directly: the top two move by equal and
    opposite amounts, and the others by a common one, none passing the runner-up.
    """

    curve: Literal["linear", "sine"] = "linear"
    tau: PositiveFloat = 6.0
    """The period of the misleading margin, in logits."""
    kappa: PositiveFloat = 1.0
    """The slope of the linear curve."""
    beta: NonNegativeFloat = 5.0
    """The weight of keeping the confidence."""
    temperature: PositiveFloat = 1.0
    """The confidence to keep is that of logits / temperature."""

    @property
    def changes_scores(self) -> bool:
        return True

    def imitated(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return x

    def scores(self, logits: Tensor) -> Tensor:
        if logits.shape[1] < 2:
            return logits
        ranked, order = logits.double().sort(dim=1, descending=True, stable=True)
        first, second, rest = ranked[:, :1], ranked[:, 1:2], ranked[:, 2:]
        odds = -((ranked[:, 1:] - first) / self.temperature).logsumexp(1, True)
        margin = self._margin(self._misleading(first - second), odds, logits.shape[1])
        runner_up = (first + second - margin) / 2
        lesser = runner_up + _filled(rest - second, (margin - odds).expm1())
        rewritten = torch.cat([runner_up + margin, runner_up, lesser], 1)
        return torch.empty_like(logits).scatter_(1, order, rewritten.to(logits.dtype))

    def _misleading(self, margin: Tensor) -> Tensor:
        if self.curve == "sine":
            return margin + 0.7 * self.tau * torch.sin(2 * math.pi * margin / self.tau)
        centre = ((margin / self.tau).floor() + 0.5) * self.tau
        return centre - self.kappa * (margin - centre)

    def _margin(self, wanted: Tensor, odds: Tensor, classes: int) -> Tensor:
        """The best margin m, given the log-odds of the confidence that is to be kept.

        The lesser logits can give any log-odds from m - log(classes - 1) to m. So the objective is
        least at the wanted margin, at the nearest margin that keeps the confidence, or between them
        where the slopes of its two terms cancel.
        """
        spread = math.log(classes - 1)
        turn = 2 * math.acosh(max(1, math.sqrt(self.beta) / 2))
        turns = wanted.new_tensor([turn, spread - turn]).expand(len(wanted), -1)
        options = torch.cat([wanted, wanted.clamp(odds, odds + spread), turns], 1)
        options = options.clamp(min=_LEAST_MARGIN)
        miss = (odds.clamp(options - spread, options).sigmoid() - odds.sigmoid()).abs()
        return options.gather(1, ((options - wanted).abs() + self.beta * miss).argmin(1, True))


def _filled(logits: Tensor, total: Tensor) -> Tensor:
    """min(logits + shift, 0), with the shift at which their exponentials sum to `total`.

    The logits descend. If the first k stop at 0, the others must supply total - k, and the true
    shift is the largest that any k asks for.
    """
    tails = logits.flip(1).logcumsumexp(1).flip(1)
    shifts = (total - torch.arange(logits.shape[1], device=logits.device)).log() - tails
    shift = F.pad(shifts.nan_to_num(_DEEPEST), (0, 1), value=_DEEPEST).amax(1, True)
    return (logits + shift).clamp(max=0)
