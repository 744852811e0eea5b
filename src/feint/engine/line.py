"""The line to a victim: through its defences, and within the run's total of queries."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from feint.core.answers import Answers
from feint.core.errors import Halt
from feint.core.reply import Reply
from feint.defences.base import Defence
from feint.models.victim import Victim


class Purse(Protocol):
    def take(self, wanted: int) -> int:
        """Up to so many queries. A negative number gives some back."""


@dataclass
class Allowance:
    left: int

    def take(self, wanted: int) -> int:
        granted = min(wanted, max(self.left, 0))
        self.left -= granted
        return granted


@dataclass
class Line:
    victim: Victim
    defences: Sequence[Defence] = ()
    purse: Purse | None = None
    random: bool = False
    """Whether one image has been seen to get different answers, or a defence says it will."""
    generator: torch.Generator = field(default_factory=torch.Generator)
    most: int = 1 << 30
    """The largest batch that has not run out of memory."""

    def __post_init__(self) -> None:
        self.random |= any(defence.random for defence in self.defences)

    def __call__(self, pixels: Tensor, exact: bool) -> tuple[Reply, Answers | None]:
        """The reply, and from a served model what became of each image."""
        inputs = pixels
        for defence in self.defences:
            inputs = defence.pixels(inputs, self.generator)
        output = self._paid_for(inputs, exact)
        reply = self.victim.read(pixels, output)
        for defence in self.defences:
            if defence.changes_scores:
                reply = replace(reply, scores=defence.scores(reply.scores))
        return reply, output if isinstance(output, Answers) else None

    def imitated(self, pixels: Tensor) -> Tensor:
        """The defences as an adversary would put them before a surrogate."""
        for defence in self.defences:
            pixels = defence.imitated(pixels, self.generator)
        return pixels

    def _paid_for(self, inputs: Tensor, exact: bool) -> object:
        if self.purse is None:
            return self.victim.output(inputs, exact)
        remote, used = self.victim.remote, len(inputs)
        granted = self.purse.take(used * (remote.requests(1) if remote else 1))
        try:
            if granted < used:
                raise Halt("--max-total-queries is used up: raise it to go on", [0] * used)
            if remote:
                remote.allowance = granted
            output = self.victim.output(inputs, exact)
            used = sum(output.sent) if isinstance(output, Answers) else used
            return output
        except Halt as halt:
            used = sum(halt.sent or ())
            raise
        finally:
            if granted > used:
                self.purse.take(used - granted)
