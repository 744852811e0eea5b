"""The training loop that all networks share, and its weights file."""

import pytest
import safetensors.torch
import torch
from toys import Likeness, Whole, pictures

import feint
from feint.attacks import registry as attacks
from feint.defences import registry as defences
from feint.networks.weights import load_autoencoder, read_record, save
from feint.training.loop import Trainer


@pytest.mark.parametrize(
    ("what", "epochs", "use"),
    [
        ("difattack:width=2", 1, attacks.parse),
        ("cg-attack:width=2,depth=1", 8, attacks.parse),
        ("nrp:width=4,blocks=1,attack_steps=1", 8, defences.parse),
    ],
)
def test_interrupted_training_resumes_to_the_same_weights(fresh, monkeypatch, what, epochs, use):
    def train(out, **changes):
        options = {"surrogate": Likeness(), "epochs": epochs, "batch_size": 4} | changes
        return feint.train(what, pictures(12), out=out, **options)

    whole, broken, step, steps = fresh(), fresh(), Trainer._step, []
    train(whole)

    def interrupted(self, done):
        steps.append(done)
        if len(steps) == 14:
            raise KeyboardInterrupt
        return step(self, done)

    monkeypatch.setattr(Trainer, "_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(broken)
    with pytest.raises(feint.Refusal, match="half trained"):
        use(f"{what.partition(':')[0]}:weights={broken}").fingerprint()
    with pytest.raises(feint.Refusal, match="seed was 0"):
        train(broken, seed=1)
    assert train(broken)["steps"] == train(broken)["steps"] == 24
    assert len(steps) < 24 + 5
    torch.testing.assert_close(*map(safetensors.torch.load_file, (whole, broken)))


def test_minutes_end_an_endless_training(fresh):
    options = {"surrogate": Likeness(), "epochs": 1e9, "minutes": 0.002, "out": fresh()}
    assert feint.train("difattack:width=2", pictures(), **options)["finished"]


def test_other_files_are_neither_overwritten_nor_unpickled(fresh):
    out = fresh()
    torch.save({"weights": 1}, out)
    content = out.read_bytes()
    with pytest.raises(feint.Refusal, match="not be overwritten"):
        feint.train("difattack", pictures(), surrogate=Likeness(), out=out)
    with pytest.raises(feint.Refusal, match="not a file from `feint train`"):
        feint.attack(Whole(), pictures(), attack=f"difattack:weights={out}", out=fresh())
    assert out.read_bytes() == content


def test_a_file_without_a_kind_is_difattacks(fresh):
    options = {"surrogate": Likeness(), "epochs": 0.1, "out": fresh()}
    out, record = options["out"], feint.train("difattack:width=2", pictures(), **options)
    released = {key: value for key, value in record.items() if key != "kind"}
    save(out, safetensors.torch.load_file(out), released)
    content = out.read_bytes()
    assert load_autoencoder(out).architecture.width == 2
    assert feint.train("difattack:width=2", pictures(), **options) == read_record(out) == record
    with pytest.raises(feint.Refusal, match="holds weights for difattack"):
        feint.train("nrp", pictures(), **options)
    assert out.read_bytes() == content
