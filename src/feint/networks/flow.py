"""CG-Attack's conditional Glow (Feng et al., CVPR 2022), for images of any size.

It maps a standard normal latent to a field of the image's shape, from which the perturbation is
made. Only that direction is written, since training samples and never evaluates given data.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from feint.networks.base import Network

Context = Sequence[Tensor]
"""What the flow has read from the images: a map for each of its three levels, coarsest first."""

_WHOLE_UP_TO, _FREQUENCIES = 64, 32
"""Along a side longer than the first, only the second's number of DCT frequencies is generated."""


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: PositiveInt = 3
    width: PositiveInt = 32
    depth: PositiveInt = 2


def _silent(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _affine(values: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Scaled and shifted values, and the [N] log-determinants."""
    shift, raw = parameters.chunk(2, 1)
    log_scale = raw.tanh().expand_as(values)
    return values * log_scale.exp() + shift, log_scale.sum((1, 2, 3))


class _Step(nn.Module):
    """An affine coupling, an invertible 1×1 convolution and an activation normalisation."""

    rotation: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.reading = nn.Conv2d(channels // 2, width, 3, padding=1)
        self.coupling = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, width, 1),
            nn.ReLU(),
            _silent(nn.Conv2d(width, channels, 3, padding=1)),
        )
        self.register_buffer("rotation", nn.init.orthogonal_(torch.empty(channels, channels)))
        self.log_mixing = nn.Parameter(torch.zeros(channels, channels))
        self.normalisation = _silent(nn.Conv2d(width, 2 * channels, 1))

    def forward(self, h: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        kept, changed = h.chunk(2, 1)
        changed, coupled = _affine(changed, self.coupling(self.reading(kept) + context))
        # An exponential is always invertible, and its log-determinant is the trace.
        mixing = self.log_mixing.matrix_exp() @ self.rotation
        h = F.conv2d(torch.cat([kept, changed], 1), mixing[..., None, None])
        h, normalised = _affine(h, self.normalisation(context.mean((2, 3), keepdim=True)))
        return h, coupled + self.log_mixing.trace() * h.shape[2:].numel() + normalised


class _Reader(nn.Module):
    """A small U-Net, whose maps condition the flow."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
            layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(layer, nn.GroupNorm(1, outputs), nn.ReLU())

        widths = [channels, width, 2 * width, 2 * width]
        self.down = nn.ModuleList(
            nn.Sequential(unit(widths[level], wide, 2), unit(wide, wide))
            for level, wide in enumerate(widths[1:])
        )
        self.up = nn.ModuleList(unit(inputs * width, width) for inputs in (2, 3, 2))

    def forward(self, images: Tensor) -> Context:
        maps = [2 * images - 1]
        context: list[Tensor] = []
        for stage in self.down:
            maps.append(stage(maps[-1]))
        for stage, skip in zip(self.up, reversed(maps), strict=False):
            coarser = [F.interpolate(c, scale_factor=2.0) for c in context[-1:]]
            context.append(stage(torch.cat([skip, *coarser], 1)))
        return context


class Flow(Network):
    """Three levels. Each finer one takes in more latent values, and a 2×2 unsqueeze follows it."""

    kind = "cg-attack"
    architecture: Architecture

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        channels, width = architecture.channels, architecture.width
        self.reader = _Reader(channels, width)
        self.levels = nn.ModuleList(
            nn.ModuleList(_Step(wide * channels, width) for _ in range(architecture.depth))
            for wide in (16, 8, 4)
        )
        self.priors = nn.ModuleList(
            _silent(nn.Conv2d(width + known * channels, 2 * new * channels, 3, padding=1))
            for known, new in ((0, 16), (4, 4), (2, 2))
        )

    def context(self, images: Tensor) -> Context:
        grid = _grid(images.shape)
        small = F.interpolate(images, grid, mode="bilinear", antialias=True)
        padded = F.pad(small, (0, -grid[1] % 8, 0, -grid[0] % 8), value=0.5)
        return self.reader(padded.contiguous(memory_format=torch.channels_last))

    def latent_size(self, context: Context) -> int:
        """The first quarter of the latent is the top level's."""
        return 64 * self.architecture.channels * context[0].shape[2:].numel()

    def forward(self, latent: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The field for [N, latent_size] values, and the [N] log-determinants of the map to it."""
        quarter, volume = latent.shape[1] // 4, latent.new_zeros(len(latent))
        parts = latent.split([quarter, quarter, 2 * quarter], 1)
        known: list[Tensor] = []
        for part, prior, steps, seen in zip(parts, self.priors, self.levels, context, strict=True):
            new = part.unflatten(1, (-1, *seen.shape[2:]))
            new, change = _affine(new, prior(torch.cat([seen, *known], 1)))
            h, volume = torch.cat([*known, new], 1), volume + change
            for step in steps:  # type: ignore[attr-defined]
                h, change = step(h, seen)
                volume = volume + change
            known = [F.pixel_shuffle(h, 2)]
        return known[0], volume


def enlarged(field: Tensor, shape: Sequence[int]) -> Tensor:
    """The field at the images' size: the one with the same low DCT frequencies, and no others."""
    (rows, columns), (height, width) = _grid(shape), shape[-2:]
    field = field[..., :rows, :columns]
    if rows < height:
        field = _cosines(rows, height, field).T @ _cosines(rows, rows, field) @ field
    if columns < width:
        field = field @ (_cosines(columns, columns, field).T @ _cosines(columns, width, field))
    return field * math.sqrt(height * width / (rows * columns))


def _grid(shape: Sequence[int]) -> list[int]:
    return [side if side <= _WHOLE_UP_TO else _FREQUENCIES for side in shape[-2:]]


def _cosines(count: int, side: int, like: Tensor) -> Tensor:
    """[count, side]: the first vectors of the orthonormal DCT-II basis."""
    frequencies, places = (torch.arange(n, device=like.device) for n in (count, side))
    basis = torch.cos(math.pi / side * frequencies[:, None] * (places + 0.5))
    return F.normalize(basis, dim=1)
