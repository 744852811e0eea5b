"""A few queries that show what a victim answers, and whether its answers can be trusted."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.errors import Refusal
from feint.core.reply import Reply
from feint.core.threat import to_levels
from feint.engine.line import Line
from feint.engine.oracle import Oracle, differ

FIRST = 4
"""Images that show what the victim returns."""
_HALVINGS, _REPEATS = 8, 4
_FAINT = 0.02
"""Noise in the top score's lead that a search can ignore."""
_FEWEST_FOR_CHANCE, MOST_FOR_CHANCE = 20, 64


@dataclass
class Diagnosis:
    random: bool = False
    noisy: bool = False
    """Random enough to hide the gain of a small step."""
    rounded: bool = False
    distorted: bool = False
    """The scores do not fall towards the decision boundary."""
    findings: list[str] = field(default_factory=list)


class Preflight:
    def __init__(self, line: Line, batch_size: int) -> None:
        self._line, self._victim, self._batch_size = line, line.victim, batch_size
        self.spent = 0
        self._fault = ""
        self._seen: list[Reply] = []

    def meet(self, images: Tensor) -> None:
        """Settle how the victim's answers are to be read."""
        victim, reply = self._victim, self._ask(images)
        if not reply.answered.any():
            raise Refusal(
                f"{victim.name} failed on clean {list(images.shape[1:])} images: {self._fault}. "
                "It is given float [N, C, H, W] pixels in [0, 1]; --size and --channels set their "
                "shape, and --layout, --range, --mean and --std the rest"
            )
        if victim.lone_values:
            self._ask(_unlike(images))
            victim.settle_lone_output()
            reply = self._ask(images)
        self._seen = [reply[reply.answered]]
        # One-hot scores may be rounded ones that are sure of these images.
        if not victim.settled and (victim.feedback == "label" or _flat(self._seen)):
            self._seen.append(self._ask(_unlike(images)))
        victim.settle()

    def diagnose(self, searching: bool) -> Diagnosis:
        """`searching` says that an attack could make use of knowing the scores to be distorted."""
        victim, found, seen, first = self._victim, Diagnosis(), self._seen, self._seen[0]
        # The same batch again, since low precision gives other batches other sums.
        again = first if victim.feedback == "label" else self._ask(first.pixels)
        random = bool(differ(first, again).any())
        found.noisy = random and bool(((_lead(first) - _lead(again)).abs() > _FAINT).any())
        if victim.feedback == "label" or (searching and not random):
            ends = self._boundary(seen)
            if ends and victim.feedback == "label":
                # A label shows randomness only near the boundary.
                for end in ends:
                    again = self._ask(end.pixels.expand(_REPEATS, -1, -1, -1))
                    random |= bool((again.answered & (again.label != end.label)).any())
            elif ends and victim.outputs != "tags":
                gap = float(sum(_lead(end) for end in ends))
                found.distorted = gap > max(2, 0.5 * float(_lead(first).mean()))
        found.random = self._line.random = self._line.random or random
        found.noisy |= found.random and victim.feedback == "label"
        found.rounded = victim.feedback != "label" and all(map(_rounded, seen))
        found.distorted &= not found.rounded
        findings = {
            "gives the same answer to every image tried, noise and blank ones too: if it is not "
            "meant to, check its weights and preprocessing": _flat(seen),
            "answers at random, so a success must hold in 8 of 10 fresh repeats": found.random,
            "gives one-hot scores, which say no more than labels": victim.feedback == "label"
            and victim.width > 0,
            "gives rounded scores, which hide small gains from an attack": found.rounded,
            "gives scores that do not fall towards its decision boundary, which misleads attacks "
            "that read them": found.distorted,
        }
        found.findings = [f"{victim.name} {text}" for text, holds in findings.items() if holds]
        return found

    def check_accuracy(
        self, labelled: Iterator[tuple[Tensor, Any]], total: int, classes: int
    ) -> None:
        """Refuse a victim that does no better than chance. Images are read while that is in doubt.

        `total` is how many labelled images the run has, and `classes` how many their labels show.
        """
        if total < _FEWEST_FOR_CHANCE:
            return
        chance = 1 / (self._victim.count or max(classes, 2))
        right: list[bool] = []
        while batch := list(itertools.islice(labelled, 12 if right else FIRST)):
            reply = self._ask(torch.stack([pixels for pixels, _ in batch]))
            given = reply.label.new_tensor([label for _, label in batch])
            right += (reply.label == given)[reply.answered].tolist()
            lucky = chance * len(right)
            if sum(right) > lucky + 2.5 * (lucky * (1 - chance)) ** 0.5 + 1:
                return
        # Where every image is wrong there is no budget to save, and the run's result says so.
        harmless = len(right) == total and not any(right)
        low = sum(right) <= (chance + 0.12 * (1 - chance)) * len(right)
        if low and len(right) >= _FEWEST_FOR_CHANCE and not harmless:
            raise Refusal(
                f"{self._victim.name} is right on {sum(right)} of {len(right)} clean images, which "
                "is about chance. Check the order of the classes (--classes, --label-base) and the "
                "preprocessing (--mean, --std, --range, --channel-order). To go on as it is, give "
                "--any-accuracy"
            )

    def _boundary(self, seen: Sequence[Reply]) -> tuple[Reply, Reply] | None:
        """Replies close to either side of the decision boundary, between two images."""
        rows = [reply[row : row + 1] for reply in seen for row in reply.answered.nonzero()[:, 0]]
        start = near = rows[0]
        end = far = next((row for row in rows if row.label != start.label), start)
        if end is start:
            return None
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            reply = self._ask(start.pixels.lerp(end.pixels, middle))
            if not reply.answered:
                return None
            if reply.label == start.label:
                low, near = middle, reply
            else:
                high, far = middle, reply
        return near, far

    def _ask(self, images: Tensor) -> Reply:
        oracle = Oracle(self._line, to_levels(images) / 255, self._batch_size)
        try:
            return oracle.check_clean()
        finally:
            self.spent += int(oracle.ledger.overhead.sum())
            self._fault = next(iter(oracle.faults.values()), "")


def _unlike(images: Tensor) -> Tensor:
    """Images that a model is likely to answer differently: blank, inverted, and blotches."""
    one, generator = images[:1], torch.Generator().manual_seed(0)
    blotches = torch.rand(3, one.shape[1], 6, 6, generator=generator).to(one.device)
    return torch.cat([one * 0, one * 0 + 1, 1 - one, F.interpolate(blotches, one.shape[2:])])


def _flat(seen: Sequence[Reply]) -> bool:
    one = seen[0][:1]
    return not any(differ(one, reply).any() for reply in seen)


def _lead(reply: Reply) -> Tensor:
    """[N]: how far the top score is above the next known one, or 0 without one."""
    top = reply.scores.topk(2).values
    return (top[:, 0] - top[:, 1]) * (reply.known.sum(1) > 1)


def _rounded(reply: Reply) -> bool:
    """Whether all are probabilities of at most four decimals, or logits of at most one."""
    scores = reply.scores[reply.known & reply.answered[:, None]].double()
    steps = (scores.exp() * 1e4, scores * 10)
    probabilities, logits = (bool(((s - s.round()).abs() < 5e-3).all()) for s in steps)
    return logits or (probabilities and bool((steps[0] > 0.5).all()))
