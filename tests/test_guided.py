"""The parts of the guided search, and what `auto` makes of a victim."""

import numpy as np
import pytest
import timm
import torch
from toys import SHAPE, Likeness, Observer, Whole, convnet, pictures, spent, verdicts

import feint
from feint.attacks.guided.portfolio import Portfolio
from feint.attacks.guided.secants import Secants, _prior
from feint.audit import surrogates
from feint.core.draws import Draws
from feint.models.surrogate import Surrogate

CPU, MODEL = torch.device("cpu"), Whole()


@pytest.fixture
def queries(fresh):
    """Mean queries, on images that take some finding."""

    def run(model=MODEL, **options):
        options = {"eps": "16/255", "queries": 300, "effort": 0.5, "out": fresh()} | options
        return feint.attack(model, pictures(16), **options).summary[0].mean_queries

    return run


def test_secants_are_ridge_regression_over_the_latest_steps():
    generator = torch.Generator().manual_seed(0)
    steps, jacobian = (
        torch.randn(9, 1, 1, 3, 3, generator=generator),
        torch.randn(9, 2, generator=generator),
    )
    secants = Secants.empty(steps[0], 2, window=6)
    for step in steps:
        secants.add(step, step.flatten(1) @ jacobian)
    found = secants.gradient(torch.tensor([[1.0, -1.0]]), steps[0]).flatten().numpy()

    # The same estimate in its primal form, over the pixels rather than over the steps.
    rows = steps[3:].flatten(1).numpy()
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    trust = rows.T / (0.2 + 0.008 * np.arange(5, -1, -1))
    prior = _prior(torch.eye(9).view(9, 1, 3, 3)).flatten(1).numpy()
    slopes = rows @ (jacobian[:, 0] - jacobian[:, 1]).numpy()
    assert found == pytest.approx(
        np.linalg.solve(trust @ rows + np.linalg.inv(prior), trust @ slopes), abs=1e-4
    )


def test_the_portfolio_moves_to_what_pays():
    draws = Draws.of(0, range(100), CPU)
    portfolio = Portfolio(
        torch.tensor([[3, 0.5, 0.5, 0.5]] * 100), torch.ones(100, 4), torch.zeros(100)
    )
    for t in range(200):
        moves = portfolio.choose([True] * 4, True, draws.at(t))
        portfolio = portfolio.updated(moves, torch.where(moves == 2, 1.0, -1.0), t)
    assert (moves == 2).float().mean() > 0.75
    assert portfolio.choose([True, True, False, False], True, draws).max() < 2


def test_learning_from_replies_saves_queries(queries):
    options = {"surrogate": convnet(seed=3), "target": "runner-up"}
    assert queries(attack="guided", **options) < 0.8 * queries(attack="guided:memory=0", **options)


def test_good_surrogates_help_and_flat_ones_cost_little(queries):
    square, flat = queries(attack="square"), Likeness()
    flat.weight.data.zero_()
    assert queries(surrogate=Likeness()) < square / 2
    assert queries(surrogate=flat) < 1.5 * square


def test_classes_are_matched_by_name(fresh):
    victim, likeness = feint.Model(MODEL, classes=list("abcd")), Likeness()
    # Another order, a class missing, and one that the victim lacks.
    other = feint.Model(lambda x: likeness(x)[:, [3, 0, 2, 1]], classes=list("DxCB"))
    run = feint.attack(
        victim, pictures(12), surrogate=other, target="c", eps=0.25, queries=1, out=fresh()
    )
    assert run.summary[0].success_rate > 0.8
    with pytest.raises(feint.Refusal, match="has 3 of them"):
        feint.attack(victim, pictures(), surrogate=other, attack="gfcs", out=fresh())


@pytest.mark.parametrize(
    ("form", "surrogate", "said"),
    [
        (lambda z: z, "none", "guided, since the model returns all its scores. Surrogates: none"),
        (lambda z: z.softmax(1).topk(2), Likeness(), "top scores. Surrogates: Likeness (same"),
        (lambda z: z.topk(1), Likeness(classes=7), "Likeness (0 classes shared)"),
        (lambda z: z.argmax(1), Likeness(), "from the transferred example"),
        (lambda z: z.argmax(1), Likeness(classes=7), "only labels"),
        (lambda z: z.argmax(1).numpy(), None, "boundary search"),
    ],
)
def test_auto_says_what_it_chose(fresh, capsys, form, surrogate, said):
    victim = Observer(lambda x: form(MODEL(x)))
    run = feint.attack(
        victim, pictures(), surrogate=surrogate, classes=4, eps=0.2, queries=200, out=fresh()
    )
    assert said in capsys.readouterr().err
    assert run.summary[0].success_rate > 0.8
    assert {row.attack for row in run.rows} == {"auto"}
    assert spent(run) == len(victim.seen)


def test_a_target_that_cannot_be_reached_from_labels_is_an_error(fresh):
    never_three = lambda x: MODEL(x)[:, :3].argmax(1)  # noqa: E731
    run = feint.attack(never_three, pictures(), target=3, queries=300, out=fresh())
    assert {row.status for row in run.rows} == {"error"}
    assert "target class" in run.warnings[0]


def test_default_surrogates_suit_the_size_and_are_never_the_victim(fresh, monkeypatch):
    fetched = []

    def hub(text, device):
        fetched.append(text)
        return feint.Model(convnet(seed=surrogates.DEFAULTS.index(text)), text)

    def names(side, **options):
        run = feint.attack(
            convnet(seed=1),
            pictures(1, (3, side, side)),
            queries=1,
            effort=0.1,
            out=fresh(),
            **options,
        )
        return [model["name"] for model in run.manifest["settings"]["surrogates"]]

    monkeypatch.setattr(surrogates, "load", hub)
    assert names(32) == names(70, surrogate="none") == names(70, attack="square") == fetched == []
    assert names(70) == [surrogates.DEFAULTS[index] for index in (0, 2, 3)]


def test_effort_scales_the_passes(fresh):
    def passes(effort):
        run = feint.attack(
            MODEL, pictures(), surrogate=Likeness(), effort=effort, queries=1, out=fresh()
        )
        return run.summary[0].mean_surrogate_passes

    assert (passes(0.5), passes(2)) == (10, 40)


def test_surrogate_data_teaches_a_backbone_the_victims_classes(fresh):
    backbone = Likeness(classes=30, seed=4)
    data = torch.cat([pictures(12), pictures(600, seed=7)])

    def run(**options):
        return feint.attack(
            MODEL, pictures(12), surrogate=backbone.forward, target=1, eps=0.3, queries=1, **options
        )

    out = fresh()
    taught = run(surrogate_data=(data, MODEL(data).argmax(1)), out=out)
    assert taught.summary[0].success_rate > run(out=fresh()).summary[0].success_rate + 0.4
    assert taught.manifest["settings"]["surrogate_data"]["count"] == 600
    assert verdicts(run(surrogate_data=(data, MODEL(data).argmax(1)), out=fresh())) == verdicts(
        taught
    )
    with pytest.raises(feint.Refusal, match="surrogate_data"):
        run(out=out)
    with pytest.raises(feint.Refusal, match="labelled images"):
        run(surrogate_data=data, out=fresh())


@pytest.mark.parametrize(("name", "side"), [("test_resnet", 64), ("test_vit", 160)])
def test_inner_features_of_real_architectures_can_be_differentiated(name, side):
    surrogate = Surrogate(feint.Model(timm.create_model(name)), torch.Size([3, side, side]), CPU)
    pixels = pictures(2, (3, side, side)).requires_grad_()
    maps = surrogate.features(pixels)
    assert len(maps) >= 3
    for layer in maps:
        assert layer.dim() == 4
        assert torch.autograd.grad(layer.square().sum(), pixels, retain_graph=True)[0].any()


def test_transfer_auto_needs_no_shared_classes(fresh):
    options = {"victim": MODEL, "surrogate": Likeness(SHAPE, 5), "eps": 0.3, "out": fresh()}
    (figures,) = feint.transfer(pictures(), **options).summary
    assert figures.success_rate > 0.5
    assert figures.mean_surrogate_passes == 60


def test_targeted_transfer_without_the_target_class_is_refused(fresh):
    with pytest.raises(feint.Refusal, match="target class"):
        feint.transfer(
            pictures(), victim=MODEL, surrogate=Likeness(SHAPE, 5), target=1, out=fresh()
        )
