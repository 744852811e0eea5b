"""The Structure Invariant Attack."""

import functools
import itertools
import math

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Task
from feint.attacks.transfer.loop import MIFGSM, Copies
from feint.core.draws import Draws


class SIA(MIFGSM):
    """MI-FGSM with one of ten changes in each block (Wang et al., ICCV 2023). Twenty passes a step.

    Like the authors' code it works in [0, 1], whatever `origin` is. Departures: each image has
    its own cuts and changes, and the low-pass change never blanks a thin block.
    """

    count: PositiveInt = 20
    blocks: PositiveInt = 3

    def copies(self, z: Tensor, task: Task, draws: Draws) -> Copies:
        for index in range(self.count):
            copy = draws.at(index)
            rows = self._lengths(z.shape[2], copy.at("rows"))
            columns = self._lengths(z.shape[3], copy.at("columns"))
            choices = copy.at("changes").uniform(self.blocks, self.blocks, 2 + z.shape[1]).tolist()
            noise = 16 / 255 * copy.at("noise").signed(*z.shape[1:])
            images = map(_transformed, z, noise, rows, columns, choices, strict=True)
            yield 1 / self.count, torch.stack(list(images))

    def _lengths(self, side: int, draws: Draws) -> list[list[int]]:
        cuts = draws.uniform(side - 1).argsort(1)[:, : self.blocks - 1].sort(1).values + 1
        return [[b - a for a, b in itertools.pairwise([0, *row, side])] for row in cuts.tolist()]


def _transformed(
    image: Tensor,
    noise: Tensor,
    rows: list[int],
    columns: list[int],
    choices: list[list[list[float]]],
) -> Tensor:
    strips = []
    for strip, extra, chosen in zip(
        image.split(rows, 1), noise.split(rows, 1), choices, strict=False
    ):
        # A tiny image has fewer blocks than there are choices.
        blocks = zip(strip.split(columns, 2), extra.split(columns, 2), chosen, strict=False)
        strips.append(torch.cat([_changed(*block) for block in blocks], 2))
    return torch.cat(strips, 1)


def _changed(block: Tensor, noise: Tensor, choice: list[float]) -> Tensor:
    kind, amount, *channels = choice
    height, width = block.shape[1:]
    match int(10 * kind):
        case 0:
            return block.roll(int(amount * height), 1)
        case 1:
            return block.roll(int(amount * width), 2)
        case 2:
            return block.flip(1)
        case 3:
            return block.flip(2)
        case 4:
            return block.flip(1, 2)
        case 5:
            return block * amount
        case 6:
            return (block + noise).clamp(0, 1)
        case 7:
            size = int(0.8 * height) + 1, int(0.8 * width) + 1
            small = F.interpolate(block[None], size, mode="bilinear")
            return F.interpolate(small, (height, width), mode="bilinear")[0]
        case 8:
            return _low_pass(height, block.device) @ block @ _low_pass(width, block.device)
        case _:
            return block * (block.new_tensor(channels).view(-1, 1, 1) >= 0.1) / 0.9


@functools.lru_cache(maxsize=512)
def _low_pass(side: int, device: torch.device) -> Tensor:
    """The projection onto the lowest 60% of a side's DCT frequencies."""
    frequencies = torch.arange(side - int(0.4 * side), device=device)[:, None]
    waves = torch.cos(math.pi * frequencies * (torch.arange(side, device=device) + 0.5) / side)
    basis = F.normalize(waves, dim=1)
    return basis.T @ basis
