"""Tiny models and images, and an observer that counts what reaches a victim."""

from collections import Counter

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

SHAPE = (3, 12, 12)


def pictures(count=6, shape=SHAPE, seed=0):
    """8-bit images that lie far apart, with some values at both ends of the range."""
    levels = torch.randint(-20, 276, (count, *shape), generator=torch.Generator().manual_seed(seed))
    return levels.clamp(0, 255) / 255


class Whole(nn.Module):
    """A linear model whose sums are whole numbers, and so exact in a batch of any size."""

    def __init__(self, shape=SHAPE, classes=4, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        coarse = torch.randint(-3, 4, (classes, shape[0], 4, 4), generator=generator).float()
        self.weight = nn.Parameter(F.interpolate(coarse, shape[1:]).flatten(1))

    def forward(self, pixels):
        return ((pixels.flatten(1) * 255).round() - 128) @ self.weight.T / 1024


class Likeness(nn.Module):
    """A differentiable stand-in for `Whole`, with somewhat wrong weights and an inner layer."""

    def __init__(self, shape=SHAPE, classes=4, seed=1):
        super().__init__()
        self.inner = nn.Softplus(beta=20)
        self.weight = nn.Parameter(
            Whole(shape, classes).weight + Whole(shape, classes, seed).weight / 3
        )

    def forward(self, pixels):
        return ((self.inner(pixels).flatten(1)[:, None] - 0.5) * self.weight).sum(2) / 4


def convnet(classes=4, seed=0):
    """In training mode, with layers that behave differently there."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Conv2d(3, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(0.3),
            nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(54, classes),
        )  # fmt: skip


class Observer:
    """A victim that keeps every image it is sent."""

    def __init__(self, model):
        self.model, self.seen = model, []

    def __call__(self, pixels):
        self.seen.extend(pixels.clone())
        return self.model(pixels)


class Calls(torch.overrides.TorchFunctionMode):
    """Counts the calls of torch, by name."""

    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names[function.__name__] += 1
        return function(*args, **(kwargs or {}))


def png(path):
    values = np.atleast_3d(np.array(Image.open(path, formats=["PNG"])))
    return torch.from_numpy(values).permute(2, 0, 1)[None].float()


def spent(run):
    return sum(row.queries + row.overhead_queries for row in run.rows)


def verdicts(run):
    """Everything about a run's results but its timings."""
    return {
        row.key: (
            row.model_dump(exclude={"seconds"}),
            row.adversarial_file and png(run.path / row.adversarial_file).tolist(),
        )
        for row in run.rows
    }
