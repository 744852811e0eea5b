"""The neural representation purifier (Naseer et al., CVPR 2020)."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core.errors import Refusal, describe
from feint.core.files import fingerprint
from feint.core.pickles import read_saved
from feint.defences.base import Defence, need_channels, noise_like
from feint.networks import weights
from feint.networks.purifier import Architecture, Purifier


class NRP(Defence):
    """Pass the image through a trained purifier (Naseer et al., CVPR 2020).

    `weights` is the authors' `NRP.pth` or `NRP_resG.pth`, or a file from `feint train nrp`.
    `dynamic` first adds noise of deviation 0.05, limited to 16/255, as the authors' option does.
    """

    weights: Path | None = None
    dynamic: bool = False

    @property
    def random(self) -> bool:
        return self.dynamic

    @functools.cached_property
    def _network(self) -> Purifier:
        if self.weights is None:
            raise Refusal(
                "it needs weights: use nrp:weights=FILE, with the authors' NRP.pth or "
                "NRP_resG.pth or a file from `feint train nrp`"
            )
        path = self.weights.expanduser()
        if weights.is_trained_here(path):
            return weights.load(path, Purifier, Architecture)
        return _published(path)

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"weights": fingerprint(self._network.parameters())}

    def check(self, shape: torch.Size) -> None:
        need_channels(shape, self._network.architecture.channels)

    @torch.no_grad()
    def pixels(self, x: Tensor, generator: torch.Generator) -> Tensor:
        if self.dynamic:
            x = (x + (0.05 * noise_like(x, generator)).clamp(-16 / 255, 16 / 255)).clamp(0, 1)
        return self._network.to(x.device)(x).clamp(0, 1)


def _published(path: Path) -> Purifier:
    """A bare state dictionary, read without running any code in it."""
    try:
        state = read_saved(path)
        return weights.rebuilt(Purifier, Architecture.of(state), state).float()
    except Exception as error:  # The unpickler raises many kinds on another sort of file.
        raise Refusal(
            f"'{path}' must be laid out as NRP.pth or NRP_resG.pth are, with tensors only, or "
            f"come from `feint train nrp` ({describe(error)})"
        ) from error
