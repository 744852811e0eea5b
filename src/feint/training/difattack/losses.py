"""DifAttack's training objective, Eqs. 2 to 6."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from feint.core.goal import Goal
from feint.networks.autoencoder import Autoencoder
from feint.training.difattack.recipe import Recipe

Judge = tuple[Callable[[Tensor], Tensor], Tensor]
"""A surrogate, and the [N] classes that it gives the clean images."""


def decodings(network: Autoencoder, clean: Tensor, adversarial: Tensor) -> Sequence[Tensor]:
    """G(x, x), G(x*, x*), G(x*, x) and G(x, x*), from one pass of each half."""
    latent = network.encode(torch.cat([clean, adversarial]))
    sources = [torch.cat([z, z.roll(len(clean), 0)]) for z in latent]
    looks = [torch.cat([z, z]) for z in latent]
    return network.decode(network.fuse(sources, looks), clean.shape).chunk(4)


def total_loss(
    decoded: Sequence[Tensor],
    clean: Tensor,
    adversarial: Tensor,
    judges: Sequence[Judge],
    recipe: Recipe,
    radius: float,
) -> Tensor:
    """Eq. 6. `radius` is how far one value may move, for the recipe's `bounded`."""

    def distance(image: Tensor, reference: Tensor) -> Tensor:
        error = 2 * (image - reference).flatten(1)  # The paper's pixels span [-1, 1].
        size = error.square() if recipe.image_loss == "mse" else error.norm(dim=1)
        return recipe.image_weight * size.mean()

    same_clean, same_adversarial, fooling, harmless = decoded
    reconstruction = distance(same_clean, clean) + distance(same_adversarial, adversarial)
    if recipe.cancel:
        fooling, harmless = clean + fooling - same_clean, adversarial + harmless - same_adversarial
    appearance = distance(fooling, clean) + distance(harmless, adversarial)

    swapped, looks = torch.cat([fooling, harmless]), torch.cat([clean, adversarial])
    if recipe.bounded:
        swapped = looks + radius * torch.tanh((swapped - looks) / radius)
    margins = [
        Goal(labels, targeted).margin(logits).clamp(min=-recipe.kappa).mean()
        for surrogate, labels in judges
        for targeted, logits in zip((False, True), surrogate(swapped).chunk(2), strict=True)
    ]
    return recipe.reconstruction_weight * reconstruction + appearance + sum(margins) / len(judges)
