"""Drives one attack over a cohort, and hands back each image as soon as it is finished."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from feint.attacks.base import QueryAttack, Task
from feint.core.threat import to_levels
from feint.engine.line import Line
from feint.engine.oracle import Oracle

_PATIENCE = 1000
"""Steps without a query after which an attack is taken to be stuck."""


@dataclass(frozen=True)
class Outcome:
    index: int
    """The image's place in the cohort."""
    queries: int
    overhead: int
    passes: int
    seconds: float
    prediction: int
    adversarial: Tensor | None
    """uint8 [C, H, W] on the CPU, if the victim was fooled."""
    fault: str | None
    undone: bool = False
    """Whether it fooled the victim, but not behind a defence that was applied afterwards."""


def cohort_size(image: torch.Size, device: torch.device) -> int:
    """As many images as keep an attack's state within about a gigabyte, and more on a GPU."""
    scale = 1 if device.type == "cpu" else 8
    return max(1, min(256 * scale, 2_500_000 * scale // image.numel()))


def search(
    attack: QueryAttack[Any], task: Task, oracle: Oracle, on_step: Callable[[int], None]
) -> Iterator[list[Outcome]]:
    """The images that finish together, step by step."""
    clock = time.perf_counter()
    state = attack.start(task, oracle)
    asked = torch.zeros_like(task.passes)
    for t in itertools.count():
        if t % _PATIENCE == _PATIENCE - 1:
            oracle.fail(oracle.live & (oracle.ledger.queries == asked), "the attack stopped asking")
            asked = oracle.ledger.queries.clone()
        if oracle.remaining < len(asked):
            oracle.ledger.seconds += (time.perf_counter() - clock) / len(asked)
            yield _outcomes(task, oracle, (~oracle.live).nonzero()[:, 0])
            if not oracle.remaining:
                return
            clock, rows = time.perf_counter(), oracle.drop_finished()
            state, task, asked = state[rows], task[rows], asked[rows]
        if t % 8 == 0:
            on_step(int(oracle.ledger.queries.max()))
        state = attack.step(state, task, t, oracle)


def judge(crafted: Tensor, seconds: float, task: Task, oracle: Oracle) -> list[Outcome]:
    """Try transferred examples once. `seconds` is what crafting each one took."""
    oracle(crafted)
    oracle.ledger.seconds += seconds
    return _outcomes(task, oracle)


def undone_by(
    defended: Line, outcomes: Sequence[Outcome], task: Task, searcher: Oracle
) -> Iterator[Outcome]:
    """The outcomes once their finished examples have been shown to the defended victim."""
    yield from (outcome for outcome in outcomes if outcome.adversarial is None)
    examples = {one.index: one.adversarial for one in outcomes if one.adversarial is not None}
    if not examples:
        return
    rows = task.passes.new_tensor([*examples])
    oracle = Oracle(defended, task.clean[rows], task.setting.batch_size)
    oracle.engage(task.goal[rows], task.threat, 1)
    try:
        oracle(torch.stack([*examples.values()]).to(rows.device) / 255)
    finally:
        searcher.settled[rows] += rows.new_tensor(oracle.spent())
    before = (outcome for outcome in outcomes if outcome.index in examples)
    after = _outcomes(task[rows], oracle)
    for first, second in zip(before, after, strict=True):
        yield replace(
            first,
            overhead=first.overhead + second.queries + second.overhead,
            prediction=second.prediction,
            adversarial=second.adversarial,
            fault=second.fault,
            undone=second.adversarial is None,
        )


def _outcomes(task: Task, oracle: Oracle, rows: Tensor | slice = slice(None)) -> list[Outcome]:
    ledger = oracle.ledger[rows]
    images, seconds = to_levels(ledger.adversarial).byte().cpu(), ledger.seconds.tolist()
    columns = ledger.ids, ledger.queries, ledger.overhead, ledger.prediction, task.passes[rows]
    table = torch.stack([*columns, ledger.fooled], 1).tolist()
    return [
        Outcome(
            index=index,
            queries=queries,
            overhead=overhead,
            passes=passes,
            seconds=seconds[row],
            prediction=prediction,
            adversarial=images[row] if fooled else None,
            fault=oracle.faults.get(index),
        )
        for row, (index, queries, overhead, prediction, passes, fooled) in enumerate(table)
    ]
