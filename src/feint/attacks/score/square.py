"""Square Attack."""

import bisect
import functools
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.score.greedy import Best
from feint.attacks.transfer.classic import TransferStart
from feint.core.draws import Draws
from feint.core.graphs import constant
from feint.core.reply import Ask
from feint.core.rows import is_large, length, where
from feint.core.threat import Threat

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class Square(QueryAttack[Best]):
    """Random search with square patches (Andriushchenko et al., ECCV 2020).

    One query a step. `p` is the first patch's share of the image, halved on the paper's
    schedule for 10,000 queries. `start_from=transfer` begins at DifAttack++'s transferred example.

    Departures: the schedule does not shrink with the budget, which made short runs weaker.
    Patches can reach the last row and column, and fit the shorter side. A patch that would change
    nothing is negated rather than drawn again.
    """

    p: float | None = Field(default=None, gt=0, le=1)
    start_from: Literal["random", "transfer"] = "random"

    @property
    def needs(self) -> Needs:
        return Needs(True, "same classes" if self.start_from == "transfer" else "none")

    def start(self, task: Task, ask: Ask) -> Best:
        if self.start_from == "transfer":
            reply = ask(TransferStart().craft(task))
        else:
            reply = ask(first_guess(task))
        return Best.clean(task).keep(reply, reply.answered)

    def step(self, state: Best, task: Task, t: int, ask: Ask) -> Best:
        side = patch_side(task, t, self.p)
        return state.keep_better(ask(patched(state.x, task, side, task.draws.at(t))), task.goal)


def patch_side(task: Task, t: int, p: float | None = None) -> int:
    height, width = task.clean.shape[2:]
    if p is None:
        large = {"linf": (0.05, 0.01), "l2": (0.1, 0.02)}[task.threat.norm][task.goal.targeted]
        p = large if is_large(task.clean) else 0.1
    p /= 2 ** bisect.bisect_left(_HALVINGS, t)
    side = round((p * height * width) ** 0.5)
    if task.threat.norm == "l2":
        return min(max(side, 3) | 1, height, width)
    return max(1, min(side, height - 1, width - 1))


def first_guess(task: Task) -> Tensor:
    """Vertical stripes for L∞, and a centred grid of patterns for L2."""
    channels, height, width = task.clean.shape[1:]
    draws = task.draws.at("first guess")
    if task.threat.norm == "linf":
        return task.project(task.clean + draws.signs(channels, 1, width))
    side = max(1, min(height, width) // 5)
    rows, columns = height // side, width // side
    tiles = _pattern(side).to(task.clean.device)[:, None] * draws.signs(
        channels, rows, 1, columns, 1
    )
    delta = torch.zeros_like(task.clean)
    top, left = (height - rows * side) // 2, (width - columns * side) // 2
    delta[..., top : top + rows * side, left : left + columns * side] = tiles.flatten(4).flatten(
        2, 3
    )
    return task.project(task.clean + task.threat.eps * delta / length(delta))


def patched(x: Tensor, task: Task, side: int, draws: Draws) -> Tensor:
    """`x` with one random square rewritten."""
    if task.threat.norm == "l2":
        return _patched_l2(x, task, side, draws)
    return task.setting.replay(_patched_linf, x, task.clean, draws.keys, task.threat, side)


def _patched_linf(x: Tensor, clean: Tensor, keys: Tensor, threat: Threat, side: int) -> Tensor:
    window, signs = _patch(x, side, Draws(keys))
    clean, current = clean.flatten(2).gather(2, window), x.flatten(2).gather(2, window)
    patch = threat.project(clean + signs, clean)
    patch = where((patch == current).flatten(1).all(1), threat.project(clean - signs, clean), patch)
    return x.flatten(2).scatter(2, window, patch).view_as(x)


def _patch(x: Tensor, side: int, draws: Draws) -> tuple[Tensor, Tensor]:
    return _window(x, side, draws.at("window")), draws.at("signs").signs(x.shape[1], 1)


def _window(x: Tensor, side: int, draws: Draws) -> Tensor:
    """[N, C, side²]: the flat positions of a random square in each image."""
    channels, height, width = x.shape[1:]
    corner = draws.integers(constant((height, width), x.device) - side + 1, 2)
    along = torch.arange(side, device=x.device)
    cells = (along[:, None] * width + along).flatten()
    return (cells + corner[:, :1] * width + corner[:, 1:])[:, None].expand(-1, channels, -1)


def _patched_l2(x: Tensor, task: Task, side: int, draws: Draws) -> Tensor:
    """Move the mass of a second square, and any unused radius, into the first."""
    eps, delta = task.threat.eps, (x - task.clean).flatten(2)
    window, signs = _patch(x, side, draws)
    old = delta.gather(2, window)
    pattern = _pattern(side).to(x.device)
    turned = draws.at("turn").uniform(1, 1) < 0.5
    new = signs * torch.where(turned, pattern.T.flatten(), pattern.flatten())
    new = new + old / (old.norm(dim=2, keepdim=True) + 1e-10)
    rest = delta.scatter(2, _window(x, side, draws.at("donor")), 0).scatter(2, window, 0)
    unused = (eps**2 - length(delta) ** 2).clamp(min=0) / x.shape[1]
    mass = (delta.square() - rest.square()).sum(2, keepdim=True) + unused
    new = new * mass.sqrt() / (new.norm(dim=2, keepdim=True) + 1e-10)
    delta = rest.scatter(2, window, new).view_as(x)
    return task.project(task.clean + eps * delta / length(delta))


@functools.cache
def _pattern(side: int) -> Tensor:
    """A bump above a negated one, of unit length."""

    def bump(height: int) -> Tensor:
        down, across = ((torch.arange(n) - n // 2).abs() for n in (height, side))
        rings = torch.arange(1, max(height, side) // 2 + 2.0) ** -2
        values = rings.flip(0).cumsum(0).flip(0)[torch.maximum(down[:, None], across)]
        return values / values.norm()

    pattern = torch.cat([bump(side // 2), -bump(side - side // 2)])
    return pattern / pattern.norm()
