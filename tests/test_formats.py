"""What earlier releases stored still opens. `format-1/` was written by commit 8778f04."""

import json
import shutil
from pathlib import Path

import pytest
from toys import Likeness, Whole, pictures

import feint

STORED = Path(__file__).parent / "format-1"
OPTIONS = {"eps": "24/255", "queries": 40}
WEIGHTS = "tests/format-1/weights.safetensors"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(STORED, tmp_path / "tests/format-1")


def test_a_run_opens_whole(copy):
    run = feint.Run.open(copy / "run")
    stored = json.loads((copy / "run/summary.json").read_text())["results"]
    assert [f.model_dump(mode="json", exclude={"eps"}) for f in run.summary] == stored
    assert feint.verify(run, Whole()).fooling == sum(f["fooled"] for f in stored) > 0
    assert "square" in feint.report(run).read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("run", {"attack": ["square", "auto"], "surrogate": Likeness()}),
        ("difattack", {"attack": f"difattack:weights={WEIGHTS}"}),
    ],
)
def test_a_run_resumes(copy, name, options):
    results = copy / name / "results.jsonl"
    kept = results.read_bytes().splitlines(keepends=True)[0]
    results.write_bytes(kept)
    run = feint.attack(Whole(), pictures(3), out=copy / name, **OPTIONS | options)
    assert run.complete
    assert results.read_bytes().startswith(kept)
    assert feint.verify(run, Whole()).ok


def test_finished_weights_are_not_trained_again(copy):
    options = {"surrogate": Likeness(), "eps": "16/255", "epochs": 1, "batch_size": 8}
    assert feint.train("difattack:width=1", pictures(8), out=WEIGHTS, **options)["finished"]
    assert Path(WEIGHTS).read_bytes() == (STORED / "weights.safetensors").read_bytes()
