"""The only way to the victim. It rounds, counts, holds the budget, and judges."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from feint.core.errors import Refusal, describe
from feint.core.goal import Goal
from feint.core.reply import Reply
from feint.core.rows import Rows, spans
from feint.core.threat import Threat, to_levels
from feint.models.victim import Victim

_REPEATS, _REQUIRED = 10, 8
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


class Oracle:
    """One victim and one cohort of images. An attack sees it only as `Ask`."""

    def __init__(self, victim: Victim, clean: Tensor, batch_size: int) -> None:
        self._victim, self._batch_size = victim, batch_size
        ids = torch.arange(len(clean), device=clean.device)
        zero = torch.zeros_like(ids)
        self.ledger = Ledger(
            ids, zero, zero.clone(), zero.float(), zero.bool(), zero.bool(), zero - 1, clean.clone()
        )
        self.faults: dict[int, str] = {}
        """Why rows failed, by id."""
        self._clean = clean

    def check_clean(self) -> Reply:
        """The victim's answer to the clean images, charged as overhead."""
        reply = self._send(self._clean, ~self.ledger.failed, self.ledger.overhead)
        self.ledger.prediction = reply.label.clone()
        return reply

    def engage(self, goal: Goal, threat: Threat, budget: int) -> None:
        self._goal, self._threat, self._budget = goal, threat, budget

    def keep(self, rows: Tensor) -> None:
        self.ledger, self._clean, self._goal = (
            self.ledger[rows],
            self._clean[rows],
            self._goal[rows],
        )

    @property
    def live(self) -> Tensor:
        return ~self.ledger.fooled & ~self.ledger.failed & (self.ledger.queries < self._budget)

    def __call__(self, candidates: Tensor, where: Tensor | None = None) -> Reply:
        ledger = self.ledger
        pixels = to_levels(candidates.detach()).div_(255)
        sending = self.live if where is None else self.live & where
        self.fail(sending & pixels.flatten(1).sum(1).isnan(), "the attack proposed NaN pixels")
        reply = self._send(pixels, sending & ~ledger.failed, ledger.queries)
        won = reply.answered & self._goal.met(reply.label)
        if won.any():
            won[won.clone()] = self._threat.contains(pixels[won], self._clean[won])
            won = self._confirmed(reply, won)
            ledger.fooled |= won
            ledger.prediction[won], ledger.adversarial[won] = reply.label[won], pixels[won]
        return reply

    def fail(self, mask: Tensor, reason: str) -> None:
        mask = mask & ~self.ledger.failed & ~self.ledger.fooled
        for row in self.ledger.ids[mask].tolist():
            self.faults[row] = reason
        self.ledger.failed |= mask

    def _confirmed(self, first: Reply, won: Tensor) -> Tensor:
        """Ask again. One equal answer settles it; a different one shows the victim to be random."""
        again = self._send(first.pixels, won, self.ledger.overhead)
        shift = (again.scores - first.scores).abs() > 1e-3 * (1 + first.scores.abs())
        unsure = again.answered & ((again.label != first.label) | shift.any(1))
        hits = (again.answered & self._goal.met(again.label)).long()
        settled = again.answered & ~unsure
        for done in range(1, _REPEATS):
            unsure &= done - hits <= _REPEATS - _REQUIRED
            if not unsure.any():
                break
            again = self._send(first.pixels, unsure & ~self.ledger.failed, self.ledger.overhead)
            hits += again.answered & self._goal.met(again.label)
        return (settled | (hits >= _REQUIRED)) & ~self.ledger.failed

    def _send(self, pixels: Tensor, mask: Tensor, account: Tensor) -> Reply:
        """A reply with a row for every image, of which only the masked ones were sent."""
        account += mask
        rows = mask.nonzero()[:, 0]
        parts = [
            part
            for span in spans(len(rows), self._batch_size)
            for part in self._evaluate(pixels, rows[span])
        ]
        scores = pixels.new_zeros(len(pixels), self._victim.width)
        reply = Reply(
            pixels, torch.zeros_like(mask), torch.full_like(account, -1), scores, scores.bool()
        )
        for sent, part in parts:
            for field in fields(Reply)[1:]:
                getattr(reply, field.name)[sent] = getattr(part, field.name)
        self.fail(mask & ~reply.answered, "the model returned NaN or infinite scores")
        return reply

    def _evaluate(
        self, pixels: Tensor, rows: Tensor, retry: bool = True
    ) -> list[tuple[Tensor, Reply]]:
        """If the model raises, each image gets one more try alone, so that the others go on."""
        try:
            return [(rows, self._victim(pixels[rows]))]
        except Refusal:
            raise
        except Exception as error:
            if not retry:
                self.fail(
                    self.ledger.ids == self.ledger.ids[rows], f"the model raised {describe(error)}"
                )
                return []
        self.ledger.overhead[rows] += 1
        return [part for row in rows.split(1) for part in self._evaluate(pixels, row, False)]
