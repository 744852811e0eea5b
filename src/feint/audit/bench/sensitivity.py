"""The experiment of DifAttack's figure 3, as an attack that tries one image."""

import functools
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from feint.attacks.base import Needs, Setting, Task, TransferAttack
from feint.core.errors import Refusal
from feint.core.files import fingerprint
from feint.core.rows import spans
from feint.networks.autoencoder import Autoencoder, DecoupleFusion
from feint.networks.weights import load_autoencoder


class FeatureNoise(TransferAttack):
    """Adds N(0, ξ²) to the adversarial or the visual feature, keeps the other, and decodes.

    Departure: the result is projected into the ball, as DifAttack's own candidates are. Enough
    noise on either feature would otherwise succeed by destroying the picture.
    """

    weights: Path | None = None
    feature: Literal["adversarial", "visual"] = "adversarial"
    xi: NonNegativeFloat = 1.0

    @property
    def needs(self) -> Needs:
        return Needs(channels=self._network.architecture.channels)

    @functools.cached_property
    def _network(self) -> Autoencoder:
        if self.weights is None:
            raise Refusal("it needs weights=FILE, from `feint train difattack`")
        return load_autoencoder(self.weights.expanduser())

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"weights": fingerprint(self._network.parameters())}

    def check(self, setting: Setting, shape: torch.Size) -> None:
        super().check(setting, shape)
        if not self._network.architecture.df:
            raise Refusal("weights trained with df=false have no separate features")

    def craft(self, task: Task) -> Tensor:
        parts = spans(len(task.clean), task.setting.batch_size)
        return torch.cat([self._decode(task[span]) for span in parts])

    @torch.no_grad()
    def _decode(self, task: Task) -> Tensor:
        network, shape = self._network.to(task.clean.device), task.clean.shape
        latent, fused = network.encode(task.clean), []
        for level, (block, z) in enumerate(zip(network.blocks, latent, strict=True)):
            assert isinstance(block, DecoupleFusion)
            features = {"adversarial": block.adversarial(z), "visual": block.visual(z)}
            features[self.feature] += self.xi * task.draws.at(level).normal(*z.shape[1:])
            fused.append(block.fusion(torch.cat([*features.values()], 1)))
        decoded = network.decode(fused, shape)
        if network.architecture.cancel:
            decoded += task.clean - network.decode(network.fuse(latent, latent), shape)
        return task.project(decoded)
