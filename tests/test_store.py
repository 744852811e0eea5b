"""The run folder: resuming, refusing, and verifying."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from toys import Observer, Whole, pictures, verdicts

import feint
from feint.data.images import ImageSet, Item, to_png

OPTIONS = {"attack": ["square", "rays"], "eps": "12/255", "queries": 40}

MODEL_FILE = """
import os
from toys import Whole

model, calls = Whole(), []

def victim(pixels):
    calls.append(1)
    if len(calls) == int(os.environ["STOP_AT"]):
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    with open(os.environ["SEEN"], "ab") as log:
        log.write(pixels.numpy().tobytes())
    return model(pixels)
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_killed_command_resumes(tmp_path, monkeypatch, name, status):
    images, out = pictures(12), tmp_path / "run"
    np.savez(tmp_path / "set.npz", images=images.numpy())
    (tmp_path / "model.py").write_text(MODEL_FILE)
    inputs = [f"{tmp_path}/model.py:victim", str(tmp_path / "set.npz")]

    def command(stop_at, log):
        variables = {
            "STOP_AT": str(stop_at),
            "SIGNAL": str(getattr(signal, name).value),
            "SEEN": str(tmp_path / log),
        }
        return subprocess.run(
            [
                sys.executable,
                "-m",
                "feint",
                "attack",
                *inputs,
                "--out",
                out,
                "--attack",
                "square",
                "--eps",
                "12/255",
                "--queries",
                "40",
            ],
            env=os.environ | variables | {"PYTHONPATH": str(Path(__file__).parent)},
            capture_output=True,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    stopped = command(25, "first")
    assert stopped.returncode == status
    assert "Traceback" not in stopped.stderr
    finished = feint.Run.open(out)
    assert 0 < len(finished.rows) < 12
    assert not finished.complete
    with (out / "results.jsonl").open("a") as results:
        results.write('{"image": "0000')
    assert command(0, "second").returncode == 0

    resumed = feint.Run.open(out)
    assert resumed.rows[: len(finished.rows)] == finished.rows
    seen = torch.from_numpy(np.fromfile(tmp_path / "second", np.float32)).view(
        -1, images[0].numel()
    )
    owners = set(torch.cdist(seen, images.flatten(1)).argmin(1).tolist())
    assert owners == set(range(12)) - {int(row.image) for row in finished.rows}
    unbroken = feint.attack(
        Whole(), images, out=tmp_path / "other", **OPTIONS | {"attack": "square"}
    )
    assert sorted((r.image, r.status, r.queries) for r in resumed.rows) == sorted(
        (r.image, r.status, r.queries) for r in unbroken.rows
    )
    assert json.loads((out / "summary.json").read_text())["complete"]


def test_a_finished_run_sends_nothing_at_any_batch_size(fresh):
    out, victim = fresh(), Observer(Whole())
    first = feint.attack(victim, pictures(), out=out, **OPTIONS)
    victim.seen.clear()
    assert verdicts(feint.attack(victim, pictures(), out=out, batch_size=2, **OPTIONS)) == verdicts(
        first
    )
    assert not victim.seen


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"eps": "8/255"}, "eps"),
        ({"seed": 1}, "seed"),
        ({"attack": "square"}, "attacks.rays"),
        ({"target": 1}, "target"),
        ({"model": Whole(seed=1)}, "victims.0.fingerprint"),
        ({"model": feint.Model(Whole(), mean=[0.1])}, "preprocessing.mean"),
        ({"images": pictures(seed=1)}, "images.fingerprint"),
        ({"labels": [0] * 6}, "images.fingerprint"),
    ],
)
def test_another_runs_folder_is_never_touched(fresh, change, named):
    arguments = {"model": Whole(), "images": pictures(), "out": fresh(), **OPTIONS}
    before = contents(feint.attack(**arguments).path)
    with pytest.raises(feint.Refusal, match=named):
        feint.attack(**arguments | change)
    assert contents(arguments["out"]) == before


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json", "results.jsonl"])
def test_other_files_are_never_touched(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(feint.Refusal):
            feint.attack(Whole(), pictures(), out=out, **OPTIONS)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_there_is_one_writer(tmp_path):
    with (
        filelock.FileLock(tmp_path / ".feint-lock"),
        pytest.raises(feint.Refusal, match="another feint"),
    ):
        feint.attack(Whole(), pictures(), out=tmp_path, **OPTIONS)


def test_names_stay_inside_the_folder_and_apart(fresh):
    names = ["../../x.png", "/x.png", "x.png", "X.png", "<b>", "x" * 400]
    items = [
        Item(n, (p * 255).round().byte().clone) for n, p in zip(names, pictures(), strict=True)
    ]
    run = feint.attack(Whole(), ImageSet(items, "test"), attack="square", eps=0.5, out=fresh())
    files = {(run.path / row.adversarial_file).resolve() for row in run.rows}
    assert len({str(file).lower() for file in files}) == 6
    assert all(file.is_relative_to(run.path / "images") for file in files)


def test_verify_catches_false_claims(fresh):
    run = feint.attack("toys:Whole", pictures(), attack="square", eps=0.2, out=fresh())
    result = feint.verify(run.path)
    assert (result.checked, result.fooling, result.ok) == (6, 6, True)
    clean, labels = pictures().flatten(1), Whole()(pictures()).argmax(1)
    other = feint.verify(run, lambda x: labels[torch.cdist(x.flatten(1), clean).argmin(1)])
    assert (other.ok, other.fooling) == (True, 0)

    first, second, third = (run.path / row.adversarial_file for row in run.rows[:3])
    first.write_bytes(first.with_name("clean.png").read_bytes())
    second.write_bytes(to_png(torch.zeros(3, 12, 12, dtype=torch.uint8)))
    third.unlink()
    result = feint.verify(run)
    assert (result.fooling, len(result.problems)) == (3, 3)
