import functools
import itertools

import pytest
import torch
from toys import SHAPE, Likeness, pictures

import feint

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def choose_hardware(request, monkeypatch):
    """Tests marked `cuda` need a GPU. The others compare exact values, and so never get one."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def fresh(tmp_path):
    """Gives a new path at each call."""
    numbers = itertools.count()
    return lambda: tmp_path / f"run{next(numbers)}"


RECIPES = {
    "difattack": "width=2,learning_rate=0.02",
    "cg-attack": "width=4,depth=1,learning_rate=0.02",
    "nrp": "width=8,blocks=1,attack_steps=2,learning_rate=0.003",
}


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Briefly trained weights for a number of channels."""

    @functools.cache
    def trained(channels, kind):
        out, shape = tmp_path_factory.mktemp("weights") / "a,b.safetensors", (channels, *SHAPE[1:])
        feint.train(
            f"{kind}:{RECIPES[kind]}",
            pictures(32, shape, seed=5),
            surrogate=Likeness(shape),
            eps="16/255",
            epochs=2 if kind == "difattack" else 8,
            batch_size=8,
            out=out,
        )
        return out

    return lambda channels=3, kind="difattack": trained(channels, kind)
