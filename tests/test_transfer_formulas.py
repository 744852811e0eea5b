"""The transfer papers' formulas, against NumPy on a model whose gradient is known."""

import numpy as np
import pytest
import torch
from scipy import fft, ndimage
from torch.nn import functional as F
from toys import Likeness, Whole, pictures, verdicts

import feint
from feint.attacks.base import Pool, Setting, Task
from feint.attacks.registry import parse
from feint.attacks.transfer.sia import _changed
from feint.attacks.transfer.transforms import diversified, smoothed
from feint.core.draws import Draws
from feint.core.goal import Goal
from feint.core.reply import Reply
from feint.core.threat import Threat
from feint.models.surrogate import Surrogate

CPU, SHAPE, EPS = torch.device("cpu"), (3, 4, 4), 40 / 255
W = np.random.default_rng(0).normal(size=(2, 3, 48)) / 2
X, PARTNERS = pictures(1, SHAPE), pictures(2, SHAPE, seed=1)


def slope(x, members=(0,), label=1):
    """The gradient of cross-entropy for logits W·x², averaged over the members."""
    weights = W[list(members)].mean(0)
    exp = np.exp(weights @ (x**2).ravel())
    return 2 * x * ((exp / exp.sum() - np.eye(3)[label]) @ weights).reshape(x.shape)


def over_scales(x, origin=0.5):
    return sum(2.0**-i * slope(origin + 2.0**-i * (x - origin)) for i in range(5)) / 5


def task(members=(0,), targeted=False, batch_size=4, seen=None):
    def member(index):
        def logits(x):
            (seen if seen is not None else []).append(len(x))
            return x.flatten(1).square() @ torch.tensor(W[index].T).float()

        return Surrogate(feint.Model(logits), torch.Size(SHAPE), CPU).facing(None, 3, CPU)

    pool = Pool((PARTNERS * 255).round().byte(), torch.tensor([1, 2]))
    setting = Setting(Threat(EPS), 1, batch_size, tuple(map(member, members)), pool=lambda: pool)
    label, blank = torch.tensor([1]), torch.zeros(1, 3)
    reply = Reply(X, label.bool(), label, blank, blank.bool())
    return Task(X, Goal(label, targeted), Draws.of(0, "a", CPU), torch.tensor([0]), setting, reply)


def gradient(attack, **options):
    work = task(**options)
    return parse(attack).gradient(X, work, work.draws).numpy()


def close(expected):
    return pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("attack", "steps", "momentum", "ahead"),
    [("fgsm", 1, 0, 0), ("i-fgsm", 10, 0, 0), ("mi-fgsm", 10, 1, 0), ("ni-fgsm", 10, 1, 1)],
)
def test_the_loop(attack, steps, momentum, ahead):
    x = X.double().numpy()
    z, m, a = x, 0 * x, EPS / steps
    for _ in range(steps):
        g = slope(z + ahead * a * m)
        m = momentum * m + g / np.abs(g).mean()
        z = np.clip(z + a * np.sign(m), x - EPS, x + EPS).clip(0, 1)
    assert parse(attack).craft(task()).numpy() == close(z)


def test_pgd_starts_at_random_within_the_ball():
    delta = parse("pgd:steps=1,step_size=1e-9").craft(task()) - X
    assert delta.abs().max() <= EPS + 1e-6
    assert delta.std() > EPS / 3


def test_targeted_and_logit_losses():
    assert gradient("mi-fgsm", targeted=True) == close(-slope(X.numpy()))
    assert gradient("mi-fgsm:loss=logit", targeted=True) == close(
        2 * X.numpy() * W[0, 1].reshape(SHAPE)
    )


def test_ensembles_fuse_logits_not_losses():
    assert gradient("mi-fgsm", members=(0, 1)) == close(slope(X.numpy(), (0, 1)))


@pytest.mark.parametrize(("origin", "zero"), [("grey", 0.5), ("black", 0)])
def test_sim_and_admix(origin, zero):
    assert gradient(f"sim:origin={origin}") == close(over_scales(X.numpy(), zero))
    # The pool's first image is of the attacked class, so all three partners are the second.
    mixed = (X + 0.2 * (PARTNERS[1] - zero)).numpy()
    assert gradient(f"admix:origin={origin}") == close(over_scales(mixed, zero))


@pytest.mark.parametrize(("origin", "zero", "sigma"), [("grey", 0.5, 0.1), ("black", 0, 0.2)])
@pytest.mark.parametrize("reading", ["all", "own"])
def test_cdam_equations_3_to_7(origin, zero, sigma, reading):
    x, noise = X.numpy(), sigma * task().draws.at("noise").normal(*SHAPE).numpy()
    first = over_scales(x, zero)
    for channel in range(3):
        padded = np.full_like(x, zero)
        padded[:, channel] = x[:, channel]
        first += over_scales(padded, zero) * (
            1 if reading == "all" else np.eye(3)[channel, :, None, None]
        )
    second = over_scales(x + noise, zero) + over_scales(x - noise, zero)
    found = gradient(f"cdam:origin={origin},channel_gradient={reading}")
    assert found == close(0.2 * first + 0.5 * second)


@pytest.mark.parametrize(("combined", "plain"), [("ccdam", "cdam"), ("caam", "admix")])
def test_combined_methods_are_the_plain_ones_with_dim_and_tim(combined, plain, fresh):
    def crafted(attack):
        options = {"surrogate": Likeness(), "victim": Whole(), "eps": 0.3, "out": fresh()}
        return [
            image
            for _, image in verdicts(feint.transfer(pictures(2), attack=attack, **options)).values()
        ]

    both = f"{plain}:diversity=0.5,kernel=7"
    assert isinstance(parse(combined), type(parse(plain)))
    assert parse(combined).model_dump() == parse(both).model_dump()
    assert crafted(f"{plain}:diversity=0.5") != crafted(both) != crafted(f"{plain}:kernel=7")


@pytest.mark.parametrize(
    ("attack", "passes"), [("sim", 50), ("admix", 150), ("cdam", 300), ("bsr", 200), ("sia", 200)]
)
def test_copies_are_counted_and_never_exceed_a_batch(attack, passes):
    seen = []
    work = task(batch_size=4, seen=seen)
    seen.clear()
    parse(attack).craft(work)
    assert (max(seen), sum(seen), int(work.passes)) == (4, passes, passes)


def test_tim_kernel():
    impulse = torch.zeros(1, 2, 9, 9)
    impulse[0, 0, 4, 4] = 1
    assert smoothed(impulse, 7)[0, :, 4, 4].tolist() == pytest.approx([0.15924, 0], abs=1e-5)
    expected = ndimage.gaussian_filter(
        pictures(1).numpy(), (0, 0, 1, 1), mode="constant", truncate=3
    )
    assert smoothed(pictures(1), 7).numpy() == close(expected)


def test_dim_is_resize_pad_resize_half_of_the_time():
    image = pictures(1, (1, 29, 29))
    allowed = [
        F.interpolate(
            F.pad(F.interpolate(image, r), (left, 32 - r - left, top, 32 - r - top), value=0.5), 29
        )
        for r in range(29, 32)
        for top in range(32 - r)
        for left in range(32 - r)
    ]
    results = diversified(image.expand(200, -1, -1, -1), Draws.of(0, range(200), CPU), 0.5, 0.5)
    changed = [result for result in results if not torch.equal(result, image[0])]
    assert 75 < len(changed) < 125
    assert all(any(torch.equal(result, option[0]) for option in allowed) for result in changed)


def test_bsr_without_rotation_only_swaps_strips():
    work, image = task(), pictures(1, (3, 6, 9))
    rolls = [image.roll((down, right), (2, 3)) for down in range(6) for right in range(9)]
    copies = [copy for _, copy in parse("bsr:degrees=0").copies(image, work, work.draws)]
    found = {
        i
        for copy in copies
        for i, roll in enumerate(rolls)
        if torch.allclose(copy, roll, atol=1e-5)
    }
    assert all(any(torch.allclose(copy, rolls[i], atol=1e-5) for i in found) for copy in copies)
    assert len(found) > 5


def test_sia_low_pass():
    block = pictures(2, (3, 10, 5))
    spectrum = fft.dctn(block.numpy(), axes=(2, 3))
    spectrum[:, :, 6:], spectrum[..., 3:] = 0, 0
    assert _changed(block, 8, 0, None).numpy() == close(fft.idctn(spectrum, axes=(2, 3)))


def test_a_transfer_run_has_a_row_for_each_surrogate_and_victim(fresh):
    surrogates, victims = [Likeness(seed=1), Likeness(seed=2)], [Whole(), Likeness(seed=2)]
    run = feint.transfer(
        pictures(),
        victim=victims,
        surrogate=surrogates,
        ensemble="also",
        attack="mi-fgsm",
        eps=0.1,
        out=fresh(),
    )
    assert len({row.key for row in run.rows}) == len(run.rows) == 6 * 3 * 2
    assert run.manifest["white_box"] == [["Likeness#2", "Likeness"], ["ensemble", "Likeness"]]
    assert {f.surrogate: f.mean_surrogate_passes for f in run.summary} == {
        "Likeness": 10, "Likeness#2": 10, "ensemble": 20
    }  # fmt: skip
    assert all(f.success_rate > 0.5 and f.mean_queries == 1 for f in run.summary)
