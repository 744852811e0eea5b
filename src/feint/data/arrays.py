"""Images that are already in memory: tensors, arrays, npz files and datasets."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.errors import Refusal
from feint.data.images import ImageSet, Item, Label, from_picture


def as_label(value: Any) -> Label:
    """A cell or an element as an index, a name, or nothing."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if np.prod(value.shape) != 1:
            raise Refusal("each label must be one class index or name: take the argmax of one-hot")
        value = value.item()
    text = "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()
    whole = text.removesuffix(".0")
    return int(whole) if whole.removeprefix("-").isdecimal() else text or None


def _to_bytes(image: Any) -> Tensor:
    """One image in either layout as uint8 [C, H, W]."""
    if isinstance(image, Image.Image):
        return from_picture(image if image.mode == "L" else image.convert("RGB"))
    pixels = image.detach().cpu() if isinstance(image, Tensor) else torch.tensor(np.array(image))
    if pixels.dim() == 2:
        pixels = pixels[None]
    if pixels.dim() == 3 and len(pixels) not in (1, 3):
        pixels = pixels.permute(2, 0, 1)
    if pixels.dim() != 3 or len(pixels) not in (1, 3) or not pixels.numel():
        raise Refusal(
            f"an image has shape {list(np.shape(image))}: give a batch as [N, C, H, W] or "
            "[N, H, W, C], with 1 or 3 channels"
        )
    scale = 255 if pixels.is_floating_point() else 1
    low, high = pixels.min().item(), pixels.max().item()
    if not -0.01 <= low * scale <= high * scale <= 255.01:
        raise Refusal(
            f"pixels range from {low:.3g} to {high:.3g}: give floats in [0, 1] or uint8. Divide "
            "0-255 floats by 255, and move normalisation into the model or its mean and std"
        )
    return (pixels.float() * scale).round().to(torch.uint8).contiguous()


def from_sequence(images: Sequence[Any], source: str) -> ImageSet:
    """A batch, a list or a dataset, whose elements are images or (image, label) pairs."""
    if getattr(images, "ndim", 0) == 3 and {len(images), np.shape(images)[-1]} & {1, 3}:
        raise Refusal(
            f"shape {list(np.shape(images))} could be one image or a batch of grey ones: "
            "give [N, C, H, W]"
        )

    def read(index: int) -> Tensor:
        element = images[index]
        return _to_bytes(element[0] if isinstance(element, tuple) else element)

    items = []
    for index in range(len(images)):
        element = images[index]
        label = as_label(element[1]) if isinstance(element, tuple) else None
        items.append(Item(f"{index:05d}", functools.partial(read, index), label))
    return ImageSet(items, source, getattr(images, "classes", None))


def read_npz(path: Path) -> tuple[ImageSet, dict[str, Any]]:
    """The images, and the file's `label` and `target` columns."""
    with np.load(path) as archive:
        arrays = {key.lower(): archive[key] for key in archive}

    def first(*keys: str) -> Any:
        return next((arrays[key] for key in keys if key in arrays), None)

    images = first("images", "image", "x", "arr_0")
    if images is None:
        raise Refusal(f"{path} holds {', '.join(arrays)}: save them as `images` and `labels`")
    columns = {
        "label": first("labels", "label", "y", "arr_1"),
        "target": first("targets", "target"),
    }
    return from_sequence(images, str(path)), columns
