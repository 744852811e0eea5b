"""A set of images: names and labels up front, pixels only when they are needed."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from feint.core.errors import Refusal
from feint.core.files import fingerprint

Label = int | str | None
Size = tuple[int, int]


@dataclass(frozen=True)
class Item:
    name: str
    read: Callable[[], bytes | Tensor]
    """An encoded file, or uint8 [C, H, W] pixels."""
    label: Label = None
    target: Label = None

    def pixels(self, size: Size | None, channels: int | None) -> Tensor:
        """uint8 [C, H, W]. To reach `size`, the image is scaled to cover it and centre-cropped."""
        content = self.read()
        if isinstance(content, Tensor):
            if size in (None, content.shape[1:]) and channels in (None, len(content)):
                return content
            image = to_picture(content)
        else:
            image = decode(content)
        if channels:
            image = image.convert("L" if channels == 1 else "RGB")
        if size and image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
        return from_picture(image)

    def content(self) -> bytes | Tensor | None:
        """What `read` gives, or None for a file that cannot be read."""
        try:
            return self.read()
        except OSError:
            return None


@dataclass(frozen=True)
class ImageSet:
    items: Sequence[Item]
    source: str
    class_names: Sequence[str] | None = None
    """Names for integer labels, where the file has them."""

    def cut(self, skip: int = 0, limit: int | None = None) -> "ImageSet":
        items = self.items[skip:][:limit]
        if not items:
            raise Refusal(f"{self.source} has {len(self.items)} images: --skip {skip} leaves none")
        return ImageSet(items, self.source, self.class_names)

    def channels(self) -> int:
        """1 if every image is grey. Among colour images, grey ones are read as colour."""
        return 1 if all(_is_grey(item.content()) for item in self.items) else 3

    def record(self) -> dict[str, Any]:
        def parts() -> Iterator[object]:
            for item in self.items:
                yield from (item.name, item.label, item.target, item.content())

        return {
            "source": self.source,
            "count": len(self.items),
            "fingerprint": fingerprint(parts()),
        }


def _is_grey(content: bytes | Tensor | None) -> bool:
    if isinstance(content, Tensor):
        return len(content) == 1
    try:
        return Image.getmodebase(Image.open(io.BytesIO(content or b"")).mode) == "L"
    except (OSError, Image.DecompressionBombError):
        return True  # It gets an error row, and has no say here.


def decode(content: bytes) -> Image.Image:
    """A file as a viewer shows it: upright, 8 bits deep, grey or RGB, over white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode == "F":
        raise Refusal("floating-point image files have no fixed range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def from_picture(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()


def to_picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.cpu().permute(1, 2, 0).squeeze(2).numpy())


def to_png(pixels: Tensor) -> bytes:
    buffer = io.BytesIO()
    to_picture(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
