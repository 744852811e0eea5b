"""The model that the real servers serve: two layers, in NumPy, so that they need no torch."""

import numpy as np

SHAPE, CLASSES = (3, 12, 12), 5

_generator = np.random.default_rng(0)
FIRST = (_generator.standard_normal((np.prod(SHAPE), 32)) / 6).astype(np.float32)
SECOND = (_generator.standard_normal((32, CLASSES)) / 2).astype(np.float32)


def logits(pixels):
    return np.tanh((pixels.reshape(len(pixels), -1) - 0.5) @ FIRST) @ SECOND
