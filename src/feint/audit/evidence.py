"""What a run keeps of an attacked image."""

from typing import Any

from feint.attacks.base import Task
from feint.core.threat import Threat, to_levels
from feint.data.images import to_png
from feint.engine.cohort import Outcome
from feint.models.victim import Victim


def described(victim: Victim, task: Task, outcome: Outcome) -> tuple[dict[str, Any], list[bytes]]:
    """The row's fields, and for a success the clean and the adversarial PNG."""
    assert task.reply is not None
    row, fault = outcome.index, outcome.fault
    label, goal = victim.stored(int(task.reply.label[row])), int(task.goal.classes[row])
    if victim.vocabulary and victim.vocabulary.awaits(goal):
        fault = fault or (
            f"the model has never answered '{victim.stored(goal)}': check its spelling, or "
            "list the model's classes with --classes"
        )
    fields: dict[str, Any] = {
        "status": "error" if fault else "resisted",
        "reason": fault or ("the defence undid the example" if outcome.undone else None),
        "label": label,
        "target": victim.stored(goal) if task.goal.targeted else None,
        "prediction": label,
        "queries": outcome.queries,
        "overhead_queries": outcome.overhead,
        "surrogate_passes": outcome.passes,
        "seconds": round(outcome.seconds, 4),
    }
    if outcome.adversarial is None:
        return fields, []
    pair = outcome.adversarial[None] / 255, task.clean[row : row + 1]
    fields |= {
        "status": "fooled",
        "prediction": victim.stored(outcome.prediction),
        "distance": float(task.threat.distance(*pair)),
        "l2": float(Threat(0, "l2").distance(*pair)),
    }
    return fields, [to_png(to_levels(task.clean[row]).byte()), to_png(outcome.adversarial)]
