"""SignHunter: a search for the gradient's signs, from coarse blocks to single values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.base import Needs, QueryAttack, Task
from feint.core.reply import Ask
from feint.core.rows import Rows, where


@dataclass
class State(Rows):
    centre: Tensor
    signs: Tensor
    """[N, d], flattened as height, width, channel."""
    loss: Tensor


class SignHunter(QueryAttack[State]):
    """Flips ever smaller blocks of a sign vector (Al-Dujaili and O'Reilly, ICLR 2020).

    One query a step, with nothing random and nothing to tune. A flip is kept unless it raises the
    loss. After the single values, the search begins again around the image that it has reached.

    Departures: every query is projected into the ball, and is its own test of success, which the
    original makes in a further, uncounted query. Targeted runs, which the original lacks, raise
    the target's log-odds.
    """

    @property
    def needs(self) -> Needs:
        return Needs(scores=True)

    def start(self, task: Task, ask: Ask) -> State:
        return _begun(task.clean, task, ask)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        block = _block(t, state.signs.shape[1])
        if block is None:
            return _begun(_corner(state.centre, state.signs, task), task, ask)
        signs = state.signs.clone()
        signs[:, block] *= -1
        reply = ask(_corner(state.centre, signs, task))
        loss = task.goal.log_odds(reply.scores)
        kept = reply.answered & (loss <= state.loss)
        signs[:, block] = where(kept, signs[:, block], state.signs[:, block])
        return State(state.centre, signs, torch.where(kept, loss, state.loss))


def _begun(centre: Tensor, task: Task, ask: Ask) -> State:
    signs = torch.ones_like(centre).flatten(1)
    return State(centre, signs, task.goal.log_odds(ask(_corner(centre, signs, task)).scores))


def _corner(centre: Tensor, signs: Tensor, task: Task) -> Tensor:
    planes = signs.view(len(signs), *centre.shape[2:], -1).permute(0, 3, 1, 2)
    return task.project(torch.add(centre, planes, alpha=task.threat.per_value(centre)))


def _block(t: int, size: int) -> slice | None:
    """The values that step `t` flips, or None for the step between two passes."""
    extents = [-(-size // 2**level) for level in range((size - 1).bit_length() + 1)]
    counts = [-(-size // extent) for extent in extents]
    t %= sum(counts) + 1
    for extent, count in zip(extents, counts, strict=True):
        if t < count:
            return slice(t * extent, (t + 1) * extent)
        t -= count
    return None
