"""A set of images: names and labels up front, pixels only when they are needed."""

import io
import stat
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from feint.core.errors import Refusal
from feint.core.files import fingerprint

Label = int | str | None
Size = tuple[int, int]

MAX_PIXELS = 120_000_000
"""Of an image that is decoded. The largest phone photographs have 108 million."""
MAX_ATTACKED_PIXELS = 4096 * 4096
"""Of an image at the size at which it is attacked, of which an attack holds many float copies."""
MAX_FILE_BYTES = 2**30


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
            _check_attackable(*(size or content.shape[1:]))
            if size in (None, content.shape[1:]) and channels in (None, len(content)):
                return content
            image = to_picture(content)
        else:
            image = _open(content)
            _check_attackable(*(size or image.size[::-1]))
            image = as_shown(image)
        if channels not in (None, len(image.getbands())):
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
    folders: Mapping[Label, str] = field(default_factory=dict)
    """The class folder that each label was read from, as it is spelled: 7 may be "007"."""
    notes: Sequence[str] = ()
    """What the user should know about how the images were read."""

    def cut(self, skip: int = 0, limit: int | None = None) -> ImageSet:
        items = self.items[skip:][:limit]
        if not items:
            raise Refusal(f"{self.source} has {len(self.items)} images: --skip {skip} leaves none")
        return replace(self, items=items)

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


def read_file(path: Path | str) -> bytes:
    path = Path(path)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"'{path}' is not a file")
    if status.st_size > MAX_FILE_BYTES:
        raise OSError(f"the file has {status.st_size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    return path.read_bytes()


def check_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise Refusal(f"an image has {count:,} pixels, and the limit is {MAX_PIXELS:,}: shrink it")


def _check_attackable(height: int, width: int) -> None:
    if height * width > MAX_ATTACKED_PIXELS:
        raise Refusal(
            f"{height}×{width} is past the limit of {MAX_ATTACKED_PIXELS:,} pixels for an attacked "
            "image: give the size that the model works at with --size"
        )


def _is_grey(content: bytes | Tensor | None) -> bool:
    if isinstance(content, Tensor):
        return len(content) == 1
    try:
        return Image.getmodebase(_open(content or b"").mode) == "L"
    except Exception:  # Decoders raise many kinds on a damaged file.
        return True  # It gets an error row, and has no say here.


def _open(content: bytes) -> Image.Image:
    """Reads the header alone, so that a file past the limit costs nothing."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        kind = "empty" if not content else "damaged, or not JPEG, PNG, WebP, BMP or TIFF"
        raise OSError(f"the file is {kind}") from None
    except Image.DecompressionBombError:
        raise Refusal(f"an image is past the limit of {MAX_PIXELS:,} pixels: shrink it") from None
    if image.format == "EPS":
        raise OSError("the file is PostScript, which would be run as a program")
    check_pixels(image.width * image.height)
    return image


def decode(content: bytes) -> Image.Image:
    return as_shown(_open(content))


def as_shown(image: Image.Image) -> Image.Image:
    """An opened file as a viewer shows it: upright, 8 bits deep, grey or RGB, over white."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        return from_deep(image)
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def from_deep(image: Image.Image) -> Image.Image:
    """16-bit grey as 8-bit. Pillow's own conversion would turn nearly all of it white."""
    if image.mode == "F":
        raise Refusal("floating-point image files have no fixed range: save it with 8 or 16 bits")
    return Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))


def from_picture(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()


def to_picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.cpu().permute(1, 2, 0).squeeze(2).numpy())


def to_png(pixels: Tensor) -> bytes:
    """Photographs and noise hardly repeat, so a search for repeats would only cost time."""
    buffer = io.BytesIO()
    to_picture(pixels).save(buffer, "PNG", compress_type=zlib.Z_HUFFMAN_ONLY)
    return buffer.getvalue()
