"""What a run keeps of an attacked image."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

import torch

from feint.attacks.base import Task
from feint.audit.summary import Fields
from feint.core.rows import is_large
from feint.core.threat import Threat, to_levels
from feint.data.images import to_png
from feint.engine.cohort import Outcome
from feint.models.victim import Victim


class Evidence:
    """For the images of one task."""

    def __init__(self, victim: Victim, task: Task, threads: Executor) -> None:
        assert task.reply is not None
        self._victim, self._task = victim, task
        self._labels, self._goals = task.reply.label.tolist(), task.goal.classes.tolist()
        # Compressing large images can take longer than a GPU takes to attack them.
        self._each = threads.map if is_large(task.clean) else map

    def of(self, outcomes: Sequence[Outcome]) -> Iterator[tuple[Fields, Sequence[bytes]]]:
        """Each row's fields, and for a success the clean and the adversarial PNG."""
        successes = self._successes(outcomes)
        for outcome in outcomes:
            more, files = ({}, ()) if outcome.adversarial is None else next(successes)
            yield self._fields(outcome) | more, files

    def _successes(self, outcomes: Sequence[Outcome]) -> Iterator[tuple[Fields, Sequence[bytes]]]:
        fooled = [outcome for outcome in outcomes if outcome.adversarial is not None]
        examples = torch.stack([one.adversarial for one in fooled if one.adversarial is not None])
        clean = self._task.clean[[outcome.index for outcome in fooled]].cpu()
        pair = examples / 255, clean
        distances, lengths = (
            threat.distance(*pair).tolist() for threat in (self._task.threat, Threat(0, "l2"))
        )
        originals = to_levels(clean).byte()
        files = zip(self._each(to_png, originals), self._each(to_png, examples), strict=True)
        for outcome, distance, l2, both in zip(fooled, distances, lengths, files, strict=True):
            answer = self._victim.stored(outcome.prediction)
            yield {"status": "fooled", "prediction": answer, "distance": distance, "l2": l2}, both

    def _fields(self, outcome: Outcome) -> Fields:
        victim, fault = self._victim, outcome.fault
        label, goal = victim.stored(self._labels[outcome.index]), self._goals[outcome.index]
        if victim.vocabulary and victim.vocabulary.awaits(goal):
            fault = fault or (
                f"the model has never answered '{victim.stored(goal)}': check its spelling, or "
                "list the model's classes with --classes"
            )
        return {
            "status": "error" if fault else "resisted",
            "reason": fault or ("the defence undid the example" if outcome.undone else None),
            "label": label,
            "target": victim.stored(goal) if self._task.goal.targeted else None,
            "prediction": label,
            "queries": outcome.queries,
            "overhead_queries": outcome.overhead,
            "surrogate_passes": outcome.passes,
            "seconds": round(outcome.seconds, 4),
        }
