"""Faster copies of victims and surrogates give the original's answers, or are not used."""

import time
from unittest import mock

import onnx  # noqa: F401  Once it is imported, a copy is tried sooner.
import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from toys import SHAPE, Calls, Whole, convnet, pictures, png

import feint
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim

CPU, IMAGES, CALLS = torch.device("cpu"), pictures(8), []


class Slow(nn.Module):
    """Slow in Python alone, so that a copy is soon worth making."""

    def __init__(self):
        super().__init__()
        self.inner = convnet()
        self.inner[4] = nn.MaxPool2d(3, 1)

    def forward(self, pixels):
        time.sleep(0.04)
        CALLS.append((self, pixels.clone()))
        return self.inner(pixels)


class Branching(Slow):
    def forward(self, pixels):
        return super().forward(pixels) * (1 if pixels.mean() < 0.9 else -1)


class Counting(Slow):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, pixels):
        self.count += len(pixels)
        return super().forward(pixels)


class Unbatched(Slow):
    def forward(self, pixels):
        return torch.stack([row for row in super().forward(pixels)])  # noqa: C416


class Unexportable(Slow):
    def __init__(self):
        super().__init__()
        self.inner = convnet()


def hooked():
    model = Slow()
    model.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("kind", [Slow, Branching, Counting, Unbatched, Unexportable, hooked])
def test_only_a_faithful_copy_stands_in(kind, capfd):
    model = kind()
    victim = Victim(feint.Model(model), CPU)
    for _ in range(8):
        victim.output(IMAGES[:1], exact=False)
    CALLS.clear()
    inputs = [IMAGES[:3], IMAGES * 0 + 1]
    outputs = [victim.output(images, exact=False) for images in inputs]
    assert len(CALLS) == (0 if kind is Slow else 2)
    assert model.training
    assert capfd.readouterr().out == ""
    for images, output in zip(inputs, outputs, strict=True):
        assert torch.allclose(output, model.eval()(images), atol=1e-5)


def test_every_success_is_confirmed_on_the_untouched_module(fresh):
    model = Slow()
    CALLS.clear()
    run = feint.attack(model, IMAGES, out=fresh(), attack="square", eps="40/255", queries=100)
    shown = torch.cat([pixels for module, pixels in CALLS if module is model])
    fooled = [row for row in run.rows if row.status == "fooled"]
    assert len(shown) < sum(row.queries for row in run.rows)
    assert max(row.queries for row in fooled) > 5
    for row in fooled:
        assert any(image.equal(png(run.path / row.adversarial_file)[0] / 255) for image in shown)


def test_a_success_that_needs_a_gpus_rounding_is_none(fresh):
    def rounding(pixels):
        return torch.eye(2)[int(torch.backends.cudnn.allow_tf32)].expand(len(pixels), -1) - 2

    run = feint.attack(rounding, IMAGES, [0] * 8, out=fresh(), attack="square", queries=3)
    assert [(row.status, row.queries) for row in run.rows] == [("resisted", 3)] * 8
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("chosen", ["tf32", "ieee"])
def test_a_chosen_precision_is_kept(chosen, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", chosen)
    model, seen = convnet(), []
    model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    Victim(feint.Model(model), CPU)(IMAGES)
    assert seen == [chosen]


class Reread(nn.Module):
    """Its convolution is read twice, so the normalisation must not be folded into it."""

    def __init__(self):
        super().__init__()
        self.layers = convnet()

    def forward(self, pixels):
        maps = self.layers[0](pixels)
        return self.layers[2:](self.layers[1](maps) + maps)


def preactivated():
    return nn.Sequential(nn.BatchNorm2d(3), BatchNormAct2d(3, act_layer="gelu"), convnet())


@pytest.mark.parametrize("kind", [convnet, Reread, preactivated])
def test_a_surrogate_keeps_its_gradient(kind):
    model = kind().eval()
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        norm.running_var.fill_(0.8)
        norm.running_mean.fill_(0.1)
    surrogate = Surrogate(feint.Model(model), torch.Size(SHAPE), CPU)
    with mock.patch("torch.batch_norm", wraps=torch.batch_norm) as normalise:
        surrogate(IMAGES)
    assert normalise.called == (kind is Reread)
    pixels = IMAGES.clone().requires_grad_()
    found, expected = (
        torch.autograd.grad(function(pixels)[:, 0].sum(), pixels)[0]
        for function in (surrogate, model)
    )
    assert torch.allclose(found, expected, atol=1e-6)


def test_a_step_of_square_reads_at_most_four_values(fresh):
    """Each read waits for a GPU."""
    reads, model = [], Whole()
    model.weight.data.zero_()
    for queries in (10, 90):
        with Calls() as calls:
            feint.attack(model.forward, IMAGES, out=fresh(), attack="square", queries=queries)
        names = ("__bool__", "__int__", "__float__", "item", "tolist", "nonzero", "equal")
        reads.append(sum(calls.names[name] for name in names))
    progress = 80 / 8
    assert reads[1] - reads[0] <= 4 * 80 + progress
