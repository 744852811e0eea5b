"""CMA-ES with a diagonal covariance (Ros and Hansen, PPSN 2008), one search for each row."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from feint.core.rows import Rows


@dataclass
class Evolution(Rows):
    mean: Tensor
    """[N, D], as are the variances and both paths."""
    variances: Tensor
    size_path: Tensor
    shape_path: Tensor
    size: Tensor
    """[N, 1]: the step size."""

    @classmethod
    def around(cls, mean: Tensor, size: float) -> Self:
        still = torch.zeros_like(mean)
        return cls(mean, still + 1, still, still, still[:, :1] + size)

    def points(self, noise: Tensor) -> Tensor:
        """The [N, λ, D] population for standard normal noise of that shape."""
        return self.mean[:, None] + (self.size * self.variances.sqrt())[:, None] * noise

    def told(self, noise: Tensor, losses: Tensor, generation: int) -> Self:
        """The next generation, given the [N, λ] losses of `points(noise)`."""
        population, d = noise.shape[1:]
        ranks = torch.arange(1, population + 1, dtype=torch.float64)
        by_rank = ((population + 1) / 2 / ranks).log().clamp(min=0)
        by_rank /= by_rank.sum()
        mass = 1 / float(by_rank.square().sum())
        size_rate = (mass + 2) / (d + mass + 5)
        damping = 1 + size_rate + 2 * max(0, math.sqrt((mass - 1) / (d + 1)) - 1)
        shape_rate = (4 + mass / d) / (d + 4 + 2 * mass / d)
        # With d variances to learn in place of d² covariances, both rates rise by (d + 2) / 3.
        rank_one = (d + 2) / 3 * 2 / ((d + 1.3) ** 2 + mass)
        rank_mu = (d + 2) / 3 * 2 * (mass - 2 + 1 / mass) / ((d + 2) ** 2 + mass)
        rank_mu = min(1 - rank_one, rank_mu)

        weights = by_rank.to(noise)[losses.argsort(dim=1, stable=True).argsort(1)][..., None]
        chosen = (weights * noise).sum(1)
        move = self.variances.sqrt() * chosen

        def followed(path: Tensor, rate: float, step: Tensor) -> Tensor:
            return (1 - rate) * path + math.sqrt(rate * (2 - rate) * mass) * step

        size_path = followed(self.size_path, size_rate, chosen)
        expected = math.sqrt(d) * (1 - 1 / (4 * d) + 1 / (21 * d**2))
        stretch = size_path.norm(dim=1, keepdim=True) / expected
        settled = math.sqrt(1 - (1 - size_rate) ** (2 * generation + 2))
        steady = stretch < (1.4 + 2 / (d + 1)) * settled
        shape_path = followed(self.shape_path, shape_rate, steady * move)
        kept = 1 - rank_one - rank_mu + ~steady * rank_one * shape_rate * (2 - shape_rate)
        spread = (weights * noise.square()).sum(1)
        variances = (kept + rank_mu * spread) * self.variances + rank_one * shape_path.square()
        size = self.size * torch.exp(size_rate / damping * (stretch - 1))
        return type(self)(self.mean + self.size * move, variances, size_path, shape_path, size)
