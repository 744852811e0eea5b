"""The Channel Decomposition Attack Method, alone and combined."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import Needs, Task
from feint.attacks.transfer.admix import SIM
from feint.attacks.transfer.loop import Copies
from feint.core.draws import Draws


class CDAM(SIM):
    """SIM over the image, its three channels alone, and two noisy copies. Thirty passes a step.

    From "Enhancing the Adversarial Transferability with Channel Decomposition", Eqs. 3 to 7.
    The paper leaves two things open. `origin` is its pixel range: grey for [-1, 1], black for
    [0, 1]; `p` is in that range's units. `channel_gradient` says whether a one-channel copy's
    gradient updates `all` three channels, as Eq. 5 reads, or only its `own`.
    """

    p: float = Field(default=0.2, ge=0)
    alpha: float = Field(default=0.2, ge=0)
    beta: float = Field(default=0.5, ge=0)
    channel_gradient: Literal["all", "own"] = "all"

    @property
    def needs(self) -> Needs:
        return replace(super().needs, channels=3)

    def views(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        yield self.alpha, z
        for kept in torch.eye(3, dtype=torch.bool, device=z.device):
            alone = torch.where(kept.view(3, 1, 1), z, self.zero)
            yield self.alpha, alone if self.channel_gradient == "own" else z + (alone - z).detach()
        noise = self.p * (1 - self.zero) * draws.at("noise").normal(*z.shape[1:])
        yield self.beta, z + noise
        yield self.beta, z - noise


class CCDAM(CDAM):
    """CDAM with DIM and TIM. Thirty passes a step."""

    diversity: float = Field(default=0.5, ge=0, le=1)
    kernel: PositiveInt = 7
