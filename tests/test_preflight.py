"""What a run finds out about its victim before it spends the budget."""

import pytest
import torch
from toys import Likeness, Observer, Whole, pictures, spent, verdicts

import feint
from feint.defences.aaa import AAA

MODEL, IMAGES = Whole(), pictures(8)
OPTIONS = {"eps": "24/255", "queries": 200}


def noisy(scale, finish=torch.clone):
    generator = torch.Generator().manual_seed(0)
    return lambda x: finish(MODEL(x) + scale * torch.randn(len(x), 4, generator=generator))


@pytest.mark.parametrize(
    ("model", "finding"),
    [
        (MODEL, None),
        (lambda x: MODEL(x).softmax(1), None),
        (lambda x: MODEL(x).argmax(1), None),
        (noisy(0.1), "at random"),
        (noisy(1, lambda scores: scores.argmax(1)), "at random"),
        (lambda x: MODEL(x).softmax(1).round(decimals=2), "rounded"),
        (lambda x: torch.eye(4)[MODEL(x).argmax(1)], "one-hot"),
        (lambda x: AAA().scores(MODEL(x)), "do not fall"),
    ],
)
def test_odd_victims_are_diagnosed_and_still_fooled(model, finding, fresh):
    victim = Observer(model)
    run = feint.attack(victim, IMAGES, out=fresh(), surrogate=Likeness(), **OPTIONS)
    assert [finding in text for text in run.findings] == [True] * bool(finding)
    assert spent(run) == len(victim.seen)
    plain = feint.attack(MODEL, IMAGES, out=fresh(), surrogate=Likeness(), **OPTIONS)
    assert run.summary[0].fooled >= plain.summary[0].fooled - 1 > 2


def test_chance_level_accuracy_is_refused_before_the_budget_is_spent(fresh):
    images, victim, out = pictures(80), Observer(MODEL), fresh()
    labels = torch.tensor([1, 0, 3, 2])[MODEL(images).argmax(1)]
    with pytest.raises(feint.Refusal, match=r"about chance.*--classes.*--mean"):
        feint.attack(victim, images, labels, out=out)
    assert len(victim.seen) < 80
    assert not out.exists()
    assert feint.attack(MODEL, images, labels, out=out, any_accuracy=True).complete


def test_an_accurate_model_is_not_checked_at_length(fresh):
    images = pictures(80)
    run = feint.attack(MODEL, images, MODEL(images).argmax(1), out=fresh(), eps=0, queries=1)
    assert max(row.overhead_queries for row in run.rows) <= 30


@pytest.mark.parametrize("squash", [lambda z: z, torch.sigmoid, lambda z: z.sigmoid().squeeze()])
def test_one_output_gives_the_verdicts_of_its_twin(squash, fresh):
    two = Whole(classes=2)

    def lead(x):
        return (two(x)[:, 1:] - two(x)[:, :1]) / 4

    runs = (
        feint.attack(model, IMAGES, out=fresh(), attack="square", **OPTIONS)
        for model in (lambda x: squash(lead(x)), lambda x: torch.cat([0 * lead(x), lead(x)], 1))
    )
    one, twin = ({(r.image, r.label, r.status, r.queries) for r in run.rows} for run in runs)
    assert one == twin
    assert "fooled" in {status for _, _, status, _ in one}


@pytest.mark.parametrize(
    "wrap", [lambda z: (z, z[:, :2]), lambda z: {"logits": z}, torch.squeeze, lambda z: z.tolist()]
)
def test_scores_are_found_in_what_models_return(wrap, fresh):
    options = OPTIONS | {"attack": "square", "batch_size": 2}
    wrapped, plain = (
        feint.attack(feint.Model(model, "m"), IMAGES, out=fresh(), **options)
        for model in (lambda x: wrap(MODEL(x)), MODEL)
    )
    assert verdicts(wrapped) == verdicts(plain)


def test_a_model_that_exits_gives_errors(fresh):
    def leaving(x):
        if not all(any(image.equal(clean) for clean in IMAGES) for image in x):
            raise SystemExit(0)
        return MODEL(x)

    run = feint.attack(leaving, IMAGES, out=fresh(), attack="square")
    assert {row.status for row in run.rows} == {"error"}
    assert not run.passes(0.1)


def test_noise_alone_fools_no_unlabelled_image(fresh):
    run = feint.attack(noisy(1), pictures(12), out=fresh(), attack="square", eps=0, queries=10)
    assert run.summary[0].fooled == 0
