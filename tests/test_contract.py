"""What every attack promises, observed from outside."""

import copy
import random

import numpy as np
import pytest
import torch
from toys import SHAPE, Calls, Likeness, Observer, Whole, convnet, pictures, png, spent, verdicts

import feint

ATTACKS = [entry.name for entry in feint.list()]
VARIANTS = ["square:start_from=transfer", "difattack:start_from=transfer", "guided:label-only"]
VARIANTS += ["simba:basis=pixel"]
LABEL_ONLY = {"rays", "hopskipjump", "adba"}


@pytest.fixture(params=ATTACKS + VARIANTS)
def name(request):
    return request.param


@pytest.fixture
def audit(name, weights, fresh):
    """Runs the attack, and returns the run with everything that the victim saw."""

    def run(shape=SHAPE, classes=4, model=None, images=None, **options):
        model, text = model or Whole(shape, classes), name
        if (kind := name.partition(":")[0]) in ("difattack", "cg-attack"):
            text += f"{',' if ':' in name else ':'}weights={weights(shape[0], kind)}"
        victim = Observer(model)
        if name == "guided:label-only":
            victim, text = Observer(lambda x: model(x).argmax(1)), "guided"
        defaults = {
            "surrogate": [Likeness(shape, classes, 1), Likeness(shape, classes, 2)],
            "eps": "24/255",
            "queries": 400 if name in LABEL_ONLY else 80,
            "effort": 0.2,
        }
        images = pictures(6, shape) if images is None else images
        result = feint.attack(victim, images, out=fresh(), attack=text, **defaults | options)
        assert [row.reason for row in result.rows if row.status == "error"] == []
        assert len(result.rows) == len(images)
        assert spent(result) == len(victim.seen)
        return result, victim.seen

    return run


def faint(count, shape=SHAPE):
    """Near grey the classes are close, so that a small radius is enough for any attack."""
    return ((0.5 + (pictures(count, shape) - 0.5) / 8) * 255).round() / 255


def check_files(run, model, eps, order):
    fooled = [row for row in run.rows if row.status == "fooled"]
    for row in fooled:
        clean, adversarial = png(run.path / row.clean_file), png(run.path / row.adversarial_file)
        distance = (adversarial - clean).double().flatten().norm(order).item() / 255
        assert distance <= eps + 1e-12
        assert row.distance == pytest.approx(distance)
        assert model(clean / 255).argmax() == row.label
        assert model(adversarial / 255).argmax() == row.prediction != row.label
        assert row.target in (None, row.prediction)
    return len(fooled)


@pytest.mark.parametrize("budget", [1, 2, 17])
def test_budget_is_hard(audit, budget):
    run, seen = audit(queries=budget, eps="1/255")
    assert "resisted" in {row.status for row in run.rows}
    assert all(1 <= row.queries <= budget for row in run.rows)
    preflight, confirmations = 32, sum(row.status == "fooled" for row in run.rows)
    assert len(seen) <= 6 * budget + 6 + preflight + confirmations


def test_finished_images_are_not_queried_again(audit):
    run, seen = audit()
    model, images = Whole(), pictures()
    sent = torch.stack(seen)
    assert torch.equal(sent, (sent * 255).round() / 255)
    assert sent.min() >= 0
    assert sent.max() <= 1
    fooled = [row for row in run.rows if row.status == "fooled"]
    assert fooled
    for row in fooled:
        near = (sent - images[int(row.image)]).abs().flatten(1).amax(1) < 24.5 / 255
        wins = sent[near & (model(sent).argmax(1) != row.label)]
        # The success and its confirmation are the last that is seen of this image.
        assert len(wins) == 2
        assert torch.equal(wins, sent[near][-2:])
        assert torch.equal(wins[0], png(run.path / row.adversarial_file)[0] / 255)


@pytest.mark.parametrize(("eps", "norm", "order"), [(0.03, "linf", np.inf), (1.3, "l2", 2)])
def test_saved_files_are_within_eps_and_fool(audit, eps, norm, order):
    run, _ = audit(eps=eps, norm=norm, images=faint(6))
    assert check_files(run, Whole(), eps, order) > 0


def test_targeted(audit):
    run, _ = audit(target=2, images=faint(10))
    assert check_files(run, Whole(), 24 / 255, np.inf) > 0
    for row in run.rows:
        assert (row.status == "skipped") == (row.label == 2)


@pytest.mark.parametrize(
    ("shape", "classes"), [((3, 7, 20), 4), ((1, 13, 9), 3), ((3, 8, 8), 2), ((3, 1, 1), 3)]
)
@pytest.mark.parametrize(("eps", "norm", "order"), [(0.2, "linf", np.inf), (1.5, "l2", 2)])
def test_odd_inputs_work_or_are_refused_by_name(audit, name, shape, classes, eps, norm, order):
    if shape[0] == 1 and name in ("cdam", "ccdam"):
        with pytest.raises(feint.Refusal, match=f"{name}.*3 channels"):
            audit(shape, classes)
        return
    queries = 150 if name in LABEL_ONLY else 30
    run, _ = audit(shape, classes, images=faint(6, shape), eps=eps, norm=norm, queries=queries)
    assert check_files(run, Whole(shape, classes), eps, order) > 0 or shape == (3, 1, 1)


def test_the_caller_is_left_as_found(audit):
    model, surrogate, images = convnet(), convnet(seed=1), pictures()
    model[2].eval()
    before = copy.deepcopy((model, surrogate, images))
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    with torch.no_grad():
        run, _ = audit(model=model, surrogate=surrogate, images=images, queries=10)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states[1:]
    assert torch.equal(images, before[2])
    for now, then in zip((model, surrogate), before, strict=False):
        assert [m.training for m in now.modules()] == [m.training for m in then.modules()]
        assert all(
            map(torch.equal, now.state_dict().values(), then.state_dict().values(), strict=True)
        )
        assert all(p.requires_grad and p.grad is None for p in now.parameters())
        assert not any(m._forward_hooks for m in now.modules())
    labels = before[0].eval()(images).argmax(1).tolist()
    assert [row.label for row in sorted(run.rows, key=lambda row: row.image)] == labels


def test_results_do_not_depend_on_batch_size(audit):
    runs = [audit(batch_size=size, eps="12/255", queries=40)[0] for size in (None, 1, 4)]
    first, *others = results = [verdicts(run) for run in runs]
    for result in results:
        for row, _ in result.values():
            # The preflight is billed to whichever image finishes first.
            row.pop("overhead_queries", None)
    assert others == [first, first]
    assert len({spent(run) for run in runs}) == 1


def test_a_constant_model_resists(audit):
    constant = Whole()
    constant.weight.data.zero_()
    run, seen = audit(model=lambda x: constant(x) + torch.arange(4), queries=25)
    assert {row.status for row in run.rows} == {"resisted"}
    assert torch.stack(seen).isfinite().all()


def test_no_step_loops_over_the_images(audit, monkeypatch):
    """A GPU would wait for such a loop. Reading an image and writing its row take 60 calls."""
    monkeypatch.setattr("feint.core.draws._DENSE", 1 << 30)  # As on a GPU.
    counts, model = [], Whole()
    model.weight.data.zero_()
    for count in (2, 64, 128):  # The first run may train weights. The others fill the pool.
        with Calls() as calls:
            audit(model=model, images=pictures(count), queries=24, batch_size=4096)
        counts.append(calls.names.total())
    assert (counts[2] - counts[1]) / 64 < 70


@pytest.mark.cuda
def test_cuda(audit):
    run, _ = audit(model=Whole().cuda(), device="cuda")
    assert check_files(run, Whole(), 24 / 255, np.inf) > 0
