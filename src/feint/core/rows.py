"""Batches with one row per image, and the small tensor helpers that go with them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """View [N] values so that they broadcast against `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """The rows of `chosen` where the [N] mask holds, and of `other` elsewhere."""
    return torch.where(per_row(mask, chosen), chosen, other)


def length(batch: Tensor) -> Tensor:
    """Each row's L2 norm, shaped to broadcast and never zero."""
    return per_row(batch.flatten(1).norm(dim=1).clamp(min=1e-20), batch)


def unit(batch: Tensor) -> Tensor:
    """Each row scaled to a root mean square of 1. A row of zeros stays so."""
    return batch / length(batch) * batch.shape[1:].numel() ** 0.5


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor | Rows):
        return change(value)
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    return value


@dataclasses.dataclass
class Rows:
    """A dataclass whose tensors, and lists of tensors, all have one row per image.

    Indexing selects rows in all of them. Fields of other types are shared by the rows.
    """

    def __getitem__(self, rows: Tensor | slice) -> Self:
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]  # Once, where a mask would be searched for each field.
        return self._each(lambda value: value[rows])

    def cpu(self) -> Self:
        """For reading row by row, which on a GPU would wait for it every time."""
        return self._each(lambda value: value.cpu())

    def _each(self, change: Callable[[Any], Any]) -> Self:
        fields = (field.name for field in dataclasses.fields(self))
        return type(self)(**{name: _changed(getattr(self, name), change) for name in fields})


def spans(count: int, size: int) -> Iterator[slice]:
    """Slices of at most `size` that cover `count` rows."""
    return (slice(start, start + size) for start in range(0, count, size))


def batch_for(image: torch.Size, device: torch.device) -> int:
    """Images to a model call: about what a CPU's cache holds, and more on an accelerator."""
    pixels = 400_000 if device.type == "cpu" else 128 * 224 * 224
    return max(1, min(64 if device.type == "cpu" else 1024, pixels // image[-2:].numel()))


def is_large(images: Tensor | torch.Size) -> bool:
    """Which of the two sets of defaults applies: ImageNet's, or CIFAR's."""
    return min((images.shape if isinstance(images, Tensor) else images)[-2:]) > 64
