"""feint's own transfer attack: many small steps, each on a freshly warped view."""

from collections.abc import Callable, Iterator, Sequence

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Needs, Task, TransferAttack
from feint.attacks.transfer.transforms import smoothed, warped
from feint.core.draws import Draws
from feint.core.errors import Refusal
from feint.core.rows import is_large, length, spans, unit, where
from feint.core.threat import Threat
from feint.models.surrogate import Surrogate

_OVERSHOOT = 2.2


class Warp(TransferAttack):
    """Shrinking steps on class logits, under random zoom, turn, shift, flip and colour.

    One pass a step for each surrogate; `steps` defaults to 60 untargeted and 200 targeted, times
    the run's effort. A surrogate that lacks the image's class is pushed off its own answer.
    """

    steps: PositiveInt | None = None
    momentum: float = Field(default=0, ge=0)

    @property
    def needs(self) -> Needs:
        return Needs(surrogates="any")

    def craft(self, task: Task) -> Tensor:
        steps = self.steps or task.setting.scaled(200 if task.goal.targeted else 60)
        weights = class_weights(task, own_answers(task))
        if not torch.cat(weights, 1).any(1).all():
            # Nothing would be crafted, and the clean image would be recorded as resisting.
            raise Refusal(
                "a targeted transfer needs a surrogate that has the target class: "
                "name one, or teach it your classes with --surrogate-data"
            )
        return self.run(task, weights, steps)

    def run(self, task: Task, weights: Sequence[Tensor], steps: int) -> Tensor:
        """`weights` are each surrogate's [N, classes]. A row with none costs no pass."""
        everyone = torch.ones_like(task.passes, dtype=torch.bool)
        return next(self.stages(task, weights, [steps], lambda: everyone))

    def stages(
        self,
        task: Task,
        weights: Sequence[Tensor],
        stops: Sequence[int],
        live: Callable[[], Tensor],
    ) -> Iterator[Tensor]:
        """The example after each of these numbers of steps. Only live rows cost passes."""
        latent, velocity = torch.zeros_like(task.clean), torch.zeros_like(task.clean)
        for t in range(max(stops)):
            # Each surrogate sees what the one before it did, which gets more from a pass.
            for index, (surrogate, own) in enumerate(zip(task.surrogates, weights, strict=True)):
                at, draws = (
                    task.threat.clip(task.clean + latent, task.clean),
                    task.draws.at(t, index),
                )
                gradient = logit_gradient(task, surrogate, at, own, draws, own.any(1) & live())
                velocity = gradient.add_(velocity, alpha=self.momentum)
                # The views' noise averages out as the steps shrink.
                share = 1.5 / (1 + t * len(weights) + index) ** 0.5
                step = share * task.threat.per_value(at) * evened(velocity, task.threat)
                latent = confined(latent + step, task.threat, _OVERSHOOT)
            if t + 1 in stops:
                yield task.project(task.clean + latent)


def evened(direction: Tensor, threat: Threat) -> Tensor:
    """Of unit size. Under L∞ a gradient's few large values would be clipped away, and leave the
    rest unmoved, so their roots are taken."""
    return unit(direction.abs().sqrt().copysign(direction) if threat.norm == "linf" else direction)


def confined(latent: Tensor, threat: Threat, overshoot: float) -> Tensor:
    """A perturbation whose projection is the image. Under L∞ it may reach `overshoot` radii, so a
    value pushed outward again and again stays on the ball's face when one noisy step pulls back."""
    if threat.norm == "l2":
        return latent * (threat.eps / length(latent)).clamp(max=1)
    reach = overshoot * threat.per_value(latent)
    return latent.clamp(-reach, reach)


@torch.no_grad()
def own_answers(task: Task) -> list[Tensor]:
    """Each surrogate's [N] top classes for the clean images, where some class is not shared."""
    parts = list(spans(len(task.clean), task.setting.batch_size))
    return [
        torch.zeros_like(task.passes)
        if surrogate.has_all_classes
        else torch.cat([surrogate(task.clean[span]).argmax(1) for span in parts])
        for surrogate in task.surrogates
    ]


def class_weights(
    task: Task, answers: Sequence[Tensor], rivals: Tensor | None = None
) -> list[Tensor]:
    """For each surrogate, [N, its classes] weights on logits whose sum the adversary wants to rise.

    `rivals` are [N, victim's classes] shares of the classes to gain on, or to hand the image to.
    """
    goal, result = task.goal, []
    for surrogate, answer in zip(task.surrogates, answers, strict=True):
        own = surrogate.position_of(goal.classes)
        weights = F.one_hot(torch.where(own < 0, answer, own), surrogate.count).float()
        if goal.targeted:
            weights = where(own < 0, torch.zeros_like(weights), weights)
        if goal.banned is not None:
            others = surrogate.translate(goal.shares(task.clean_scores))
            weights = F.normalize(weights + (others > 0), 1)
        if rivals is not None:
            weights = weights - surrogate.translate(rivals)
        result.append(goal.sign * (weights - weights.mean(1, keepdim=True)))
    return result


def tilted(weights: Tensor, draws: Draws) -> Tensor:
    """Class weights with a random part, so that successive directions differ."""
    return F.normalize(weights) + 0.4 * F.normalize(draws.normal(weights.shape[1]))


def logit_gradient(
    task: Task,
    surrogate: Surrogate,
    at: Tensor,
    weights: Tensor,
    draws: Draws,
    mask: Tensor | None = None,
) -> Tensor:
    """The direction that raises the weighted logits of one random view of each image."""
    return denoised(task.gradient(_weighted_logits, at, mask, (surrogate, weights, draws.keys)))


def _weighted_logits(pixels: Tensor, surrogate: Surrogate, weights: Tensor, keys: Tensor) -> Tensor:
    return (surrogate(warped(pixels, Draws(keys))) * weights).sum(1)


def denoised(gradient: Tensor) -> Tensor:
    """Of unit size, and for large images without the finest detail, which does not transfer."""
    return unit(smoothed(gradient, 5, 0.6) if is_large(gradient) else gradient)
