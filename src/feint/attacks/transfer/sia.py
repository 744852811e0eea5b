"""The Structure Invariant Attack."""

import functools
import itertools
import math
import random

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Task
from feint.attacks.transfer.loop import MIFGSM, Copies
from feint.core.draws import Draws


class SIA(MIFGSM):
    """MI-FGSM with one of ten changes in each block (Wang et al., ICCV 2023). Twenty passes a step.

    Like the authors' code it works in [0, 1], whatever `origin` is, and all images get the same
    cuts and changes. Departure: the low-pass change never blanks a thin block.
    """

    count: PositiveInt = 20
    blocks: PositiveInt = 3

    def copies(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        for index in range(self.count):
            yield 1 / self.count, self._transformed(z, draws.at(index))

    def _transformed(self, z: Tensor, draws: Draws) -> Tensor:
        dice, strips = draws.shared(), []
        heights, widths = (self._lengths(side, dice) for side in z.shape[2:])
        for row, strip in enumerate(z.split(heights, 2)):
            blocks = [
                _changed(block, dice.randrange(10), dice.random(), draws.at(row, column))
                for column, block in enumerate(strip.split(widths, 3))
            ]
            strips.append(torch.cat(blocks, 3))
        return torch.cat(strips, 2)

    def _lengths(self, side: int, dice: random.Random) -> list[int]:
        cuts = sorted(dice.sample(range(1, side), min(self.blocks, side) - 1))
        return [b - a for a, b in itertools.pairwise([0, *cuts, side])]


def _changed(block: Tensor, kind: int, amount: float, draws: Draws) -> Tensor:
    channels, height, width = block.shape[1:]
    match kind:
        case 0:
            return block.roll(int(amount * height), 2)
        case 1:
            return block.roll(int(amount * width), 3)
        case 2:
            return block.flip(2)
        case 3:
            return block.flip(3)
        case 4:
            return block.flip(2, 3)
        case 5:
            return block * amount
        case 6:
            return (block + 16 / 255 * draws.signed(channels, height, width)).clamp(0, 1)
        case 7:
            size = int(0.8 * height) + 1, int(0.8 * width) + 1
            small = F.interpolate(block, size, mode="bilinear")
            return F.interpolate(small, (height, width), mode="bilinear")
        case 8:
            return _low_pass(height, block.device) @ block @ _low_pass(width, block.device)
        case _:
            return block * (draws.uniform(channels, 1, 1) >= 0.1) / 0.9


@functools.lru_cache(maxsize=512)
def _low_pass(side: int, device: torch.device) -> Tensor:
    """The projection onto the lowest 60% of a side's DCT frequencies."""
    frequencies = torch.arange(side - int(0.4 * side), device=device)[:, None]
    waves = torch.cos(math.pi * frequencies * (torch.arange(side, device=device) + 0.5) / side)
    basis = F.normalize(waves, dim=1)
    return basis.T @ basis
