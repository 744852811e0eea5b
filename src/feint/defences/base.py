"""What every defence offers."""

from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from feint.core.errors import Refusal


class Defence(BaseModel):
    """A defence's fields are its settings, given on the command line as `name:key=value`.

    Pixels are float [N, C, H, W] in [0, 1]. The generator, which is on the CPU, is the only source
    of randomness, and every image of every call gets fresh draws from it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @property
    def random(self) -> bool:
        """Whether one image can get different answers."""
        return False

    @property
    def changes_scores(self) -> bool:
        return False

    def pixels(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """What the model sees in place of `x`, in the same shape. `x` is left as it is."""
        return x

    def scores(self, logits: Tensor) -> Tensor:
        """What the caller sees in place of [N, classes] logits."""
        return logits

    def imitated(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """What an adversary who knows the defence puts before a surrogate.

        By default that is the defence itself, taken as the identity on the backward pass
        (Athalye et al., ICML 2018).
        """
        with torch.no_grad():
            defended = self.pixels(x.detach(), generator)
        return defended + (x - x.detach())

    def fingerprint(self) -> dict[str, Any]:
        """Everything about the defence that decides its results."""
        return self.model_dump(mode="json")

    def check(self, shape: torch.Size) -> None:
        """Refuse [C, H, W] images that it cannot take, and files that it cannot load."""


def need_channels(shape: torch.Size, *counts: int) -> None:
    if shape[0] not in counts:
        wanted = " or ".join(map(str, counts))
        raise Refusal(f"it takes images of {wanted} channels, and these have {shape[0]}")


def noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    """Standard normal values, which are the same on every device."""
    return torch.randn(x.shape, generator=generator).to(x)
