"""That each attack's own idea works, on a linear victim whose gradient is known."""

import numpy as np
import pytest
import torch
from scipy import fft
from test_transfer_formulas import EPS, X, close, slope, task
from torch import nn
from toys import SHAPE, Observer, Whole, pictures, spent

import feint
from feint.attacks import QueryAttack
from feint.attacks.registry import parse
from feint.attacks.score.prgf import prior_share

GREY = torch.full((4, *SHAPE), 128 / 255)
GRADIENT = Whole().weight.detach()[0]
NOISE = 2 * torch.randn(GRADIENT.shape, generator=torch.Generator().manual_seed(0))
LEVELS = 8


class Linear(nn.Module):
    """Class 1 wins once a perturbation gains `share` of the most that the ball allows."""

    def __init__(self, share=0.3, weight=GRADIENT, norm="linf"):
        super().__init__()
        self.inner, self.weight = nn.LeakyReLU(), nn.Parameter(weight / 1024)
        most = GRADIENT.abs().sum() if norm == "linf" else GRADIENT.norm() * len(GRADIENT) ** 0.5
        self.needed = share * LEVELS * float(most) / 1024

    def forward(self, pixels):
        gain = (self.inner(pixels).flatten(1) * 255 - 128) @ self.weight
        return torch.stack([torch.full_like(gain, self.needed), gain], 1) - 10


class RandomSearch(QueryAttack):
    """A fresh corner of the ball at every query."""

    def start(self, task, ask):
        return task.clean

    def step(self, state, task, t, ask):
        ask(task.project(task.clean + task.draws.at(t).signs(*SHAPE)))
        return state


# Together they cancel, so that plain transfer gets nowhere and the replies must be used.
RIVALS = [Linear(weight=NOISE - GRADIENT), Linear(weight=GRADIENT + NOISE / 2)]


def run(attack, victim, queries, norm="linf", images=GREY, **options):
    eps = LEVELS / 255 * (1 if norm == "linf" else len(GRADIENT) ** 0.5)
    return feint.attack(
        victim, images, attack=attack, eps=eps, norm=norm, queries=queries, **options
    ).rows


def fooled(*arguments, **options):
    return sum(row.status == "fooled" for row in run(*arguments, **options))


@pytest.fixture(autouse=True)
def _runs_go_to_the_test_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


BUDGET = 800
SEARCHES = ["square", "nes", "signhunter", "nattack", "simba", "simba:basis=pixel", "p-rgf"]
SEARCHES += ["subspace", "gfcs", "bases", "rays", "adba", "adba:split=middle", "hopskipjump"]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_random_search_fails_where_the_attacks_must_succeed(norm):
    assert fooled(RandomSearch, Linear(0.05, norm=norm), 100, norm) == len(GREY)
    assert fooled(RandomSearch, Linear(norm=norm), BUDGET, norm) == 0


def test_transfer_alone_fails_there_too():
    assert fooled("mi-fgsm", Linear(), 1, surrogate=RIVALS) == 0


@pytest.mark.parametrize(("norm", "target"), [("linf", None), ("l2", 1)])
@pytest.mark.parametrize("attack", SEARCHES)
def test_it_beats_random_search(attack, norm, target):
    victim = Linear(norm=norm)
    assert fooled(attack, victim, BUDGET, norm, target=target, surrogate=RIVALS) == 4


def test_signhunter_finds_every_sign_within_one_pass():
    assert fooled("signhunter", Linear(0.9999), 1100, images=GREY[:1]) == 1


@pytest.mark.parametrize("basis", ["dct", "pixel"])
def test_simba_tries_each_vector_once_with_both_signs_and_low_frequencies_first(basis):
    victim = Observer(Linear(weight=0 * GRADIENT))
    attack = f"simba:basis={basis},step_size=0.4,low=0.25"
    feint.attack(victim, GREY[:1], attack=attack, eps=0.45, queries=54)
    moves = (torch.stack(victim.seen[-54:]) - GREY[0]).numpy()
    moves = (fft.dctn(moves, axes=(2, 3), norm="ortho") if basis == "dct" else moves).reshape(
        54, -1
    )
    chosen = np.abs(moves).argmax(1)
    assert moves[np.arange(54), chosen] == pytest.approx([-0.4, 0.4] * 27, abs=0.01)
    assert np.linalg.norm(moves, axis=1) == pytest.approx(0.4, abs=0.01)
    assert (chosen[::2] == chosen[1::2]).all()
    assert len(set(chosen)) == 27
    assert (np.max(np.unravel_index(chosen, SHAPE)) == 2) == (basis == "dct")


def test_p_rgf_spends_no_probes_on_a_good_prior_even_if_it_is_reversed():
    for weight in (GRADIENT, -GRADIENT):
        rows = run("p-rgf", Linear(0.2), 100, surrogate=Linear(weight=weight))
        # Ten queries for the gradient's length, and two steps of two.
        assert all(row.status == "fooled" and row.queries <= 14 for row in rows)


@pytest.mark.parametrize("a", [0.001, 0.005, 0.02, 0.05, 0.2])
def test_p_rgf_leans_on_the_prior_as_much_as_is_best(a):
    size, probes, share = 432, 20, np.linspace(0, 1, 10_001)
    # The expected squared cosine between the estimate and the gradient, from its covariance.
    rest = (1 - share) / (size - 1)
    first, second = share * a + rest * (1 - a), share**2 * a + rest**2 * (1 - a)
    quality = first**2 / ((1 - 1 / probes) * second + first / probes)
    found = prior_share(torch.tensor([a]), size, probes)
    assert float(found) == pytest.approx(share[quality.argmax()], abs=2e-3)


def test_subspace_gets_past_a_wrong_surrogate_by_dropout():
    # Its signs are right for half of the values, so its own gradient gains next to nothing.
    signs = torch.where(torch.arange(len(GRADIENT)) % 2 == 0, 1, -1)
    options = {"surrogate": Linear(weight=GRADIENT * signs)}
    assert fooled("subspace", Linear(0.25), 900, **options) == 4
    assert fooled("subspace:dropout=0", Linear(0.25), 900, **options) == 0


def test_gfcs_turns_to_random_logits_when_the_gradients_fail():
    def victim(pixels):
        return nn.functional.pad(Linear()(pixels), (0, 1), value=-100)

    def surrogate(pixels):
        """Only a class that the victim never considers points the right way."""
        return pixels.flatten(1) @ torch.stack([0 * NOISE, 0 * NOISE, GRADIENT], 1)

    assert fooled("gfcs", victim, 30, surrogate=surrogate) == 4


def test_bases_needs_to_move_its_weights():
    assert fooled("bases:eta=1e-9", Linear(), 20, surrogate=RIVALS) == 0


@pytest.mark.parametrize(("split", "share"), [("median", 0.93), ("middle", 0.5)])
def test_adba_compares_two_adversarial_rays_at_the_papers_radius(split, share):
    victim = Observer(lambda pixels: (pixels.flatten(1) > 0).any(1).long())
    feint.attack(victim, 0 * GREY[:1], attack=f"adba:split={split}", queries=4)
    left, right = (image.flatten() for image in victim.seen[-2:])
    assert not left[:216].any()
    assert not right[216:].any()
    assert float((left + right).mean()) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("attack", ["rays", "adba", "hopskipjump"])
def test_a_target_that_is_never_reached_is_no_sign_of_robustness(attack):
    rows = run(attack, Linear(weight=0 * GRADIENT), 30, target=1)
    assert {(row.status, "target class" in row.reason) for row in rows} == {("error", True)}


@pytest.mark.parametrize(("k", "norm", "eps"), [(1, "linf", "24/255"), (2, "l2", 2.0)])
def test_nes_walks_in_from_a_target_image_when_only_the_top_is_shown(k, norm, eps):
    model = Whole(classes=8)
    images = ((0.5 + (pictures(24) - 0.5) / 3) * 255).round() / 255
    ranks = model(images).argsort(1, descending=True)
    target = next(int(top) for top in ranks[:, 0] if top not in ranks[:4, :k])
    victim = Observer(lambda pixels: model(pixels).softmax(1).topk(k))
    options = {"target": target, "eps": eps, "norm": norm, "limit": 4, "classes": 8}
    result = feint.attack(victim, images, attack="nes", queries=2000, **options)
    assert {row.status for row in result.rows} == {"fooled"}
    assert spent(result) == len(victim.seen)
    others = images[4:].flatten(1)
    assert (torch.stack(victim.seen[:100]).flatten(1)[:, None] == others).all(2).any()


def test_vmi_fgsm_adds_the_last_steps_variance():
    work, x = task(), X.double().numpy()
    z, velocity, variance = x, 0 * x, 0 * x
    for t in range(4):
        here = slope(z)
        tuned = here + variance
        noises = (work.draws.at(t).at(k).signed(*x.shape[1:]).numpy() for k in range(20))
        variance = sum(slope(z + 1.5 * EPS * noise) for noise in noises) / 20 - here
        velocity = velocity + tuned / np.abs(tuned).mean()
        z = np.clip(z + EPS / 4 * np.sign(velocity), x - EPS, x + EPS).clip(0, 1)
    crafted = parse("vmi-fgsm:steps=4").craft(work)
    assert crafted.numpy() == close(z)
    assert not torch.equal(crafted, parse("mi-fgsm:steps=4").craft(task()))
    assert int(work.passes) == 3 * 21 + 1
