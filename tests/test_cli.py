import subprocess
import sys

import numpy as np
import pytest
import timm
from toys import pictures
from typer.testing import CliRunner

import feint
from feint.cli.app import app


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("set.npz", images=pictures().numpy())

    def run(line, status=0):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def test_help_does_not_import_torch():
    script = (
        "import sys; from feint.cli.app import app\n"
        "for words in [], ['attack']: app([*words, '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert b"surrogate" in output


def test_train_attack_verify(command, tmp_path):
    command(
        "train difattack:width=2 set.npz --surrogate toys:Likeness --epochs 1 --out w.safetensors"
    )
    attacks = "--attack square --attack difattack:weights=w.safetensors"
    assert "6 of 6" in command(
        f"attack toys:Whole set.npz --out run --eps 0.2 --queries 99 {attacks}"
    )
    assert "fool the model" in command("verify run")
    next(tmp_path.glob("run/images/*/square*")).unlink()
    assert "cannot be read" in command("verify run", status=1)


def test_transfer_prints_surrogates_by_victims(command):
    models = "--surrogate toys:Likeness --victim toys:Whole --victim toys:Likeness"
    output = command(f"transfer set.npz --out run {models} --attack cdam --eps 0.3")
    line = next(line for line in output.splitlines() if "cdam" in line)
    assert line.split() == ["toys:Likeness", "cdam", "100.0%", "100.0%*", "100.0%", "300"]


def test_a_refusal_exits_2(command):
    assert "8/255" in command("attack toys:Whole set.npz --out run --eps 8", status=2)
    assert "feint attack" in command(
        "transfer set.npz --out r --victim a --surrogate b --attack square", 2
    )
    assert "not a run folder" in command("verify .", status=2)


def test_list(command):
    assert all(entry.name in command("list") for entry in feint.list()[:2])
    assert "alpha=0.2" in command("list cdam")


def test_demo_runs_on_its_photographs(command, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create("test_resnet"))
    monkeypatch.setattr("feint.audit.demo._QUERIES", 3)
    assert "chelsea.png" in command("demo")
    assert len(feint.Run.open("feint-demo").rows) == 5
