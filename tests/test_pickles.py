"""torch's format from before 1.6 is read, and nothing in it runs."""

import argparse
import pickle

import numpy as np
import pytest
import torch
from toys import convnet

from feint.core.pickles import read_saved


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth"

    return save


def test_tensors_come_back_as_saved(saved):
    grid = torch.arange(24.0).view(4, 6)
    tensors = convnet().state_dict() | {
        "view": grid[1:, 2:].T,
        "half": grid.half(),
        "parameter": torch.nn.Parameter(grid),
        "empty": torch.empty(0),
    }
    beside = {"epoch": 3, "best": np.float64(0.5), "args": argparse.Namespace(rate=1)}
    found = read_saved(saved({"model": tensors, **beside}))
    torch.testing.assert_close(found["model"], tensors, rtol=0, atol=0)
    assert found["epoch"] == 3


def test_nothing_in_it_runs(saved, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    assert read_saved(saved({"hook": Touch(), "weight": torch.ones(2)}))["weight"].sum() == 2
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("kept", [slice(0), slice(40), slice(-8), slice(1, None)])
def test_a_damaged_file_is_refused(saved, kept):
    path = saved({"weight": torch.ones(9)})
    path.write_bytes(path.read_bytes()[kept])
    with pytest.raises(pickle.UnpicklingError, match="whole file"):
        read_saved(path)
