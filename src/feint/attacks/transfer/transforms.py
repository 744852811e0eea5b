"""Differentiable changes of images and gradients. Every image gets its own draws."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.draws import Draws
from feint.core.rows import is_large, per_row


def scaled(images: Tensor, factor: float, origin: float) -> Tensor:
    """Intensities contracted towards the value that counts as zero."""
    return origin + factor * (images - origin)


def smoothed(gradient: Tensor, size: int, sigma: float | None = None) -> Tensor:
    """Each channel blurred, padded with zeros. TIM's kernel spans three deviations each way."""
    if size == 1:
        return gradient
    sigma = sigma or (size - 1) / 6
    bell = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(size // 2 + 1)]
    weights = [value / (2 * sum(bell) - 1) for value in bell]
    # Shifted sums: on a CPU they are many times faster than a three-channel grouped convolution.
    for axis in (2, 3):
        total, side = gradient * weights[0], gradient.shape[axis]
        for offset, weight in enumerate(weights[1:side], 1):
            for to, source in ((0, offset), (offset, 0)):
                part = gradient.narrow(axis, source, side - offset)
                total.narrow(axis, to, side - offset).add_(part, alpha=weight)
        gradient = total
    return gradient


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
        canvas = max(side + 2, round(side * 331 / 299))
        resized = side + (growth * (canvas - side)).long()
        position = torch.arange(side, device=images.device)
        on_canvas = position * canvas // side - (shift * (canvas - resized)).long()
        source = torch.where(chance < probability, on_canvas * side // resized, position)
        sources.append(source.clamp(0, side - 1))
        inside.append(source == sources[-1])
    mask = inside[0][:, None, :, None] & inside[1][:, None, None, :]
    return torch.where(mask, rearranged(images, *sources), origin)


def warped(images: Tensor, draws: Draws) -> Tensor:
    """A random zoom, stretch, turn, shift, mirror, contrast and brightness."""
    most_zoom, most_turn, shift, colour = (
        (1.6, 0.3, 0.25, 0.15) if is_large(images) else (1.06, 0.04, 0.08, 0.05)
    )
    values = draws.signed(7 + images.shape[1])
    zoom, stretch, turn, right, down, mirror, brightness = values[:, :7].T
    wide, tall = (most_zoom ** (zoom + side * stretch / 2) for side in (1, -1))
    wide = torch.where(mirror < 0, -wide, wide)
    cos, sin = (most_turn * turn).cos(), (most_turn * turn).sin()
    entries = [wide * cos, -tall * sin, shift * right, wide * sin, tall * cos, shift * down]
    grid = F.affine_grid(torch.stack(entries, 1).view(-1, 2, 3), list(images.shape), False)
    view = F.grid_sample(images - 0.5, grid, padding_mode="reflection", align_corners=False)
    contrast = 1 + colour * values[:, 7:, None, None]
    return view * contrast + per_row(0.5 + colour / 2 * brightness, view)
