"""DifAttack's autoencoder (Liu et al., AAAI 2024), for images of any size.

Images go in and come out in [0, 1]; the paper's [-1, 1] scale stays inside. In the comments,
G(a, v) is the image decoded from the adversarial feature of `a` and the visual feature of `v`.
"""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from feint.networks.base import Network

Features = Sequence[Tensor]
"""One map for each encoder level that has a decouple-fusion block, finest first."""

_TAPPED_LEVELS = (0, 1, 2, 4, 5)


class Architecture(BaseModel):
    """What it takes to rebuild the network around stored weights."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: PositiveInt = 3
    width: PositiveInt = 32
    df: bool = True
    cancel: bool = False


class DecoupleFusion(nn.Module):
    """Eq. 1: M(A(z_a) || V(z_v)), three linear 1x1 convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.adversarial = nn.Conv2d(width, width, 1)
        self.visual = nn.Conv2d(width, width, 1)
        self.fusion = nn.Conv2d(2 * width, width, 1)

    def forward(self, adversarial: Tensor, visual: Tensor) -> Tensor:
        return self.fusion(torch.cat([self.adversarial(adversarial), self.visual(visual)], 1))

    def folded(self) -> nn.Conv2d:
        """The one convolution F for which DF(a, v) = DF(0, v) + F(a)."""
        width = self.adversarial.out_channels
        layer = copy.deepcopy(self.adversarial)
        product = self.fusion.weight[:, :width].flatten(1) @ layer.weight.flatten(1)
        layer.weight, layer.bias = nn.Parameter(product[..., None, None]), None
        return layer


class HalfSplit(nn.Module):
    """The paper's ablation without DF: a fixed random half of the channels is adversarial."""

    chosen: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("chosen", (torch.randperm(width) < width // 2).view(-1, 1, 1))

    def forward(self, adversarial: Tensor, visual: Tensor | None = None) -> Tensor:
        return torch.where(self.chosen, adversarial, 0 if visual is None else visual)

    def folded(self) -> Self:
        return self


def _stage(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(True))


class Autoencoder(Network):
    """Six stride-2 levels, a block at five of them, and a decoder with skip connections."""

    kind = "difattack"
    architecture: Architecture

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        w = architecture.width
        widths = [architecture.channels, w, 2 * w, 4 * w, 8 * w, 16 * w, 16 * w]
        self.encoder = nn.ModuleList(
            _stage(nn.Conv2d(widths[level], widths[level + 1], 3, 2, 1)) for level in range(6)
        )
        block = DecoupleFusion if architecture.df else HalfSplit
        self.blocks = nn.ModuleList(block(widths[level + 1]) for level in _TAPPED_LEVELS)
        self.decoder = nn.ModuleList(
            _stage(nn.ConvTranspose2d(inputs * w, outputs * w, stride + 1, stride, 1, 1))
            for inputs, outputs, stride in (
                (16, 8, 2),
                (24, 8, 4),
                (12, 4, 2),
                (6, 2, 2),
                (3, 1, 2),
            )
        )
        self.output = nn.Conv2d(w, architecture.channels, 3, 1, 1)

    def encode(self, images: Tensor) -> Features:
        x = (2 * images - 1).contiguous(memory_format=torch.channels_last)
        levels = []
        for stage in self.encoder:
            # oneDNN's bfloat16 weight gradient is garbage for a map one pixel wide. A column of
            # zeros avoids that, and is what the convolution's own padding would have put there.
            x = stage(F.pad(x, (0, 1)) if x.shape[-1] == 1 else x)
            levels.append(x)
        return [levels[level] for level in _TAPPED_LEVELS]

    def fuse(self, adversarial: Features, visual: Features) -> Features:
        return [block(a, v) for block, a, v in zip(self.blocks, adversarial, visual, strict=True)]

    def decode(self, fused: Features, size: Sequence[int]) -> Tensor:
        # Upsampling overshoots wherever a side was odd, so each stage is cropped to its skip.
        x = fused[-1]
        for stage, skip in zip(self.decoder, reversed(fused[:-1]), strict=False):
            x = torch.cat([stage(x)[..., : skip.shape[-2], : skip.shape[-1]], skip], 1)
        x = self.decoder[-1](x)[..., : size[-2], : size[-1]]
        return (self.output(x).float().tanh() + 1) / 2


class FoldedAutoencoder(nn.Module):
    """A trained autoencoder arranged for the attack, where the visual side never changes.

    Batch normalisation is folded into the convolutions. Each block becomes one convolution of
    the adversarial side plus a term that `visual` computes once per image.
    """

    def __init__(self, trained: Autoencoder) -> None:
        super().__init__()
        self.network = copy.deepcopy(trained).eval()
        for stage in (*self.network.encoder, *self.network.decoder):
            assert isinstance(stage, nn.Sequential)
            transposed = isinstance(stage[0], nn.ConvTranspose2d)
            stage[0] = fuse_conv_bn_eval(stage[0], stage[1], transposed)  # type: ignore[type-var,arg-type]
            del stage[1]
        self.folded = nn.ModuleList(block.folded() for block in self.network.blocks)  # type: ignore[operator]
        self.requires_grad_(False)

    def visual(self, images: Tensor) -> tuple[Features, Tensor]:
        """Each block's visual term, and the offset that is added to every decoded image.

        With `cancel` the offset is v - G(v, v), the network's own reconstruction error.
        """
        latent = self.network.encode(images)
        terms = self.network.fuse([torch.zeros_like(z) for z in latent], latent)
        offset = torch.zeros_like(images)
        if self.network.architecture.cancel:
            offset = images - self(images[:, None], terms, offset)[:, 0]
        return terms, offset

    def forward(self, sources: Tensor, visual: Features, offset: Tensor) -> Tensor:
        """G(source, v) for [N, T, C, H, W] sources, given `visual` of the N images v."""
        shape = sources.shape[:2]
        latent = self.network.encode(sources.flatten(0, 1))
        fused = [
            (fold(z).unflatten(0, shape) + term[:, None]).flatten(0, 1)
            for fold, z, term in zip(self.folded, latent, visual, strict=True)
        ]
        return self.network.decode(fused, sources.shape).unflatten(0, shape) + offset[:, None]
