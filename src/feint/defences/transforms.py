"""Defences that change the image by a fixed rule, and need no weights."""

import io

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from feint.core.settings import Amount
from feint.core.threat import to_levels
from feint.defences.base import Defence, need_channels, noise_like


class BitDepth(Defence):
    """Keep fewer bits of each value (Xu et al., NDSS 2018)."""

    bits: int = Field(5, ge=1, le=8)
    """Bits, not levels: 5 leaves 32 levels."""

    def pixels(self, x: Tensor, generator: torch.Generator) -> Tensor:
        steps = 2**self.bits - 1
        return (x * steps).round_().div_(steps)


class JPEG(Defence):
    """Compress as JPEG and decode again (Guo et al., ICLR 2018).

    The codec is Pillow's, with 4:2:0 chroma subsampling.
    """

    quality: int = Field(75, ge=1, le=100)

    def check(self, shape: torch.Size) -> None:
        need_channels(shape, 1, 3)

    def pixels(self, x: Tensor, generator: torch.Generator) -> Tensor:
        images = to_levels(x).byte().permute(0, 2, 3, 1).contiguous().cpu()
        for image in images.squeeze(3).numpy():
            file = io.BytesIO()
            Image.fromarray(image).save(file, "JPEG", quality=self.quality, subsampling="4:2:0")
            image[:] = np.asarray(Image.open(file, formats=["JPEG"]))
        return images.to(x.device).permute(0, 3, 1, 2) / 255


class ResizePad(Defence):
    """Enlarge by a random amount, and pad at a random place (Xie et al., ICLR 2018).

    One draw an image: nearest-neighbour resizing onto a mid-grey canvas. The paper's model takes
    the canvas as it is; here it is resized back, so that models of a fixed size work too.
    """

    canvas: Amount = Field(331 / 299, gt=1, le=4)
    """The canvas's side over the image's."""

    @property
    def random(self) -> bool:
        return True

    def pixels(self, x: Tensor, generator: torch.Generator) -> Tensor:
        growth, *places = torch.rand(3, len(x), 1, generator=generator).to(x.device)
        rows, columns = (
            self._sources(side, growth, place)
            for side, place in zip(x.shape[2:], places, strict=True)
        )
        framed = F.pad(x, (1, 1, 1, 1), value=0.5)
        sources = (rows[:, :, None] * framed.shape[3] + columns[:, None]).flatten(1)
        canvas = framed.flatten(2).gather(2, sources[:, None].expand(-1, x.shape[1], -1))
        canvas = canvas.unflatten(2, (rows.shape[1], columns.shape[1]))
        return F.interpolate(canvas, x.shape[2:], mode="bilinear", antialias=True).clamp(0, 1)

    def imitated(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return self.pixels(x, generator)

    def _sources(self, side: int, growth: Tensor, place: Tensor) -> Tensor:
        """[N, canvas]: the line that each line of the canvas copies, from a grey-framed image."""
        canvas = max(side + 1, round(side * self.canvas))
        size = side + (growth * (canvas - side)).long()
        start = (place * (canvas - size + 1)).long()
        lines = (torch.arange(canvas, device=size.device) - start) * side // size
        return lines.clamp(-1, side) + 1


class Noise(Defence):
    """Add fresh Gaussian noise to every query (Qin et al., NeurIPS 2021)."""

    sigma: Amount = Field(0.02, lt=1)
    """The standard deviation, for pixels in [0, 1]."""

    @property
    def random(self) -> bool:
        return True

    def pixels(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return noise_like(x, generator).mul_(self.sigma).add_(x).clamp_(0, 1)
