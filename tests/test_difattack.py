"""DifAttack's network, objective, search rule and training."""

import numpy as np
import pytest
import torch
from toys import Likeness, Observer, Whole, pictures

import feint
from feint.attacks.registry import parse
from feint.attacks.score.difattack import search_gradient
from feint.core.draws import Draws
from feint.networks.autoencoder import Architecture, Autoencoder, DecoupleFusion, FoldedAutoencoder
from feint.networks.weights import load_autoencoder, read_record
from feint.training.difattack.losses import decodings, total_loss
from feint.training.difattack.recipe import recipe_from


def decode(network, adversarial, visual):
    fused = network.fuse(network.encode(adversarial), network.encode(visual))
    return network.decode(fused, visual.shape)


def test_the_papers_network_has_its_size():
    with torch.device("meta"):
        network = Autoencoder(Architecture())
        sides = [z.shape[1:3] for z in network.encode(torch.empty(2, 3, 224, 224))]
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 12.8
    assert sides == [(32, 112), (64, 56), (128, 28), (512, 7), (512, 4)]


def test_equation_1():
    block = DecoupleFusion(1)
    for layer, weights, bias in (
        (block.adversarial, [2], 1),
        (block.visual, [3], -1),
        (block.fusion, [5, 7], 4),
    ):
        layer.weight.data = torch.tensor(weights).float().view(1, -1, 1, 1)
        layer.bias.data.fill_(bias)
    one = torch.ones(1, 1, 1, 1)
    assert block(10 * one, 100 * one).item() == 5 * 21 + 7 * 299 + 4


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 17, 50), (3, 1, 1), (3, 70, 33)])
@pytest.mark.parametrize("df", [True, False])
@pytest.mark.parametrize("cancel", [True, False])
def test_the_folded_network_equals_the_trained_one(shape, df, cancel):
    network = Autoencoder(Architecture(channels=shape[0], width=2, df=df, cancel=cancel))
    a, v = pictures(2, shape), pictures(2, shape, seed=1)
    for _ in range(20):
        decodings(network, a, v)  # Moves the batch statistics off their starting values.
    expected = decode(network.eval(), a, v) + cancel * (v - decode(network, v, v))
    folded = FoldedAutoencoder(network)
    assert expected.shape == v.shape
    assert torch.allclose(folded(a[:, None], *folded.visual(v))[:, 0], expected, atol=1e-4)


def test_equation_2_swaps_the_features():
    network = Autoencoder(Architecture(width=2)).eval()
    x, star = pictures(2), pictures(2, seed=1)
    pairs = ((x, x), (star, star), (star, x), (x, star))
    for found, pair in zip(decodings(network, x, star), pairs, strict=True):
        assert torch.allclose(found, decode(network, *pair), atol=1e-6)


def test_equations_3_to_6():
    def image(*values):
        return torch.tensor(values).view(1, 1, 1, 2)

    x, star = image(0.5, 0.5), image(0.6, 0.4)
    decoded = [image(0.8, 0.9), image(0.6, 0.5), image(0.3, 0.5), image(0.9, 0.0)]
    judges = [(lambda p, k=k: k * p.flatten(1), torch.tensor([0])) for k in (1.0, 10.0)]

    def loss(**settings):
        return total_loss(decoded, x, star, judges, recipe_from(settings), 0.1).item()

    # Distances double in [-1, 1]. The second judge's harmless margin of -9 stops at -5.
    margins = (-0.2 - 0.9 - 2 - 5) / 2
    assert loss(preset="paper", reconstruction_weight=3) == pytest.approx(
        3 * (1 + 0.2) + 0.4 + 1 + margins
    )
    assert loss(preset="release") == pytest.approx((1 + 0.04 + 0.16 + 1) / 2 + margins)
    # Cancelled, the swapped images are (0, 0.1) and (0.9, -0.1).
    cancelled = (1 + 0.04 + 1.64 + 1.36) / 2 + (-0.1 - 1 - 1 - 5) / 2
    assert loss(preset="release", cancel=True) == pytest.approx(cancelled)


def test_the_update_of_equation_9():
    gamma = torch.tensor([1.0, 5.0, -2.0]).view(1, 3, 1, 1, 1)
    assert search_gradient(torch.tensor([[2.0, 4.0, 6.0]]), gamma, 0.5).item() == pytest.approx(-2)
    assert search_gradient(torch.ones(1, 3), gamma, 0.5).item() == 0


def test_algorithm_1_sends_the_papers_candidates(weights, fresh, monkeypatch):
    monkeypatch.setattr("feint.attacks.score.difattack.half_pays", lambda *_: False)
    x, model = pictures(1), Whole()
    victim = Observer(lambda pixels: model(pixels) + torch.tensor([1000.0, 0, 0, 0]))
    attack = f"difattack:preset=paper,tau=3,weights={weights()}"
    feint.attack(victim, x, attack=attack, queries=9, out=fresh())

    network = load_autoencoder(weights())
    draws = Draws.of(0, [("00000", "DifAttack")], x.device)
    mu = 0.1 * draws.at("mu").normal(*x.shape[1:])  # In the paper's [-1, 1] units.
    for t, sent in enumerate(torch.stack(victim.seen[-9:]).split(3)):
        gamma, v = draws.at(t).normal(3, *x.shape[1:])[0], x.expand(3, -1, -1, -1)
        change = decode(network, x + (mu + 0.1 * gamma) / 2, v) - decode(network, v, v)
        expected = (x + change.clamp(-8 / 255, 8 / 255)).clamp(0, 1)
        assert (sent - expected).abs().max() < 0.51 / 255
        scores = model(sent).detach().numpy()
        losses = scores[:, 0] - scores[:, 1:].max(1)
        standard = (losses - losses.mean()) / losses.std(ddof=1)
        mu = mu - 0.01 / (3 * 0.1) * torch.tensor(np.tensordot(standard, gamma.numpy(), 1))
    assert t == 2


def test_search_settings_follow_the_weights(fresh):
    out = fresh()
    recipe = "difattack:preset=paper,width=2,pairs=both,df=false"
    record = feint.train(recipe, pictures(8), surrogate=Likeness(), epochs=2, batch_size=4, out=out)
    assert (record["steps"], record["architecture"]["df"]) == (4, False)
    assert parse(f"difattack:weights={out}").search_settings(targeted=True) == (12, 0.05, 0.0025, 0)


def test_weights_record_what_made_them(weights):
    settings = read_record(weights())["settings"]
    assert [model["name"] for model in settings["surrogates"]] == ["Likeness"]
    assert settings["images"]["count"] == 32


def test_training_makes_the_adversarial_feature_carry_the_attack(weights):
    x, surrogate = pictures(40, seed=9).requires_grad_(), Likeness()
    labels = surrogate(x).argmax(1)
    torch.nn.functional.cross_entropy(surrogate(x), labels).backward()
    star = (x + 16 / 255 * x.grad.sign()).clamp(0, 1)
    network = load_autoencoder(weights())
    swapped = x + decode(network, star, x) - decode(network, x, x)
    drop = (surrogate(x).log_softmax(1) - surrogate(swapped).log_softmax(1)).gather(
        1, labels[:, None]
    )
    assert (drop > 0).float().mean() > 0.8
