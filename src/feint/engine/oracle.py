"""The only way to the victim. It rounds, counts, holds the budget, and judges."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.errors import Halt, Refusal, describe
from feint.core.goal import Goal
from feint.core.reply import Reply
from feint.core.rows import Rows, spans
from feint.core.threat import Threat, to_levels
from feint.engine.line import Line
from feint.models.precision import GPU_ROUNDING

REPEATS, _REQUIRED = 10, 8
"""A success on a random victim must hold in this many of so many fresh repeats."""


@dataclass
class Ledger(Rows):
    """What each image has cost, and how it has fared."""

    ids: Tensor
    """[N]: each row's place in the cohort as it began."""
    queries: Tensor
    overhead: Tensor
    seconds: Tensor
    fooled: Tensor
    failed: Tensor
    prediction: Tensor
    """[N]: the victim's label for `adversarial`, or for the clean image until there is one."""
    adversarial: Tensor


def differ(first: Reply, second: Reply, rounded: bool = False) -> Tensor:
    """[N]: by more than floating-point sums do between batches, or a GPU's if it `rounded` one."""
    slack = 1e-3 * (1 + first.scores.abs())
    if rounded and slack.numel():
        slack += GPU_ROUNDING * (first.scores * first.known).abs().amax(1, True)
    shifted = ((second.scores - first.scores).abs() > slack).any(1)
    return first.answered & second.answered & ((first.label != second.label) | shifted)


class Oracle:
    """One victim and one cohort of images. An attack sees it only as `Ask`."""

    def __init__(self, line: Line, clean: Tensor, batch_size: int) -> None:
        self._line, self._batch_size = line, batch_size
        ids = torch.arange(len(clean), device=clean.device)
        zero = torch.zeros_like(ids)
        self.ledger = Ledger(
            ids, zero, zero.clone(), zero.float(), zero.bool(), zero.bool(), zero - 1, clean.clone()
        )
        self.faults: dict[int, str] = {}
        """Why rows failed, by id."""
        self._clean = clean
        self._live: tuple[Tensor, Tensor] | None = None
        self._calls = 0
        self.settled = zero.clone()
        """By id: what the rows that have been dropped had spent."""

    def spent(self) -> list[int]:
        """By id: every query so far."""
        ledger = self.ledger
        return self.settled.index_add(0, ledger.ids, ledger.queries + ledger.overhead).tolist()

    def check_clean(self) -> Reply:
        """The victim's answer to the clean images, charged as overhead."""
        reply = self._send(self._clean, ~self.ledger.failed, self.ledger.overhead)
        self.ledger.prediction = reply.label.clone()
        return reply

    def engage(self, goal: Goal, threat: Threat, budget: int) -> None:
        self._goal, self._threat, self._budget = goal, threat, budget

    def drop_finished(self) -> Tensor:
        """The places that the remaining rows had."""
        ledger, (live, rows) = self.ledger, self._standing()
        self.settled.index_add_(0, ledger.ids, (ledger.queries + ledger.overhead) * ~live)
        self.ledger, self._clean, self._goal = ledger[rows], self._clean[rows], self._goal[rows]
        self._live = None
        return rows

    @property
    def live(self) -> Tensor:
        return self._standing()[0]

    @property
    def remaining(self) -> int:
        """How many rows are live."""
        return len(self._standing()[1])

    def _standing(self) -> tuple[Tensor, Tensor]:
        """The live mask and its rows. Finding them waits for a GPU, so they are kept."""
        if self._live is None:
            ledger = self.ledger
            live = ~(ledger.fooled | ledger.failed) & (ledger.queries < self._budget)
            self._live = live, live.nonzero()[:, 0]
        return self._live

    def __call__(self, candidates: Tensor, where: Tensor | None = None) -> Reply:
        ledger = self.ledger
        pixels = to_levels(candidates.detach()).div_(255)
        if math.isnan(pixels.sum()):
            broken = self.live & pixels.flatten(1).sum(1).isnan()
            self.fail(broken if where is None else broken & where, "the attack proposed NaN pixels")
        live, rows = self._standing()
        reply = self._send(pixels, rows if where is None else live & where, ledger.queries)
        self._calls += 1
        if self._calls >= self._budget:
            self._live = None
        rows = self._goal.reached(reply).nonzero()[:, 0]
        if len(rows):
            rows = rows[self._threat.contains(pixels[rows], self._clean[rows])]
        if len(rows):
            rows = self._confirmed(reply, rows).nonzero()[:, 0]
            ledger.fooled.index_fill_(0, rows, True)
            ledger.prediction[rows], ledger.adversarial[rows] = reply.label[rows], pixels[rows]
            self._live = None
        return reply

    def fail(self, mask: Tensor, reason: str) -> None:
        mask = mask & ~self.ledger.failed & ~self.ledger.fooled
        for row in self.ledger.ids[mask].tolist():
            self.faults[row] = reason
        self.ledger.failed |= mask
        self._live = None

    def _confirmed(self, first: Reply, rows: Tensor) -> Tensor:
        """Ask the untouched model again. One equal answer is enough, unless it is random."""
        again = self._send(first.pixels, rows, self.ledger.overhead)
        unsure = again.answered & (differ(first, again, rows.is_cuda) | self._line.random)
        hits = self._goal.reached(again).long()
        settled, second = (hits == 1) & ~unsure, again
        for done in range(1, REPEATS):
            unsure &= done - hits <= REPEATS - _REQUIRED
            if not unsure.any():
                break
            again = self._send(first.pixels, unsure & ~self.ledger.failed, self.ledger.overhead)
            hits += self._goal.reached(again)
            self._line.random |= bool((again.answered & (again.label != second.label)).any())
        return (settled | (hits >= _REQUIRED)) & ~self.ledger.failed

    def _send(self, pixels: Tensor, chosen: Tensor, account: Tensor) -> Reply:
        """A reply with a row for every image, of which a mask or a list chose those to send."""
        rows = chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen
        parts = [
            part
            for span in spans(len(rows), min(self._batch_size, self._line.most))
            for part in self._evaluate(pixels, rows[span], account)
        ]
        if len(parts) == 1 and len(parts[0][0]) == len(pixels):
            reply = parts[0][1]
        else:
            reply = Reply.blank(pixels, self._line.victim.width)
            for sent, part in parts:
                if part.scores.shape[1] == self._line.victim.width:
                    reply.fill(sent, part)
        if int(reply.answered.sum()) < len(rows):
            silent = torch.zeros_like(reply.answered).index_fill_(0, rows, True) & ~reply.answered
            self.fail(silent, "the model returned NaN or infinite scores")
        return reply

    def _evaluate(
        self, pixels: Tensor, rows: Tensor, account: Tensor, retry: bool = True
    ) -> list[tuple[Tensor, Reply]]:
        """If the model raises, each image gets one more try alone, so that the others go on."""
        ledger, whole = self.ledger, len(rows) == len(pixels)
        account += 1 if whole else torch.zeros_like(account).index_fill_(0, rows, 1)
        try:
            reply, served = self._line(
                pixels if whole else pixels[rows], account is ledger.overhead
            )
        except Halt as halt:
            ledger.overhead[rows] += rows.new_tensor(halt.sent or 0) - 1
            raise
        except Refusal:
            raise
        except (Exception, SystemExit) as error:
            size = 1
            if isinstance(error, torch.OutOfMemoryError) and len(rows) > 1:
                size = self._line.most = min(self._line.most, len(rows) // 2)
            elif not retry:
                self._fail_row(int(rows), f"the model raised {describe(error)}")
                return []
        else:
            if served:
                ledger.overhead[rows] += rows.new_tensor(served.sent) - 1
                for place, fault in served.faults.items():
                    self._fail_row(int(rows[place]), fault)
            return [(rows, reply)]
        # The failed call was overhead, and the next one takes its place.
        account[rows] -= 1
        ledger.overhead[rows] += 1
        groups = rows.split(size)
        return [
            part for group in groups for part in self._evaluate(pixels, group, account, size > 1)
        ]

    def _fail_row(self, row: int, reason: str) -> None:
        self.fail(self.ledger.ids == self.ledger.ids[row], reason)
