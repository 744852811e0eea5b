"""Models that answer in other forms, or badly. A broken one must never read as robust."""

import itertools

import pytest
import timm
import torch
import torchvision
from torch import nn
from toys import Likeness, Observer, Whole, convnet, pictures, png, spent, verdicts

import feint
from feint.models.loading import load

MODEL, CPU = Whole(), torch.device("cpu")


@pytest.fixture
def audit(fresh):
    def run(model, images=None, labels=None, **options):
        options = {"attack": "square", "eps": 0.1, "queries": 60, "out": fresh()} | options
        return feint.attack(model, pictures() if images is None else images, labels, **options)

    return run


def outcomes(run):
    return sorted((row.image, row.status, row.queries) for row in run.rows)


def test_misclassified_images_are_not_successes(audit):
    labels = MODEL(pictures(10)).argmax(1)
    labels[:3] = (labels[:3] + 1) % 4
    (f,) = audit(MODEL, pictures(10), labels, eps=0).summary
    assert (f.fooled, f.resisted, f.clean_error, f.robust_accuracy) == (0, 7, 3, 0.7)


def test_a_run_with_nothing_to_attack_has_no_success_rate(audit):
    run = audit(MODEL, labels=(MODEL(pictures()).argmax(1) + 1) % 4)
    assert run.summary[0].success_rate is None
    assert "wrong on 6 of 6" in run.warnings[0]


@pytest.mark.parametrize(
    "form", [lambda z: z.softmax(1), lambda z: z.log_softmax(1), torch.Tensor.numpy]
)
def test_probabilities_and_arrays_give_the_logits_results(audit, form):
    assert outcomes(audit(lambda x: form(MODEL(x)))) == outcomes(audit(MODEL))


def test_nan_on_perturbed_images_is_an_error(audit):
    clean = pictures()

    def fragile(x):
        known = (x[:, None] == clean).flatten(2).all(2).any(1, keepdim=True)
        return torch.where(known, MODEL(x), torch.nan)

    run = audit(fragile)
    assert {row.status for row in run.rows} == {"error"}
    assert run.summary[0].robust_accuracy is None
    assert "NaN" in run.warnings[0]


def test_one_image_that_crashes_the_model_spares_the_rest(audit):
    def touchy(x):
        if ((x - pictures()[2]).abs().flatten(1).amax(1) < 0.2).any():
            raise ValueError("not this one")
        return MODEL(x)

    victim = Observer(touchy)
    run = audit(victim)
    expected = outcomes(audit(MODEL))
    expected[2] = ("00002", "error", 0)
    assert outcomes(run) == expected
    assert spent(run) == len(victim.seen)


def test_a_lucky_answer_is_not_a_success(audit):
    calls = itertools.count()

    def erratic(x):
        wrong = torch.tensor([next(calls) % 4 == 3 for _ in x])
        return torch.stack([~wrong, wrong], 1) * 3.0

    victim = Observer(erratic)
    run = audit(victim, pictures(1))
    assert run.rows[0].status == "resisted"
    assert spent(run) == len(victim.seen)


def test_a_noisy_victim_is_confirmed_ten_times(audit):
    run = audit(lambda x: MODEL(x) + 0.05 * torch.rand(len(x), 4))
    assert min(row.overhead_queries for row in run.rows if row.status == "fooled") == 7 + 10


def test_models_that_view_or_overwrite_their_input(audit):
    class Rough(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Conv2d(3, 3, 1)

        def forward(self, x):
            return MODEL(x.mul_(2).view(len(x), -1) / 2)

    assert outcomes(audit(Rough())) == outcomes(audit(MODEL))


def test_double_precision_victims_and_surrogates_that_end_in_softmax(audit):
    plain = audit(MODEL, surrogate=Likeness(), attack="mi-fgsm")
    other = audit(Likeness(seed=0).double(), attack="square")
    assert other.summary[0].fooled
    softened = nn.Sequential(Likeness(), nn.Softmax(1))
    assert verdicts(audit(MODEL, surrogate=softened, attack="mi-fgsm")) == verdicts(plain)


def test_mean_and_std_equal_normalising_inside(audit):
    def normalising(model):
        return feint.Model(lambda x: model(x / 2 + 0.5), "m", mean=[0.5] * 3, std=[0.5] * 3)

    outside = audit(normalising(MODEL), surrogate=normalising(Likeness()), attack="gfcs")
    inside = audit(feint.Model(MODEL, "m"), surrogate=Likeness(), attack="gfcs")
    assert verdicts(outside) == verdicts(inside)


@pytest.mark.parametrize(
    ("model", "options", "message", "sent"),
    [
        (MODEL, {"eps": 8}, "8/255", 0),
        (MODEL, {"eps": None, "norm": "l2"}, "its own --eps", 0),
        (MODEL, {"attack": "squrae"}, "unknown attack", 0),
        (MODEL, {"attack": "square:q=1"}, "no setting 'q'", 0),
        (MODEL, {"attack": "tim:kernel=4"}, "odd", 0),
        (MODEL, {"attack": "gfcs"}, "--surrogate", 0),
        (MODEL, {"attack": "difattack"}, "feint train", 0),
        (MODEL, {"attack": "gfcs", "surrogate": lambda x: MODEL(x).detach()}, "differentiate", 0),
        (MODEL, {"attack": "admix", "surrogate": Likeness(), "images": pictures(1)}, "only one", 0),
        (MODEL, {"queries": 0}, "queries", 0),
        (MODEL, {"budget": 5}, "no setting 'budget'", 0),
        (MODEL, {"device": "tpu9"}, "device", 0),
        (MODEL, {"images": pictures() * 255}, "Divide", 0),
        (MODEL, {"images": pictures() - 0.5}, "normalisation", 0),
        (MODEL, {"images": pictures() * torch.nan}, "range", 0),
        (MODEL, {"labels": [0, 1]}, "2 labels for 6", 0),
        (MODEL, {"target": "cat", "classes": list("abcd")}, "target 'cat'", 0),
        (MODEL, {"target": "cat"}, "target 'cat'", 1),
        (MODEL, {"target": 4}, "0 to 3", 1),
        (MODEL, {"labels": [1, 2, 3, 4, 1, 2]}, "--label-base 1", 1),
        (MODEL, {"attack": "cdam", "surrogate": Likeness(classes=5)}, "victim's classes", 1),
        (lambda x: MODEL(x).argmax(1), {}, "only labels", 1),
        (lambda x: torch.eye(4)[MODEL(x).argmax(1)], {}, "only labels", 1),
        (lambda x: MODEL(x)[:, :1] * 0 + 0.7, {}, "one number", 1),
        (lambda x: MODEL(x).topk(2), {}, "--classes", 1),
        (lambda x: MODEL(x) * torch.nan, {}, "NaN", 4),
        (MODEL, {"size": 5}, "--size", 8),
    ],
)
def test_refusals_come_early_and_leave_nothing(audit, fresh, model, options, message, sent):
    victim, out = Observer(model), fresh()
    with pytest.raises(feint.Refusal, match=message):
        audit(victim, out=out, **options)
    assert len(victim.seen) <= 10 * sent
    assert not out.exists()


def test_kinds_of_target(audit):
    order = MODEL(pictures()).argsort(1, descending=True)

    def targets(target, **options):
        rows = audit(MODEL, target=target, queries=1, **options).rows
        return [row.target for row in sorted(rows, key=lambda row: row.image)]

    assert targets("runner-up") == order[:, 1].tolist()
    assert targets(order[:, 3]) == order[:, 3].tolist()
    assert targets("C", classes=list("abcd")) == [2] * 6
    assert targets("random") == targets("random", batch_size=2) != targets("random", seed=1)
    assert (torch.tensor(targets("random")) != order[:, 0]).all()


def test_models_from_files_and_modules(tmp_path, audit):
    (tmp_path / "m.py").write_text(
        "from toys import Whole\nnet = Whole()\nscore = lambda x: net(x)\n"
    )
    expected = outcomes(audit(MODEL))
    for text in (f"{tmp_path}/m.py:net", f"{tmp_path}/m.py:score", "toys:Whole"):
        assert outcomes(audit(text)) == expected
    for text in (
        "m",
        "absent.py:net",
        f"{tmp_path}/m.py:other",
        "absent:net",
        "timm:absent",
        "toys:SHAPE",
    ):
        with pytest.raises(feint.Refusal):
            audit(text)


def test_library_models_bring_their_preprocessing(monkeypatch):
    create, build = timm.create_model, torchvision.models.get_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name))
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, weights: build(name))
    vit, squeezenet = load("timm:vit_tiny_patch16_224", CPU), load("torchvision:squeezenet1_1", CPU)
    white = torch.ones(1, 3, 30, 40)
    assert torch.allclose(vit.preprocess(white), torch.ones(1, 3, 224, 224))
    assert squeezenet.preprocess(white)[0, 0, 9, 9] == pytest.approx((1 - 0.485) / 0.229)
    assert vit.names.title(864) == squeezenet.names.title(864) == "tow truck"


def test_images_are_resized_before_eps_applies(audit):
    run = audit(feint.Model(convnet(), size=(10, 14)), pictures(6, (3, 30, 30)), eps=0.4)
    assert {png(run.path / row.clean_file).shape for row in run.rows if row.clean_file} == {
        (1, 3, 10, 14)
    }
