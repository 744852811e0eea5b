"""CG-Attack's flow, its optimiser, and the two together."""

import pytest
import scipy.fft
import torch
from toys import SHAPE, Likeness, Observer, Whole, pictures

import feint
from feint.attacks.score.cma import Evolution
from feint.networks.flow import Architecture, Flow, enlarged


def test_the_flow_knows_its_volume_and_reads_the_image():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        flow = Flow(Architecture(channels=1, width=4)).double()
        for parameter in flow.parameters():
            parameter.data += torch.randn_like(parameter) / 10
        latent = torch.randn(1, 128).double()
    context, other = (flow.context(pictures(1, (1, 7, 12), seed).double()) for seed in (0, 1))
    assert flow.latent_size(context) == 8 * 16
    jacobian = torch.func.jacrev(lambda z: flow(z, context)[0].flatten())(latent)[:, 0]
    assert flow(latent, context)[1].item() == pytest.approx(jacobian.slogdet()[1].item(), abs=1e-4)
    assert not torch.allclose(flow(latent, context)[0], flow(latent, other)[0], atol=0.01)


def test_large_images_get_only_the_low_frequencies():
    field = pictures(1, (3, 32, 32)) - 0.5
    spectrum = scipy.fft.dctn(enlarged(field, (96, 128)).numpy(), axes=(2, 3), norm="ortho")
    low = scipy.fft.dctn(field.numpy(), axes=(2, 3), norm="ortho")
    spectrum[..., :32, :32] -= low * (3 * 4) ** 0.5
    assert abs(spectrum).max() < 1e-3


def test_cma_es_learns_each_rows_scales():
    scales = torch.logspace(0, 2, 12) * torch.ones(2, 1)
    scales[1] = scales[1].flip(0)
    search, generator = Evolution.around(torch.ones(2, 12), 0.01), torch.Generator().manual_seed(0)
    for generation in range(200):
        noise = torch.randn(2, 16, 12, generator=generator)
        losses = (search.points(noise) * scales[:, None]).square().sum(2)
        search = search.told(noise, losses, generation)
    assert search.mean.abs().max() < 1e-5
    widths = search.variances.sqrt() * scales
    assert (widths.amax(1) / widths.amin(1) < 5).all()


def train(out, settings="", **options):
    recipe = f"cg-attack:width=8,depth=1,{settings}"
    defaults = {"surrogate": Likeness(), "eps": "16/255", "batch_size": 16, "out": out}
    return feint.train(recipe, pictures(64, seed=5), **defaults | options)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    out = tmp_path_factory.mktemp("flow") / "untrained"
    train(out, "learning_rate=1e-12", epochs=0.25)
    return out


@pytest.mark.parametrize("target", [None, 2])
def test_the_trained_flow_beats_its_untrained_self(untrained, fresh, target):
    trained = fresh()
    train(
        trained,
        "learning_rate=0.01" + (f",target={target}" if target else ""),
        epochs=12,
    )
    options = {"eps": "16/255", "queries": 1, "target": target, "surrogate": "none"}
    before, after = (
        feint.attack(
            Whole(), pictures(40), attack=f"cg-attack:weights={weights}", out=fresh(), **options
        ).summary[0]
        for weights in (untrained, trained)
    )
    assert after.success_rate > before.success_rate + 0.2


def test_the_search_beats_random_corners(untrained, fresh):
    model, x, eps = Whole(), pictures(1), 16 / 255
    victim = Observer(lambda pixels: model(pixels)[:, :2] + torch.tensor([1000.0, 0]))
    attack = f"cg-attack:weights={untrained}"
    feint.attack(victim, x, attack=attack, eps=eps, queries=400, surrogate="none", out=fresh())
    gradient = (model.weight[1] - model.weight[0]).detach()
    signs = torch.randn(400, *SHAPE, generator=torch.Generator().manual_seed(0)).sign()
    searched, random = (
        ((images - x).flatten(1) @ gradient).max()
        for images in (torch.stack(victim.seen), (x + eps * signs).clamp(0, 1))
    )
    assert searched > 2 * random > 0


def test_large_images_train_and_are_attacked(fresh):
    shape, out = (3, 70, 20), fresh()
    images = ((0.5 + (pictures(4, shape) - 0.5) / 8) * 255).round() / 255
    feint.train("cg-attack:width=4", images, surrogate=Likeness(shape), epochs=1, out=out)
    run = feint.attack(
        Whole(shape), images, attack=f"cg-attack:weights={out}", surrogate="none", out=fresh()
    )
    assert [row.status for row in run.rows] == ["fooled"] * 4


def test_refusals(weights, fresh):
    with pytest.raises(feint.Refusal, match="from 0 to 3"):
        train(fresh(), "target=4")
    for attack, cause in (
        ("cg-attack", "feint train cg-attack"),
        (f"cg-attack:weights={weights()}", "holds weights for difattack"),
    ):
        with pytest.raises(feint.Refusal, match=cause):
            feint.attack(Whole(), pictures(), attack=attack, out=fresh())
