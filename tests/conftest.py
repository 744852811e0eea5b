import functools
import itertools

import pytest
import torch
from toys import SHAPE, Likeness, pictures

import feint

torch.set_num_threads(1)


@pytest.fixture
def fresh(tmp_path):
    """Gives a new path at each call."""
    numbers = itertools.count()
    return lambda: tmp_path / f"run{next(numbers)}"


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Briefly trained DifAttack weights for a number of channels."""

    @functools.cache
    def trained(channels=3):
        out, shape = tmp_path_factory.mktemp("weights") / "a,b.safetensors", (channels, *SHAPE[1:])
        feint.train(
            "difattack:width=2,learning_rate=0.02",
            pictures(32, shape, seed=5),
            surrogate=Likeness(shape),
            eps="16/255",
            epochs=2,
            batch_size=8,
            out=out,
        )
        return out

    return trained
