import math

import pytest
import torch
from toys import pictures

import feint
from feint.audit.summary import Row, figures, wilson
from feint.core.classes import Classes, imagenet
from feint.core.draws import Draws, splitmix
from feint.core.goal import Goal
from feint.core.threat import Threat

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("eps", "levels"), [("8/255", 8), (8 / 255, 8), (0.03, 7), ("0.05", 12), (0, 0)]
)
def test_linf_projection_reaches_the_last_whole_level(eps, levels):
    clean = torch.full((1, 1, 1, 2), 100 / 255)
    moved = Threat.parse(eps).project(clean + torch.tensor([1.0, -1.0]), clean)
    assert (moved * 255).round().flatten().tolist() == [100 + levels, 100 - levels]


@pytest.mark.parametrize("eps", [0.02, 0.05, 0.5, 2.0])
def test_l2_projection_stays_inside_and_uses_the_radius(eps):
    clean, threat = ((0.3 + 0.4 * pictures(20)) * 255).round() / 255, Threat(eps, "l2")
    moved = threat.project(clean + (pictures(20, seed=1) - 0.5).sign(), clean)
    distances = ((moved * 255).round() - (clean * 255).round()).flatten(1).double().norm(
        dim=1
    ) / 255
    assert 0.95 * eps < distances.min() <= distances.max() <= eps + 1e-10
    assert torch.equal(threat.project(moved, clean), moved)


@pytest.mark.parametrize(
    ("eps", "message"),
    [
        (8, "8/255"),
        (0.001, "grey level"),
        (-1, "negative"),
        ("nan", "not a number"),
        ("1/0", "not a"),
    ],
)
def test_unusable_radii_are_refused(eps, message):
    with pytest.raises(feint.Refusal, match=message):
        Threat.parse(eps)


def test_splitmix_matches_the_reference_generator():
    outputs = [value % 2**64 for value in splitmix(torch.tensor([0]), 3)[0].tolist()]
    assert outputs == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize("count", [300, 3000])
def test_draws_are_keyed_and_well_spread(count):
    together = Draws.of(0, "abcdefgh", CPU).at(3, "site")
    values = together.normal(count)
    assert torch.equal(values[2], Draws.of(0, "c", CPU).at(3, "site").normal(count)[0])
    assert values.mean().abs() < 0.07
    assert values.std() == pytest.approx(1, abs=0.05)
    others = [Draws.of(1, "a", CPU).at(3, "site"), together[:1].at(0), together[1:2]]
    for other in others:
        assert (values[0] * other.normal(count)[0]).mean().abs() < 0.2


def test_margins_of_equation_4():
    scores, classes = torch.tensor([[3.0, 1.0, 0.5], [0.0, 2.0, 5.0]]), torch.tensor([0, 1])
    assert Goal(classes, False).margin(scores).tolist() == [2, -3]
    assert Goal(classes, True).margin(scores).tolist() == [-2, 3]
    odds = 3 - math.log(math.exp(1) + math.exp(0.5))
    assert Goal(classes, False).log_odds(scores)[0] == pytest.approx(odds)


def test_class_names_match_by_synonym_but_never_ambiguously():
    assert Classes(("Sea lion", "cat, kitty")).positions(["kitty", "sea_lion", "dog"]) == [1, 0, -1]
    assert imagenet().find("n01440764") == imagenet().find("Tench") == 0
    assert imagenet().find("espresso") == 967
    assert Classes(("crane, bird", "crane, machine")).find("crane") is None


def test_figures():
    outcomes = [("fooled", 2), ("fooled", 6), ("resisted", 100), ("clean_error", 0), ("error", 50)]
    f = figures([Row(image="", attack="", victim="", status=s, queries=q) for s, q in outcomes])
    assert (f.success_rate, f.clean_accuracy, f.robust_accuracy) == (2 / 3, 3 / 4, 1 / 4)
    assert (f.mean_queries, f.mean_queries_of_successes, f.total_queries) == (36, 4, 158)
    assert wilson(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
