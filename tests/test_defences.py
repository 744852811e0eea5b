"""The defences that need no weights, against their definitions."""

import io
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from toys import pictures

import feint
from feint.defences.registry import defence_types, parse

DOCS = Path(__file__).parent.parent / "docs"
PLAIN = ["bit-depth", "jpeg", "resize-pad", "noise", "aaa"]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 17, 40), (3, 1, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_what_every_defence_promises(name, shape, layout):
    defence, state = parse(name), torch.get_rng_state()
    x = pictures(1, shape).repeat(12, 1, 1, 1).contiguous(memory_format=layout)
    before, generator = x.clone(), seeded()
    defence.check(x.shape[1:])
    first, second = defence.pixels(x, generator), defence.pixels(x, generator)
    assert (first.shape, first.dtype) == (x.shape, x.dtype)
    assert 0 <= first.min() <= first.max() <= 1
    assert torch.equal(first, defence.pixels(x, seeded()))
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)
    if shape != (3, 1, 1):
        assert defence.random == (not torch.equal(first, second)) == (len(first.unique(dim=0)) > 1)


@pytest.mark.parametrize("name", PLAIN)
def test_the_imitation_is_the_defence_with_a_gradient(name):
    defence, x = parse(name), pictures(2, (3, 32, 32)).requires_grad_()
    imitated = defence.imitated(x, seeded())
    assert torch.equal(imitated, defence.pixels(x.detach(), seeded()))
    (gradient,) = torch.autograd.grad(imitated.sum(), x)
    assert (gradient > 0.2).all() if name == "resize-pad" else (gradient == 1).all()


def test_bit_depth_counts_bits():
    levels = (torch.arange(256) / 255).view(1, 1, 16, 16)
    assert len(parse("bit-depth").pixels(levels, seeded()).unique()) == 32
    assert torch.equal(parse("bit-depth:bits=8").pixels(levels, seeded()), levels)
    assert torch.equal(parse("bit-depth:bits=1").pixels(levels, seeded()), (levels > 0.5).float())


def test_jpeg_equals_saving_each_image():
    x = pictures(3, (3, 20, 28))
    for image, found in zip(x, parse("jpeg:quality=40").pixels(x, seeded()), strict=True):
        file, levels = io.BytesIO(), (image * 255).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(levels).save(file, "JPEG", quality=40, subsampling=2)
        assert np.array_equal(Image.open(file), (found * 255).round().permute(1, 2, 0))


def test_resize_pad_draws_every_size_and_place():
    x = pictures(1, (3, 32, 32))
    canvases = [
        F.pad(F.interpolate(x, side), (left, 35 - side - left, top, 35 - side - top), value=0.5)
        for side in (32, 33, 34)
        for top, left in itertools.product(range(36 - side), repeat=2)
    ]
    expected = F.interpolate(torch.cat(canvases), 32, mode="bilinear", antialias=True)
    found = parse("resize-pad").pixels(x.expand(400, -1, -1, -1), seeded())
    gaps, nearest = torch.cdist(found.flatten(1), expected.flatten(1), math.inf).min(1)
    assert gaps.max() < 1e-5
    assert len(nearest.unique()) == len(expected) == 16 + 9 + 4


@pytest.mark.parametrize(("text", "sigma"), [("noise", 0.02), ("noise:sigma=12/255", 12 / 255)])
def test_noise_has_its_deviation(text, sigma):
    noise = parse(text).pixels(torch.full((20, 3, 32, 32), 0.5), seeded()) - 0.5
    assert noise.square().mean().sqrt() == pytest.approx(sigma, rel=0.02)


def margin(logits):
    first, second = logits.topk(2).values.T
    return first - second


@pytest.mark.parametrize(("text", "expected"), [("aaa", 5.0), ("aaa:curve=sine", 4.637)])
def test_aaa_check_values(text, expected):
    logits = torch.tensor([[0.0, 1, -2, -3]])
    assert margin(parse(text).scores(logits)).item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("classes", [2, 3, 10, 100])
@pytest.mark.parametrize("settings", ["curve=linear", "curve=sine,temperature=2,beta=12"])
def test_aaa_does_at_least_as_well_as_the_papers_optimiser(classes, settings):
    defence = parse(f"aaa:{settings}")
    logits = 4 * torch.randn(200, classes, generator=seeded())
    d, (p, top) = margin(logits), (logits / defence.temperature).softmax(1).max(1, keepdim=True)
    wanted = 2 * ((d / 6).floor() + 0.5) * 6 - d
    if defence.curve == "sine":
        wanted = d + 0.7 * 6 * torch.sin(2 * math.pi * d / 6)

    def objective(u):
        confidence = (u.softmax(1).gather(1, top) - p)[:, 0]
        return (margin(u) - wanted).abs() + defence.beta * confidence.abs()

    plain = logits.clone().requires_grad_()
    optimiser = torch.optim.Adam([plain], 0.1)
    for _ in range(100):
        optimiser.zero_grad()
        objective(plain).sum().backward()
        optimiser.step()
    found = defence.scores(logits)
    assert torch.equal(found.argmax(1), top[:, 0])
    kept = plain.argmax(1) == top[:, 0]  # Adam may gain by changing the label.
    assert kept.sum() > 50
    assert (objective(found) <= objective(plain) + 0.01)[kept].all()
    assert (found.gather(1, logits.argsort(1)).diff() >= 0).all()


def test_aaa_keeps_ties_and_faults_as_they_were():
    logits = torch.tensor([[0, 0, 0], [0, 5.99999, 0], [1, 0, -math.inf], [1, math.nan, 0]])
    found = parse("aaa").scores(logits)
    assert found[:3].argmax(1).tolist() == [0, 1, 0]
    assert torch.equal(found[:3].isfinite(), logits[:3].isfinite())
    assert found[3].isnan().any()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("blur", "choose from bit-depth"),
        ("bit-depth:bits=32", "bits: .* 8"),
        ("jpeg:q=3", "there are: quality"),
        ("noise:sigma=8", "sigma: .*less than 1"),
        ("noise:sigma=nan", "sigma"),
        ("resize-pad:canvas=0.9", "canvas"),
    ],
)
def test_bad_settings_are_refused(text, cause):
    with pytest.raises(feint.Refusal, match=cause):
        parse(text)


@pytest.mark.cuda
@pytest.mark.parametrize("name", PLAIN)
def test_cuda(name):
    defence, x = parse(name), pictures()
    for run in (lambda x: defence.pixels(x, seeded()), lambda x: defence.scores(x[:, 0, 0])):
        torch.testing.assert_close(run(x.cuda()), run(x).cuda())


@pytest.mark.parametrize("page", ["defences.md", "training.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)
    exec(example, {})
    assert re.match(r"\d", capsys.readouterr().out)


def test_every_defence_is_documented_with_its_settings():
    lines = (DOCS / "defences.md").read_text("utf-8").splitlines()
    for name, kind in defence_types().items():
        line = next(line for line in lines if line.startswith(f"| `{name}` |"))
        assert [key for key in kind.model_fields if f"`{key}" not in line] == []
