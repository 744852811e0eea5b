"""Radii, defences, tags and the total cap, observed from outside."""

import json

import numpy as np
import pytest
import torch
from toys import Likeness, Observer, Whole, pictures, png, spent
from typer.testing import CliRunner

import feint
from feint.cli.app import app

MODEL, IMAGES = Whole(), pictures(10)
TAGGER = Whole(classes=12)


def test_a_success_is_reused_at_larger_radii(fresh):
    victim = Observer(MODEL)
    run = feint.attack(victim, IMAGES, out=fresh(), eps="24/255,4/255,12/255", queries=60)
    assert run.complete
    assert spent(run) == len(victim.seen)
    assert [round(255 * verdict.eps) for verdict in run.verdicts] == [4, 12, 24]
    first, second, third = (verdict.fooled for verdict in run.verdicts)
    assert 0 < first < second < third
    for row in (row for row in run.rows if row.status == "fooled"):
        assert row.distance <= row.eps + 1e-9
        larger = [other for other in run.rows if other.image == row.image and other.eps > row.eps]
        found = {(other.queries, other.cost, other.adversarial_file) for other in larger}
        assert found <= {(0, row.cost, row.adversarial_file)}
    assert feint.verify(run, victim).checked == third


def coarse(pixels):
    return (pixels * 3).round() / 3


@pytest.mark.parametrize("mode", ["through", "afterwards"])
def test_a_defence_stands_where_its_mode_says(mode, fresh):
    victim, labels = Observer(MODEL), MODEL(IMAGES).argmax(1)
    options = {"eps": "24/255", "queries": 60, "attack": "square", "defence_mode": mode}
    run = feint.attack(victim, IMAGES, labels, out=fresh(), defence="bit-depth:bits=2", **options)
    assert spent(run) == len(victim.seen)
    assert all(torch.allclose(x, coarse(x)) for x in victim.seen) == (mode == "through")
    right = MODEL(coarse(IMAGES)).argmax(1) == labels
    assert run.verdicts[0].clean_accuracy == pytest.approx(right.float().mean().item())
    fooled = [row for row in run.rows if row.status == "fooled"]
    assert fooled
    for row in fooled:
        assert MODEL(coarse(png(run.path / row.adversarial_file) / 255)).argmax() != row.label
    assert any("undid" in (row.reason or "") for row in run.rows) == (mode == "afterwards")
    assert feint.verify(run, victim).ok


def tags(pixels):
    """The five most confident of twelve, by name."""
    top = (TAGGER(pixels) / 8).sigmoid().topk(5)
    return [
        {f"tag {index}": score for index, score in zip(*row, strict=True)}
        for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def listed(run, name):
    return [*tags(png(run.path / name) / 255)[0]]


@pytest.mark.parametrize("attack", ["auto", "square"])
def test_the_top_tags_are_removed(attack, fresh):
    model = feint.Model(tags, outputs="tags")
    options = {"eps": "64/255", "queries": 300, "remove_top": 3, "attack": attack}
    run = feint.attack(model, IMAGES[:4], out=fresh(), **options)
    fooled = [row for row in run.rows if row.status == "fooled"]
    assert len(fooled) > 1
    for row in fooled:
        before, after = listed(run, row.clean_file), listed(run, row.adversarial_file)
        assert (row.label, row.prediction) == (before[0], after[0])
        assert not {*before[:3]} & {*after[:3]}
    assert feint.verify(run, model).fooling == len(fooled)


def test_the_runner_up_tag_is_promoted(fresh):
    model = feint.Model(tags, outputs="tags")
    run = feint.attack(
        model, IMAGES[:4], out=fresh(), eps="32/255", target="runner-up", queries=200
    )
    assert {row.status for row in run.rows} == {"fooled"}
    for row in run.rows:
        assert listed(run, row.clean_file)[1] == row.target == listed(run, row.adversarial_file)[0]


def test_a_target_that_no_reply_holds_is_an_error(fresh):
    model = feint.Model(tags, outputs="tags")
    run = feint.attack(model, IMAGES[:2], out=fresh(), target="tga 3", queries=5)
    assert {row.status for row in run.rows} == {"error"}


def test_the_cap_holds_across_resumes_and_every_query_is_billed(fresh):
    victim, out = Observer(MODEL), fresh()
    options = {"attack": "square", "eps": "8/255", "queries": 40, "out": out}
    model = feint.Model(victim, identity="counted")
    for cap in (70, 70, 150):
        with pytest.raises(feint.Halt, match="max-total-queries"):
            feint.attack(model, IMAGES, max_total_queries=cap, **options)
        assert cap - 10 < len(victim.seen) <= cap
    assert not feint.Run.open(out).passes(0)
    run = feint.attack(model, IMAGES, **options)
    assert run.complete
    assert spent(run) == len(victim.seen)


def test_running_out_of_memory_halves_the_batch(fresh):
    def cramped(model, most):
        def call(pixels):
            if len(pixels) > most:
                raise torch.OutOfMemoryError
            return model(pixels)

        return call

    options = {"eps": "12/255", "queries": 30, "effort": 0.2}
    victim = Observer(cramped(MODEL, 3))
    run = feint.attack(victim, IMAGES, out=fresh(), surrogate=cramped(Likeness(), 2), **options)
    roomy = feint.attack(MODEL, IMAGES, out=fresh(), surrogate=cramped(Likeness(), 99), **options)
    assert spent(run) == len(victim.seen)
    found, expected = ({(r.image, r.status, r.queries) for r in one.rows} for one in (run, roomy))
    assert found == expected


def test_the_gate_and_the_json(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES.numpy())
    words = ["attack", "toys:Whole", f"{tmp_path}/set.npz", "--eps", "12/255", "--queries", "30"]

    def call(*more):
        return CliRunner().invoke(app, [*words, "--out", f"{tmp_path}/run", *more])

    robust = json.loads(call("--json").stdout)["verdicts"][0]["robust_accuracy"]
    assert 0 < robust < 1
    assert call("--fail-under", str(robust)).exit_code == 0
    assert call("--fail-under", f"{100 * robust + 1}%").exit_code == 4
    assert call("--fail-under", "40").exit_code == 2
    assert feint.Run.open(tmp_path / "run").command == " ".join(["feint", *words, "--out", "run"])

    (tmp_path / "new.py").write_text("from toys import Whole\nmodel = Whole()")
    checking = ["verify", f"{tmp_path}/run", f"{tmp_path}/new.py:model"]
    assert CliRunner().invoke(app, checking).exit_code == 0
    assert CliRunner().invoke(app, [*checking, "--fail-under", "0.5"]).exit_code == 4
