"""The training of CG-Attack's flow (Feng et al., CVPR 2022).

It lowers the KL divergence from the flow's perturbations to an energy model on the ball, which is
the surrogates' expected margin less a multiple of the flow's entropy.
"""

import math

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.core.draws import Draws
from feint.core.errors import Refusal
from feint.core.goal import Goal
from feint.models.surrogate import Surrogate
from feint.networks.flow import Architecture, Flow, enlarged
from feint.training.loop import BaseRecipe, Trainer


class Recipe(BaseRecipe):
    width: PositiveInt = 32
    depth: PositiveInt = 2
    """Steps at each of the flow's three levels."""
    target: NonNegativeInt | None = None
    """The surrogates' index of the class to reach. Without it the flow is untargeted."""
    kappa: NonNegativeFloat = 5.0
    """The margin beyond which a surrogate counts as fooled enough."""
    temperature: PositiveFloat = 1.0
    """The weight of the entropy of one value, beside the margin."""
    learning_rate: PositiveFloat = 2e-3


class FlowTrainer(Trainer[Recipe, Flow]):
    gradient_limit = 10.0
    warm_up = 10

    def build(self, channels: int) -> Flow:
        for surrogate in self.course.surrogates:
            if (self.recipe.target or 0) >= surrogate.count:
                raise Refusal(
                    f"target {self.recipe.target} is no class of {surrogate.name}: "
                    f"give an index from 0 to {surrogate.count - 1}"
                )
        return Flow(
            Architecture(channels=channels, width=self.recipe.width, depth=self.recipe.depth)
        )

    def loss(self, draws: Draws) -> Tensor:
        surrogates, clean = self.course.surrogates, self.course.batches(self.steps) / 255
        sampled, entropy = self._sample(clean, draws)
        margin = self._margin(surrogates[self.steps % len(surrogates)], sampled, clean)
        return (margin.clamp(min=-self.recipe.kappa) - self.recipe.temperature * entropy).mean()

    def figures(self, draws: Draws) -> dict[str, float]:
        """How often one sample meets the goal on a surrogate."""
        clean = self.first / 255
        sampled, _ = self._sample(clean, draws)
        margins = [self._margin(surrogate, sampled, clean) for surrogate in self.course.surrogates]
        return {"surrogate_success": float((torch.cat(margins) < 0).float().mean())}

    def _sample(self, clean: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Perturbed images, and [N] estimates of the entropy of one value, up to a constant."""
        context = self.network.context(clean)
        latent = draws.normal(self.network.latent_size(context))
        field, volume = self.network(latent, context)
        # log(1 - tanh²), in a form that does not saturate.
        squashing = 2 * (math.log(2) - field - F.softplus(-2 * field))
        change = self.course.threat.per_value(clean) * enlarged(field, clean.shape).tanh()
        return (clean + change).clamp(0, 1), (volume + squashing.sum((1, 2, 3))) / latent.shape[1]

    def _margin(self, surrogate: Surrogate, sampled: Tensor, clean: Tensor) -> Tensor:
        if self.recipe.target is None:
            with torch.no_grad():
                goal = Goal(surrogate(clean).argmax(1), targeted=False)
        else:
            goal = Goal(clean.new_full((len(clean),), self.recipe.target).long(), targeted=True)
        return goal.margin(surrogate(sampled))
