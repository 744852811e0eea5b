"""Images that Python objects hold: tensors, arrays, lists and datasets."""

import functools
from collections.abc import Mapping, Sequence, Set, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from feint.core.errors import Refusal, describe
from feint.data.columns import Columns, as_label
from feint.data.images import ImageSet, Item, Label, from_deep, from_picture, read_file


def _to_bytes(image: Any) -> Tensor:
    """One image in either layout as uint8 [C, H, W]."""
    if isinstance(image, Image.Image):
        image = from_deep(image) if image.mode.startswith(("I", "F")) else image
        return from_picture(image if image.mode == "L" else image.convert("RGB"))
    pixels = image.detach().cpu() if isinstance(image, Tensor) else _from_array(np.array(image))
    if pixels.dim() == 2:
        pixels = pixels[None]
    if pixels.dim() == 3 and len(pixels) not in (1, 3):
        pixels = pixels.permute(2, 0, 1)
    if pixels.dim() != 3 or len(pixels) not in (1, 3) or not pixels.numel():
        raise Refusal(
            f"an image has shape {list(np.shape(image))}: give a batch as [N, C, H, W] or "
            "[N, H, W, C], with 1 or 3 channels"
        )
    if pixels.dtype == torch.uint8:
        return pixels.clone(memory_format=torch.contiguous_format)
    scale = 255 if pixels.is_floating_point() else 1
    pixels = pixels.float()
    low, high = (end.item() for end in pixels.aminmax())
    if not -0.01 <= low * scale <= high * scale <= 255.01:
        raise Refusal(
            f"pixels range from {low:.3g} to {high:.3g}: give floats in [0, 1] or uint8. Divide "
            "0-255 floats by 255, and move normalisation into the model or its mean and std"
        )
    return (pixels * scale).round().to(torch.uint8).contiguous()


def _from_array(array: np.ndarray) -> Tensor:
    if array.dtype.kind not in "buif":
        raise Refusal(f"an image is of type {array.dtype}: give arrays, tensors, pictures or paths")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _split(element: Any, columns: Columns) -> tuple[Any, Any]:
    """An element's image, and its label if it has one."""
    if isinstance(element, Mapping):
        keys = list(element)
        label = columns.find("label", keys, "label", "labels", "fine_label")
        return element[columns.find("file", keys, "image", "img", "file")], element.get(label)
    # A list is an image's own rows, unless its first part is an image and its second is none.
    listed = isinstance(element, list) and len(element) == 2 and not np.ndim(element[1])
    return (element[0], element[1]) if isinstance(element, tuple) or listed else (element, None)


def from_sequence(images: Any, source: str, columns: Columns | None = None) -> ImageSet:
    """A batch, a list or a dataset, whose elements are images, (image, label) pairs or records."""
    columns = columns or Columns()
    if getattr(images, "ndim", 0) == 3 and {len(images), images.shape[-1]} & {1, 3}:
        raise Refusal(
            f"shape {list(images.shape)} could be one image or a batch of grey ones: "
            "give [N, C, H, W]"
        )

    def fetch(index: int) -> tuple[Any, Any]:
        try:
            element = images[index]
        except OSError, Refusal:
            raise
        except Exception as error:
            raise Refusal(f"{source} failed to give image {index}: {describe(error)}") from error
        return _split(element, columns)

    def read(index: int) -> bytes | Tensor:
        image, _ = fetch(index)
        return read_file(image) if isinstance(image, str | Path) else _to_bytes(image)

    def label(index: int) -> Label:
        try:
            return as_label(fetch(index)[1])
        except OSError:
            return None  # Its file is damaged, and it gets an error row.

    labels = _listed_labels(images) or map(label, range(len(images)))
    items = [Item(f"{i:05d}", functools.partial(read, i), one) for i, one in enumerate(labels)]
    return ImageSet(items, source, _class_names(images, columns))


def _listed_labels(images: Any) -> list[Label] | None:
    """The labels, where they can be had without decoding every image."""
    if isinstance(images, Subset):
        whole = _listed_labels(images.dataset)
        return whole and [whole[index] for index in images.indices]
    if getattr(images, "ndim", 0) > 1 and hasattr(images, "dtype"):
        return [None] * len(images)
    reader = type(images).__getitem__
    stock = getattr(reader, "__qualname__", "").split(".")[0] in (
        "DatasetFolder",
        "CIFAR10",
        "MNIST",
    )
    if stock and reader.__module__.startswith("torchvision.") and not images.target_transform:
        rows = getattr(images, "samples", None)
        return [as_label(one) for one in (images.targets if rows is None else (r[1] for r in rows))]
    return None


def _class_names(images: Any, columns: Columns) -> Sequence[str] | None:
    if isinstance(images, Subset):
        return _class_names(images.dataset, columns)
    if isinstance(features := getattr(images, "features", None), Mapping):
        column = columns.find("label", list(features), "label", "labels", "fine_label")
        return getattr(features.get(column), "names", None)
    names = getattr(images, "classes", None)
    # Labels that were transformed no longer count through these names.
    if not isinstance(names, list | tuple) or getattr(images, "target_transform", None):
        return None
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in names]


def with_column(images: ImageSet, role: str, values: Any) -> ImageSet:
    """Set each image's `label` or `target`."""
    if values is None:
        return images
    if isinstance(values, Mapping | Set) or not getattr(values, "ndim", isinstance(values, Sized)):
        raise Refusal(f"{role}s are a {type(values).__name__}: give a list with one for each image")
    if len(values) != len(images.items):
        raise Refusal(f"{len(values)} {role}s for {len(images.items)} images: give one for each")
    changes: list[dict[str, Any]] = [{role: as_label(value)} for value in values]
    items = [replace(item, **change) for item, change in zip(images.items, changes, strict=True)]
    return replace(images, items=items)
