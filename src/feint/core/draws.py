"""Keyed randomness: a draw depends on the seed, the image, the attack, the step and the site.

It never depends on an image's neighbours in the batch, nor on any global generator.
"""

import hashlib
import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from feint.core.rows import Rows

_ODD = 0x2545F4914F6CDD1D
_DENSE = 512
"""From this many values a row, a CPU generator for each row is faster than hashing each value."""


def key_of(*parts: object) -> int:
    """A signed 64-bit hash that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _shift(values: Tensor, bits: int) -> Tensor:
    """A logical right shift, where torch's own copies the sign."""
    return (values >> bits) & ((1 << (64 - bits)) - 1)


def splitmix(keys: Tensor, count: int) -> Tensor:
    """[N, count]: the first outputs of SplitMix64 from each key."""
    x = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * (
        0x9E3779B97F4A7C15 - 2**64
    )
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift(x, 31)


@dataclass
class Draws(Rows):
    """One random stream per image. A stream always gives the same values: branch with `at`."""

    keys: Tensor
    common: int = 0
    """The key for the seed and the site alone."""

    @classmethod
    def of(cls, seed: int, names: Iterable[object], device: torch.device) -> Self:
        return cls(torch.tensor([key_of(seed, name) for name in names], device=device), seed)

    def at(self, *site: object) -> Draws:
        """An independent stream for a step or a draw site."""
        key = key_of(*site)
        return Draws(self.keys * _ODD + key, (self.common * _ODD + key) % 2**64)

    def shared(self) -> random.Random:
        """For choices that are the same for all images, and so can be made in Python."""
        return random.Random(self.common)

    def uniform(self, *shape: int) -> Tensor:
        """[N, *shape] in [0, 1)."""
        if self._dense(shape):
            return self._fill(shape, Tensor.uniform_)
        bits = _shift(splitmix(self.keys, math.prod(shape)), 40)
        return (bits.float() / 2**24).view(len(self.keys), *shape)

    def normal(self, *shape: int) -> Tensor:
        if self._dense(shape):
            return self._fill(shape, Tensor.normal_)
        return torch.special.ndtri(self.uniform(*shape).clamp(min=2**-25))

    def signed(self, *shape: int) -> Tensor:
        """Uniform in [-1, 1)."""
        return 2 * self.uniform(*shape) - 1

    def signs(self, *shape: int) -> Tensor:
        return torch.where(self.uniform(*shape) < 0.5, -1.0, 1.0)

    def integers(self, stop: int | Tensor, *shape: int) -> Tensor:
        """Uniform over 0 to `stop` - 1. A tensor `stop` broadcasts against the result."""
        return (self.uniform(*shape) * stop).long()

    def _dense(self, shape: tuple[int, ...]) -> bool:
        return self.keys.device.type == "cpu" and math.prod(shape) >= _DENSE

    def _fill(self, shape: tuple[int, ...], method: Callable[..., Tensor]) -> Tensor:
        values, generator = torch.empty(len(self.keys), *shape), torch.Generator()
        for row, seed in zip(values, splitmix(self.keys, 1)[:, 0].tolist(), strict=True):
            method(row, generator=generator.manual_seed(seed))
        return values
