"""Clean and adversarial pairs, made on the surrogates as training goes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.base import Setting, Task
from feint.attacks.transfer.classic import PGD
from feint.attacks.transfer.loop import MIFGSM
from feint.core.draws import Draws
from feint.core.goal import Goal
from feint.core.rows import Rows, batch_for
from feint.core.threat import Threat, to_levels
from feint.models.surrogate import Surrogate
from feint.training.difattack.recipe import Recipe

_KEPT_BYTES = 128_000_000


@dataclass
class Pairs(Rows):
    clean: Tensor
    """uint8 [N, C, H, W], as is `adversarial`."""
    adversarial: Tensor
    labels: Tensor
    """[N, S]: each surrogate's answer to the clean image."""

    def joined(self, newer: Pairs) -> Pairs:
        """The latest of both that fit in a bounded space."""
        room = _KEPT_BYTES // (2 * newer.clean[0].numel())
        older = self[max(0, len(self.clean) - room) :]
        return Pairs(*map(torch.cat, zip(vars(older).values(), vars(newer).values(), strict=True)))


def make_pairs(
    pixels: Tensor, surrogates: Sequence[Surrogate], threat: Threat, recipe: Recipe, draws: Draws
) -> Pairs:
    """Attack one surrogate, chosen at random. Examples that fail to fool it are kept."""
    clean = pixels / 255
    with torch.no_grad():
        labels = torch.stack([surrogate(clean).argmax(1) for surrogate in surrogates], 1)
    which, coin = draws[:1].at("choice").uniform(2)[0].tolist()
    index = int(which * len(surrogates))
    kind = PGD if recipe.pairs == "pgd" or (recipe.pairs == "both" and coin < 0.5) else MIFGSM
    attack = kind(
        steps=recipe.pair_steps,
        step_size=2 / 255 if kind is PGD and threat.norm == "linf" else None,
    )
    surrogate = surrogates[index].facing(None, surrogates[index].count, clean.device)
    setting = Setting(threat, 0, batch_for(clean.shape, clean.device), (surrogate,))
    goal = Goal(labels[:, index], targeted=False)
    crafted = attack.craft(Task(clean, goal, draws, torch.zeros_like(goal.classes), setting))
    return Pairs(pixels, to_levels(crafted).byte(), labels)
