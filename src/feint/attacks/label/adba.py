"""ADBA: comparing two rays at a shared radius, without finding either boundary."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from feint.attacks.base import QueryAttack, Task
from feint.attacks.label.rays import WHOLE_RANGE, ask_along, give_up_unstarted
from feint.core.reply import Ask
from feint.core.rows import Rows, where

_ROUNDS = 8
_NARROW = 0.05
"""Grey levels: from the fifth round, an interval this narrow is given up as a tie."""
_GRID = 4096


@dataclass
class State(Rows):
    signs: Tensor
    """[N, d]: the best direction, flattened channel first."""
    dither: Tensor
    radius: Tensor
    """[N]: grey levels at which it is adversarial, where `found`."""
    found: Tensor
    low: Tensor
    """[N]: the interval in which the current pair of rays is being compared."""
    high: Tensor
    round: Tensor
    """[N]: 0 for a pair's first check, which is at `radius`."""
    pairs: Tensor
    """[N]: how many pairs of blocks the current level has."""
    pair: Tensor


class ADBA(QueryAttack[State]):
    """Flips either half of a block, and keeps the shorter of the two rays (Wang et al., 2024).

    Two queries a step, and one to nine steps for each block. `split=median` is ADBA-md, which
    probes at the median of the paper's fitted distribution, and `split=middle` bisects.

    The original is untargeted and for L∞. As in `rays`, L2 judges the same rays by their length,
    values are dithered so that a radius may be fractional, and a targeted image for which no ray
    ever reaches the target is an error. After the single values, blocks start again from halves.
    """

    split: Literal["median", "middle"] = "median"

    def start(self, task: Task, ask: Ask) -> State:
        signs, zero = torch.ones_like(task.clean).flatten(1), torch.zeros_like(task.passes)
        dither = task.draws.at("dither").uniform(signs.shape[1])
        radius = torch.full_like(signs[:, 0], WHOLE_RANGE)
        return State(signs, dither, radius, zero.bool(), 0 * radius, radius, zero, zero + 1, zero)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        fresh = state.round == 0
        radius = torch.where(fresh, state.radius, self._between(state))
        left, right = (_flipped(state, half) for half in (0, 1))
        first, second = (
            ask_along(signs, radius, state.dither, ask.live, task, ask)[1]
            for signs in (left, right)
        )
        both, neither = first & second, ~first & ~second
        low, high = (
            torch.where(neither, radius, state.low),
            torch.where(neither, state.high, radius),
        )
        tied = (state.round == _ROUNDS) | ((state.round >= 5) & (high - low <= _NARROW))
        adopted = (first ^ second) | tied
        signs = where(adopted, where(second & ~both, right, left), state.signs)
        best, found = torch.where(adopted, high, state.radius), state.found | ~neither
        give_up_unstarted(found, task, ask)

        done = adopted | (fresh & neither)
        pair = state.pair + done
        swept = pair == state.pairs
        finer = torch.where(2 * state.pairs < signs.shape[1], 2 * state.pairs, 1)
        return State(
            signs,
            state.dither,
            best,
            found,
            low=torch.where(done, 0, low),
            high=torch.where(done, best, high),
            round=torch.where(done, 0, state.round + 1),
            pairs=torch.where(swept, finer, state.pairs),
            pair=torch.where(swept, 0, pair),
        )

    def _between(self, state: State) -> Tensor:
        if self.split == "middle":
            return (state.low + state.high) / 2
        mass = _mass(state.radius.device)
        ends = (torch.stack([state.low, state.high]) / state.radius * _GRID).round().long()
        return torch.searchsorted(mass, mass[ends].mean(0)) / _GRID * state.radius


def _flipped(state: State, half: int) -> Tensor:
    size, block = state.signs.shape[1], 2 * state.pair + half
    start, stop = ((edge * size // (2 * state.pairs))[:, None] for edge in (block, block + 1))
    along = torch.arange(size, device=block.device)
    return torch.where((along >= start) & (along < stop), -state.signs, state.signs)


@functools.cache
def _mass(device: torch.device) -> Tensor:
    """The paper's distribution of a new ray's radius, as a share of the best, cumulated."""
    gain = torch.linspace(1, 0, _GRID + 1, device=device)
    return (0.03133 / (gain + 0.13404) ** 3.06597 + 0.16756).cumsum(0)
