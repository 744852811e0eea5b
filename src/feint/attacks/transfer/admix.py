"""SIM, and Admix and CAAM, which mix other images into its copies."""

from dataclasses import replace

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.attacks.base import Needs, Task
from feint.attacks.transfer.loop import MIFGSM, Copies
from feint.attacks.transfer.transforms import scaled
from feint.core.draws import Draws
from feint.core.threat import to_levels


class SIM(MIFGSM):
    """MI-FGSM over copies of halving intensity (Lin et al., ICLR 2020). Five passes a step."""

    scales: PositiveInt = 5

    def views(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        """The weighted images that are each taken at every scale."""
        yield 1.0, z

    def copies(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        # Each copy gets its own graph, since the loop frees one batch's before making the next.
        for index in range(self.scales):
            for weight, view in self.views(z, task, draws):
                yield weight / self.scales, scaled(view, 2.0**-index, self.zero)


class Admix(SIM):
    """SIM with a share of other images added (Wang et al., ICCV 2021). Fifteen passes a step.

    Partners come from a fixed pool of the user's images rather than from the batch. They are of
    other classes wherever the labels show one.
    """

    partners: PositiveInt = 3
    eta: float = Field(default=0.2, ge=0)

    @property
    def needs(self) -> Needs:
        return replace(super().needs, partners=True)

    def views(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        pool = task.setting.pool()
        assert task.reply is not None
        same_class = pool.labels == task.reply.label[:, None]
        sample = to_levels(task.clean[:, None, :, ::8, ::8])
        itself = (pool.pixels[..., ::8, ::8] == sample).flatten(2).all(2)
        order = draws.at("partners").uniform(self.partners, len(pool.labels))
        for chosen in (order + (same_class + 2 * itself)[:, None]).argmin(2).T:
            partner = pool.pixels[chosen].to(torch.float32) / 255
            yield 1 / self.partners, z + self.eta * (partner - self.zero)


class CAAM(Admix):
    """Admix with DIM and TIM, as CDAM's paper combines them. Fifteen passes a step."""

    diversity: float = Field(default=0.5, ge=0, le=1)
    kernel: PositiveInt = 7
