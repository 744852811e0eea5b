"""Captured graphs give the answers of plain calls, and a full GPU does not end a run."""

import pytest
import torch
from test_faster import CALLS, Branching, Counting, Slow, hooked
from torch import nn
from toys import Likeness, Observer, Whole, convnet, pictures, spent, verdicts

import feint
from feint.core.graphs import Graphs
from feint.models.victim import Victim

pytestmark = pytest.mark.cuda


def test_replays_follow_their_inputs_without_python():
    graphs, calls = Graphs(), []

    def shade(images, factors, power):
        calls.append(power)
        return (images * factors[:, None, None, None]) ** power

    def check(count, power, seed):
        images, factors = pictures(count, seed=seed).cuda(), torch.rand(count).cuda()
        return graphs(shade, images, factors, power), (images * factors.view(-1, 1, 1, 1)) ** power

    pairs = [check(5, 2, 0), check(200, 2, 1), check(5, 3, 2)]
    calls.clear()
    pairs += [check(9, 2, 3), check(130, 2, 4), check(1, 3, 5)]
    assert not calls
    for found, expected in pairs:
        torch.testing.assert_close(found, expected)


def test_a_function_that_reads_values_is_called_each_time():
    graphs, images = Graphs(), pictures(4).cuda()

    def brightest(batch):
        return batch * 0 + float(batch.max())

    assert [graphs(brightest, images * n).max().item() for n in (1, 2)] == [1, 2]


def test_a_graph_that_gives_another_result_is_dropped():
    graphs, images = Graphs(), pictures(4).cuda()

    def fickle(batch):
        return batch * (0 if torch.cuda.is_current_stream_capturing() else 1)

    assert graphs(fickle, images).equal(images)


@pytest.mark.parametrize("kind", [Slow, Branching, Counting, hooked])
def test_only_a_faithful_copy_stands_in(kind):
    model, images = kind().cuda(), pictures(8).cuda()
    victim = Victim(feint.Model(model), images.device)
    for _ in range(8):
        victim.output(images[:1], exact=False)
    CALLS.clear()
    inputs = [images[:3], images * 0 + 1]
    outputs = [victim.output(batch, exact=False) for batch in inputs]
    assert len(CALLS) == (0 if kind is Slow else 2)
    for batch, output in zip(inputs, outputs, strict=True):
        assert torch.allclose(output, model.eval()(batch), atol=1e-3)


def test_square_finds_what_it_finds_on_a_cpu(fresh):
    options = {"attack": "square", "eps": "24/255", "queries": 200}
    here, there = (
        feint.attack(Whole().to(device), pictures(12), out=fresh(), device=device, **options)
        for device in ("cpu", "cuda")
    )
    assert max(row.queries for row in here.rows if row.status == "fooled") > 20
    assert verdicts(here) == verdicts(there)


def test_narrow_successes_hold_on_a_cpu(fresh):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()]
    model, images = nn.Sequential(*layers, nn.Linear(64 * 64, 10)).cuda(), pictures(200)
    run = feint.attack(model, images, out=fresh(), attack="square", eps="16/255", queries=200)
    assert run.summary[0].fooled > 50
    assert feint.verify(run, model.cpu(), device="cpu").fooling == run.summary[0].fooled


def test_replayed_gradients_are_the_plain_ones(fresh):
    module = Likeness().cuda()
    options = {"attack": "warp:steps=4", "eps": "24/255", "device": "cuda"}
    seen = []
    for surrogate in (module, lambda pixels: module(pixels)):
        victim = Observer(Whole().cuda())
        feint.attack(victim, pictures(), out=fresh(), surrogate=surrogate, **options)
        seen.append(torch.stack(victim.seen))
    assert (seen[0] - seen[1]).abs().max() < 1.5 / 255


def test_a_full_gpu_halves_the_batch(fresh):
    model, most = convnet().cuda().eval(), torch.cuda.get_device_properties().total_memory

    def greedy(pixels):
        if len(pixels) > 4:
            torch.empty(2 * most, dtype=torch.uint8, device="cuda")
        return model(pixels)

    victim = Observer(greedy)
    run = feint.attack(victim, pictures(12), out=fresh(), attack="square", queries=10)
    assert [row.status in ("fooled", "resisted") for row in run.rows] == [True] * 12
    assert spent(run) == len(victim.seen)
