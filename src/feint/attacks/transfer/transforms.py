"""Differentiable changes of images and gradients. Every image gets its own draws."""

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.draws import Draws


def scaled(images: Tensor, factor: float, origin: float) -> Tensor:
    """Intensities contracted towards the value that counts as zero."""
    return origin + factor * (images - origin)


def gaussian(size: int, sigma: float, device: torch.device) -> Tensor:
    weights = (-0.5 * ((torch.arange(size, device=device) - size // 2) / sigma) ** 2).exp()
    return weights / weights.sum()


def smoothed(gradient: Tensor, size: int, sigma: float | None = None) -> Tensor:
    """Each channel blurred, padded with zeros. TIM's kernel spans three deviations each way."""
    if size == 1:
        return gradient
    channels = gradient.shape[1]
    line = gaussian(size, sigma or (size - 1) / 6, gradient.device).expand(channels, 1, 1, size)
    across = F.conv2d(gradient, line, padding="same", groups=channels)
    return F.conv2d(across, line.mT, padding="same", groups=channels)


def rearranged(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each image read at its own [N, H] source rows and [N, W] source columns."""
    images = images.gather(2, rows[:, None, :, None].expand_as(images))
    return images.gather(3, columns[:, None, None, :].expand_as(images))


def diversified(images: Tensor, draws: Draws, probability: float, origin: float) -> Tensor:
    """DIM as in Admix's code: enlarge, pad to a canvas 331/299 as wide, and resize back.

    Both resizes take the nearest pixel, so the three stages are one look-up on each axis.
    """
    chance, growth, *shifts = draws.uniform(4)[..., None].unbind(1)
    sources, inside = [], []
    for side, shift in zip(images.shape[2:], shifts, strict=True):
        canvas = max(side + 1, round(side * 331 / 299))
        resized = side + (growth * (canvas - side)).long()
        position = torch.arange(side, device=images.device)
        on_canvas = position * canvas // side - (shift * (canvas - resized)).long()
        source = torch.where(chance < probability, on_canvas * side // resized, position)
        sources.append(source.clamp(0, side - 1))
        inside.append(source == sources[-1])
    mask = inside[0][:, None, :, None] & inside[1][:, None, None, :]
    return torch.where(mask, rearranged(images, *sources), origin)
