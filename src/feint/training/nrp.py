"""NRP's self-supervised training (Naseer et al., CVPR 2020).

Images are perturbed so as to distort a surrogate's features, and the purifier learns to bring the
features and the pixels back. Departures: the features are those of any surrogate, in place of
VGG-16's; one image in five stays clean; and there is no critic, whose term has a weight of 0.005.
"""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from feint.core.draws import Draws
from feint.core.rows import per_row
from feint.core.threat import Threat
from feint.models.precision import half_pays
from feint.models.surrogate import Surrogate
from feint.networks.purifier import Architecture, Purifier
from feint.training.loop import BaseRecipe, Trainer

Features = Callable[[Tensor], Tensor]


class Recipe(BaseRecipe):
    network: Literal["small", "large"] = "small"
    width: int = Field(64, ge=4)
    blocks: PositiveInt = 23
    depth: float = Field(0.5, ge=0, le=1)
    """Which of the surrogate's feature maps is used, from the first to the last."""
    attack_steps: PositiveInt = 5
    pixel_weight: NonNegativeFloat = 10.0
    """Of the pixels' root mean square error, beside the features' relative error."""
    learning_rate: PositiveFloat = 3e-4
    batch: tuple[PositiveInt, PositiveInt] = (8, 1)


@torch.enable_grad()
def distorted(
    clean: Tensor, features: Features, threat: Threat, steps: int, draws: Draws
) -> Tensor:
    """The self-supervised perturbation: ascent on the squared change of the features."""
    with torch.no_grad():
        reference = features(clean)
    radius = threat.per_value(clean)
    z = threat.clip(clean + radius * draws.signed(*clean.shape[1:]), clean)
    for _ in range(steps):
        change = (features(z.requires_grad_()) - reference).square().sum()
        (gradient,) = torch.autograd.grad(change, z)
        z = threat.clip(z.detach() + 2.5 * radius / steps * threat.steepest(gradient), clean)
    return z


class PurifierTrainer(Trainer[Recipe, Purifier]):
    gradient_limit = 1.0
    warm_up = 30

    def build(self, channels: int) -> Purifier:
        chosen = self.recipe.model_dump(include={"network", "width", "blocks"})
        return Purifier(Architecture(channels=channels, **chosen))

    def loss(self, draws: Draws) -> Tensor:
        surrogates, clean = self.course.surrogates, self.course.batches(self.steps) / 255
        features = self._features(surrogates[self.steps % len(surrogates)])
        strength = per_row(draws.at("strength").integers(5) / 4, clean)
        attacked = clean.lerp(self._distorted(clean, features, draws), strength)
        purified = self.network(attacked, half_pays(self.network, self.device))
        pixel_error = (purified - clean).norm() / clean.numel() ** 0.5
        return _feature_error(purified, clean, features) + self.recipe.pixel_weight * pixel_error

    def figures(self, draws: Draws) -> dict[str, float]:
        """The share of the first surrogate's feature distortion that is left after purifying."""
        clean, features = self.first / 255, self._features(self.course.surrogates[0])
        attacked = self._distorted(clean, features, draws)
        before = _feature_error(attacked, clean, features).clamp(min=1e-12)
        after = _feature_error(self.network(attacked).clamp(0, 1), clean, features)
        return {"distortion_left": float(after / before)}

    def _distorted(self, clean: Tensor, features: Features, draws: Draws) -> Tensor:
        return distorted(clean, features, self.course.threat, self.recipe.attack_steps, draws)

    def _features(self, surrogate: Surrogate) -> Features:
        tap = round(self.recipe.depth * (len(surrogate.taps) - 1))
        return lambda pixels: surrogate.features(pixels, slice(tap, tap + 1))[0]


def _feature_error(images: Tensor, clean: Tensor, features: Features) -> Tensor:
    """Relative to the features' own size, so that one weight suits every surrogate."""
    with torch.no_grad():
        reference = features(clean)
    return (features(images) - reference).abs().mean() / reference.abs().mean().clamp(min=1e-12)
