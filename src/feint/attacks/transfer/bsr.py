"""Block Shuffle and Rotation."""

import math

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Task
from feint.attacks.transfer.loop import MIFGSM, Copies
from feint.core.draws import Draws


class BSR(MIFGSM):
    """MI-FGSM over shuffled and rotated blocks (Wang et al., CVPR 2024). Twenty passes a step.

    Strips are shuffled on each axis, and each block turns by up to `degrees` about its centre.
    Departure: the layouts are drawn afresh for every image and step.
    """

    count: PositiveInt = 20
    blocks: PositiveInt = 2
    degrees: float = Field(default=24.0, ge=0)

    def copies(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        for index in range(self.count):
            yield 1 / self.count, self._shuffled(z, draws.at(index))

    def _shuffled(self, z: Tensor, draws: Draws) -> Tensor:
        height, width = z.shape[2:]
        row, y, y_centre, y_half = (v[:, :, None] for v in self._strips(height, draws.at("rows")))
        column, x, x_centre, x_half = (v[:, None] for v in self._strips(width, draws.at("columns")))
        angles = math.radians(self.degrees) * draws.at("angles").signed(self.blocks**2)
        block = (row * self.blocks + column).flatten(1)
        cos, sin = (
            v.gather(1, block).view(-1, height, width) for v in (angles.cos(), angles.sin())
        )
        x, y = cos * x - sin * y, sin * x + cos * y
        grid = torch.stack([(x + x_centre) / width, (y + y_centre) / height], 3) * 2 - 1
        inside = (x.abs() <= x_half) & (y.abs() <= y_half)
        turned = F.grid_sample(z, grid, padding_mode="border", align_corners=False)
        return torch.where(inside[:, None], turned, self.zero)

    def _strips(self, side: int, draws: Draws) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each output position [N, side]: its source strip, its offset from that strip's
        centre, the centre, and half the strip's length."""
        count = min(self.blocks, side)
        shares = (draws.at("cuts").uniform(count) + 1e-6).cumsum(1)
        ends = (shares / shares[:, -1:] * (side - count)).round()
        ends += torch.arange(1, count + 1, device=ends.device)
        half = ends.diff(prepend=torch.zeros_like(ends[:, :1])) / 2
        order = draws.at("order").uniform(count).argsort(1)
        new_ends = 2 * half.gather(1, order).cumsum(1)
        position = torch.arange(side, device=ends.device) + 0.5
        slot = (position[:, None] > new_ends[:, None]).sum(2)
        strip = order.gather(1, slot)
        half = half.gather(1, strip)
        return strip, position - new_ends.gather(1, slot) + half, ends.gather(1, strip) - half, half
