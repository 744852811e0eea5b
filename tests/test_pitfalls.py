"""Ways in which evaluations go wrong. The contract and the victims' tests hold the others."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Likeness, Observer, Whole, convnet, pictures, png, spent, verdicts
from typer.testing import CliRunner

import feint
from feint.cli.app import app
from feint.data.images import to_picture

MODEL, PIXELS = Whole(), pictures()
LABEL_ONLY = ["auto", "rays", "adba", "hopskipjump"]


@pytest.fixture(scope="module")
def every(weights):
    trained = {kind: f"{kind}:weights={weights(3, kind)}" for kind in ("difattack", "cg-attack")}
    return [trained.get(entry.name, entry.name) for entry in feint.list()]


@pytest.fixture
def audit(fresh):
    def run(model, images=PIXELS, labels=None, **options):
        defaults = {"attack": "square", "eps": 0.1, "queries": 30, "effort": 0.2, "out": fresh()}
        return feint.attack(model, images, labels, **defaults | options)

    return run


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("set.npz", images=PIXELS.numpy())

    def run(source, words="", status=0):
        """Attacks `predict`, which `source` defines."""
        Path("m.py").write_text(f"from test_pitfalls import *\n{source}\n")
        line = f"attack m.py:predict set.npz --eps 0.1 --queries 30 --attack square {words}"
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return " ".join(result.output.split())

    return run


def outcomes(run):
    return {(row.image, row.attack): (row.status, row.queries) for row in run.rows}


def plain(batch):
    """[N, H, W, BGR] from 0 to 255, less 128 and over 64, as the pixels that it was made from."""
    return (batch.permute(0, 3, 1, 2).flip(1) * 64 + 128) / 255


def on_arrays(batch):
    return MODEL(plain(torch.from_numpy(batch))).numpy()


OPTIONS = {"layout": "nhwc", "channel_order": "bgr", "range": (0, 255), "mean": 128, "std": 64}


def test_options_equal_preprocessing_inside_for_every_attack(audit, every):
    surrogate = Likeness()

    def inside(function):
        return lambda x: function((x.flip(1).permute(0, 2, 3, 1).contiguous() * 255 - 128) / 64)

    def held(batch):
        return surrogate(plain(batch))

    options = {"attack": every, "images": PIXELS[:3], "queries": 12}
    given = audit(
        feint.Model(on_arrays, "m"),
        surrogate=feint.Model(held, **OPTIONS),
        **OPTIONS | options,
    )
    built = audit(
        feint.Model(inside(lambda batch: MODEL(plain(batch))), "m"),
        surrogate=inside(held),
        numpy=False,
        **options,
    )
    assert "error" not in {row.status for row in given.rows}
    assert outcomes(given) == outcomes(built)
    assert [files for _, files in verdicts(given).values()] == [
        files for _, files in verdicts(built).values()
    ]


def test_a_numpy_function_of_labels_feeds_every_label_attack(audit):
    seen = []

    def predict(batch):
        seen.append(len(batch))
        return on_arrays(batch).argmax(1)

    options = {"attack": LABEL_ONLY, "images": PIXELS[:3], "queries": 60, "eps": 0.3}
    run = audit(predict, **OPTIONS | options)
    assert outcomes(run) == outcomes(audit(lambda x: MODEL(x).argmax(1), **options))
    assert spent(run) == sum(seen)


def test_options_on_the_command_line_are_kept_for_verify(command, audit):
    words = "--layout NHWC --channel-order bgr --range 0,255 --mean 128 --std 64,64,64"
    command("predict = on_arrays", f"--out run {words} --classes a,b,c,d")
    assert outcomes(feint.Run.open("run")) == outcomes(audit(MODEL))
    result = feint.verify("run")
    assert result.fooling == result.checked > 0
    assert "mean" in command("predict = on_arrays", f"--out run {words} --mean 127", status=2)


def test_query_attacks_seldom_repeat_themselves(audit, every):
    """Beyond the clean check, preflight and confirmation, which are billed as overhead."""
    images, surrogates = PIXELS[:2], [Likeness(seed=1), Likeness(seed=2)]
    wasteful = {}
    for name in every:
        victim = Observer(MODEL)
        run = audit(victim, images, attack=name, surrogate=surrogates, eps="4/255", queries=60)
        distinct = len({image.numpy().tobytes() for image in victim.seen})
        queries = sum(row.queries for row in run.rows)
        if distinct < 0.75 * queries:
            wasteful[name] = distinct, queries
    # BASES sends the same image again once its inner attack has converged.
    assert set(wasteful) <= {"bases"}, wasteful


def test_photographs_are_saved_as_the_pixels_that_were_judged(audit, tmp_path):
    for index, pixels in enumerate(PIXELS):
        to_picture((pixels * 255).byte()).save(tmp_path / f"{index}.JPEG", quality=60)
    victim = Observer(MODEL)
    run = audit(victim, tmp_path, eps=0.3)
    sent = {(image * 255).round().numpy().tobytes() for image in victim.seen}
    files = [name for r in run.rows for name in (r.clean_file, r.adversarial_file) if name]
    assert files
    assert all(png(run.path / name).numpy().tobytes() in sent for name in files)


@pytest.mark.parametrize(
    "form",
    [torch.sigmoid, lambda z: z, lambda z: z.sigmoid()[:, None].numpy(), lambda z: z.tolist()],
)
def test_one_output_has_the_verdicts_of_two(audit, form):
    two = Whole(classes=2)
    options = {"attack": ["square", "auto", "rays"], "images": PIXELS[:4]}
    one = audit(lambda x: form(two(x).diff()[:, 0] / 2), **options)
    assert outcomes(one) == outcomes(audit(lambda x: two(x) / 2, **options))
    assert "fooled" in {row.status for row in one.rows}


@pytest.mark.parametrize(
    ("form", "finding"),
    [
        (lambda z: torch.eye(4)[z.argmax(1)], "one-hot"),
        (lambda z: z.softmax(1).round(decimals=1), "rounded|one-hot"),
        (lambda z: (z / 4).round(), "rounded"),
        (lambda z: (z.softmax(1) * 100).round(), "rounded|one-hot"),
    ],
)
def test_coarse_scores_are_diagnosed_and_do_not_pass_for_robustness(audit, form, finding):
    options = {"attack": "auto", "eps": 0.15, "queries": 400, "images": PIXELS[:4]}
    run = audit(lambda x: form(MODEL(x)), **options)
    assert re.search(finding, " ".join(run.findings))
    assert {row.status for row in run.rows} <= {"fooled"}


def test_nothing_to_attack_or_nothing_left_gives_a_valid_run(audit, every):
    def brittle(x):
        clean = (x[:, None] == PIXELS).flatten(2).all(2).any(1, keepdim=True)
        return torch.where(clean, torch.tensor([5.0, 0, 0, 0]), torch.tensor([0, 5.0, 1, -1]))

    options = {"attack": every, "surrogate": [Likeness(seed=1), Likeness(seed=2)], "queries": 8}
    wrong = audit(MODEL, PIXELS[:2], (MODEL(PIXELS[:2]).argmax(1) + 1) % 4, **options)
    assert {(f.success_rate, f.robust_accuracy) for f in wrong.summary} == {(None, 0)}
    quick = audit(brittle, PIXELS[:2], **options)
    assert {f.attack for f in quick.summary if f.success_rate != 1} <= set(LABEL_ONLY[1:])
    for run in (wrong, quick):
        json.loads((run.path / "summary.json").read_text(), parse_constant=pytest.fail)


def test_an_image_that_cannot_be_fooled_does_not_hold_up_the_rest(audit):
    def stubborn(x):
        near = (x - PIXELS[0]).abs().flatten(1).amax(1, keepdim=True) < 0.35
        return torch.where(near, MODEL(PIXELS[:1]), MODEL(x))

    options = {"attack": ["square", "auto"], "eps": 0.3}
    expected = outcomes(audit(MODEL, **options))
    expected |= {("00000", name): ("resisted", 30) for name in options["attack"]}
    assert outcomes(audit(stubborn, **options)) == expected


@pytest.mark.parametrize("value", ["torch.nan", "torch.inf", "-torch.inf"])
def test_scores_that_stop_being_numbers_pass_no_gate(command, value):
    known = "(x[:, None] == PIXELS).flatten(2).all(2).any(1, keepdim=True)"
    source = f"predict = lambda x: torch.where({known}, MODEL(x), {value})"
    assert "NaN" in command(source, "--out run --fail-under 0.1", status=4)
    assert {row.status for row in feint.Run.open("run").rows} == {"error"}


@pytest.mark.parametrize("change", [lambda x: x * 255, lambda x: (x - 0.45) / 0.22])
def test_files_of_scaled_pixels_are_refused_before_any_query(command, change):
    np.savez("set.npz", images=change(PIXELS).numpy())
    assert "Divide 0-255" in command("predict = lambda x: exit()", "--out run", status=2)
    assert not Path("run").exists()


class Holder:
    def __init__(self, module):
        self.module = module


HOLDERS = [
    lambda net: (lambda held: lambda x: held["net"](x))({"net": net}),
    lambda net: (lambda held: lambda x: held[0](x))([net]),
    lambda net: (lambda held: lambda x: held.module(x))(Holder(net)),
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_a_module_in_training_mode_is_found_wherever_it_is_kept(audit, hold):
    network, before = convnet(), convnet().state_dict()
    assert outcomes(audit(hold(network))) == outcomes(audit(convnet().eval()))
    assert all(module.training for module in network.modules())
    assert all(map(torch.equal, network.state_dict().values(), before.values(), strict=True))


def in_a_dict(network):
    arrays = {"weight": network.weight.detach().numpy()}
    return lambda x: x.flatten(1).numpy() @ arrays["weight"].T


@pytest.mark.parametrize("hold", [*HOLDERS, in_a_dict])
def test_other_weights_under_the_same_name_do_not_resume(audit, fresh, hold):
    options = {"out": fresh(), "queries": 1}
    assert audit(hold(Whole()), **options).rows == audit(hold(Whole()), **options).rows
    with pytest.raises(feint.Refusal, match="another run"):
        audit(hold(Whole(seed=1)), **options)


def test_no_dependency_is_capped():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [name for extra in project["optional-dependencies"].values() for name in extra]
    assert [n for n in (*project["dependencies"], *extras) if re.search("<|==|~=", n)] == []
