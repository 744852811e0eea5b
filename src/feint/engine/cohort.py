"""Drives one attack over a cohort, and hands back each image as soon as it is finished."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.attacks.base import QueryAttack, Task
from feint.core.threat import to_levels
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
    """uint8 [C, H, W], if the victim was fooled."""
    fault: str | None


def cohort_size(image: torch.Size, device: torch.device) -> int:
    """As many images as keep an attack's state within about a gigabyte, and more on a GPU."""
    scale = 1 if device.type == "cpu" else 8
    return max(1, min(256 * scale, 2_500_000 * scale // image.numel()))


def search(
    attack: QueryAttack[Any], task: Task, oracle: Oracle, on_step: Callable[[int], None]
) -> Iterator[Outcome]:
    clock = time.perf_counter()
    state = attack.start(task, oracle)
    idle = torch.zeros_like(task.passes)
    for t in itertools.count():
        now = time.perf_counter()
        oracle.ledger.seconds += (now - clock) / len(task.clean)
        oracle.fail(oracle.live & (idle >= _PATIENCE), "the attack stopped asking")
        live = oracle.live
        if not live.all():
            yield from _outcomes(task, oracle, ~live)
            if not live.any():
                return
            state, task, idle = state[live], task[live], idle[live]
            oracle.keep(live)
        before, clock = oracle.ledger.queries.clone(), time.perf_counter()
        on_step(int(before.max()))
        state = attack.step(state, task, t, oracle)
        idle = torch.where(oracle.ledger.queries == before, idle + 1, 0)


def judge(crafted: Tensor, seconds: float, task: Task, oracle: Oracle) -> Iterator[Outcome]:
    """Try transferred examples once. `seconds` is what crafting each one took."""
    oracle(crafted)
    oracle.ledger.seconds += seconds
    return _outcomes(task, oracle, torch.ones_like(oracle.live))


def _outcomes(task: Task, oracle: Oracle, mask: Tensor) -> Iterator[Outcome]:
    ledger = oracle.ledger
    for row in mask.nonzero()[:, 0].tolist():
        index = int(ledger.ids[row])
        yield Outcome(
            index=index,
            queries=int(ledger.queries[row]),
            overhead=int(ledger.overhead[row]),
            passes=int(task.passes[row]),
            seconds=float(ledger.seconds[row]),
            prediction=int(ledger.prediction[row]),
            adversarial=to_levels(ledger.adversarial[row]).byte() if ledger.fooled[row] else None,
            fault=oracle.faults.get(index),
        )
