"""The ball that an adversary must stay in, on the 8-bit pixel grid."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self

import torch
from torch import Tensor

from feint.core.errors import Refusal
from feint.core.rows import length, unit

Norm = Literal["linf", "l2"]


def to_levels(pixels: Tensor) -> Tensor:
    """Pixels in [0, 1] as whole grey levels from 0 to 255, still floats."""
    return (pixels * 255).round_().clamp_(0, 255)


@dataclass(frozen=True)
class Threat:
    """A radius around the clean image, for pixels in [0, 1]."""

    eps: float
    norm: Norm = "linf"

    @classmethod
    def parse(cls, eps: float | str | None, norm: str = "linf") -> Self:
        """Read a radius such as 0.03 or "8/255", and refuse ones that cannot be meant."""
        if norm not in ("linf", "l2"):
            raise Refusal(f"unknown norm '{norm}': use linf or l2")
        if eps is None and norm == "l2":
            raise Refusal("the l2 norm needs its own --eps: 0.5 is usual at 32 px, and 5 at 224 px")
        eps = "8/255" if eps is None else eps
        try:
            numerator, _, denominator = str(eps).partition("/")
            radius = float(Fraction(numerator) / Fraction(denominator or 1))
        except ValueError, ZeroDivisionError:
            raise Refusal(f"eps '{eps}' is not a number: write it as 0.03 or 8/255") from None
        if radius < 0:
            raise Refusal(f"eps {eps} is negative: give a radius such as 8/255")
        if norm == "linf" and radius >= 1:
            raise Refusal(
                f"eps {eps} lets every pixel take any value, since pixels lie in [0, 1]: "
                f"did you mean {radius:g}/255?"
            )
        threat = cls(radius, "linf" if norm == "linf" else "l2")
        if radius > 0 and threat.levels < 1:
            raise Refusal(
                f"eps {eps} is less than one grey level, so no 8-bit image could change: "
                "use at least 1/255"
            )
        return threat

    @property
    def levels(self) -> float:
        """The radius in grey levels. The slack keeps 8/255 from reading as 7.999999."""
        levels = self.eps * 255
        return math.floor(levels + 1e-5) if self.norm == "linf" else levels + 1e-9

    def per_value(self, images: Tensor) -> float:
        """How far each value moves when the whole radius is spread evenly."""
        return self.levels / 255 / (1 if self.norm == "linf" else images.shape[1:].numel() ** 0.5)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The direction that gains most in this norm, with values of size 1 on average."""
        return gradient.sign() if self.norm == "linf" else unit(gradient)

    def clip(self, candidates: Tensor, clean: Tensor) -> Tensor:
        """Move into the ball and the pixel range, without rounding."""
        delta, radius = candidates - clean, self.levels / 255
        if self.norm == "linf":
            return delta.clamp_(-radius, radius).add_(clean).clamp_(0, 1)
        return (clean + delta * (radius / length(delta)).clamp(max=1)).clamp_(0, 1)

    def project(self, candidates: Tensor, clean: Tensor) -> Tensor:
        """Move to a nearby 8-bit image inside the ball."""
        inside = self.clip(candidates, clean)
        rounded = to_levels(inside) / 255
        if self.norm == "linf":
            return rounded
        # Plain rounding can leave the ball, or erase a perturbation that is spread thinly.
        shrunk = self.distance(rounded, clean) < 0.97 * length(inside - clean).flatten()
        redo = shrunk | ~self.contains(rounded, clean)
        if redo.any():
            rounded[redo] = self._round_keeping_length(inside[redo], clean[redo])
        return rounded

    def _round_keeping_length(self, inside: Tensor, clean: Tensor) -> Tensor:
        """Round towards the clean image, and then away from it for as many values as fit."""
        delta = ((inside - clean) * 255).flatten(1).double()
        reach = length(delta).clamp(max=self.levels)
        size = delta.abs() * reach / length(delta) * (1 - 1e-9)
        whole = size.floor()
        order = (size - whole).argsort(dim=1, descending=True, stable=True)
        cost = (2 * whole + 1).gather(1, order).cumsum(1)
        fits = cost <= reach**2 - whole.square().sum(1, keepdim=True)
        whole += torch.zeros_like(fits).scatter(1, order, fits) & (size - whole > 1e-4)
        return (to_levels(clean) + (whole * delta.sign()).view_as(clean).float()) / 255

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """Each 8-bit image's distance from its clean one, computed exactly from the levels."""
        delta = (to_levels(images) - to_levels(clean)).flatten(1)
        if self.norm == "linf":
            return delta.abs().amax(1).double() / 255
        return delta.double().norm(dim=1) / 255

    def contains(self, images: Tensor, clean: Tensor) -> Tensor:
        return self.distance(images, clean) <= self.levels / 255 + 1e-12
