"""The clean check: which images are worth attacking, and towards what."""

from collections import ChainMap
from collections.abc import Sequence

import torch
from torch import Tensor

from feint.audit.engagement import Engagement
from feint.audit.store import Sink
from feint.audit.summary import Fields
from feint.core.goal import Goal
from feint.core.reply import Reply
from feint.data.images import Item
from feint.models.vocabulary import NOTHING

_VOTES = 7


def screen(
    engagement: Engagement, items: Sequence[Item], clean: Tensor, sink: Sink
) -> tuple[Reply, Goal, list[Fields | None]]:
    """The clean replies, the goal, and the row of each image that needs no attack."""

    def check(defended: bool) -> tuple[Reply, dict[int, str]]:
        oracle = engagement.oracle(clean, defended)
        try:
            return oracle.check_clean(), oracle.faults
        finally:
            for item, spent in zip(items, oracle.spent(), strict=True):
                sink.owe(engagement.victim.name, item.name, spent)

    reply, faults = check(False)
    if engagement.line.random and any(item.label is None for item in items):
        # One draw would make a label that the clean image itself could be said to overturn.
        replies, more = zip(*(check(False) for _ in range(_VOTES - 1)), strict=True)
        faults = dict(ChainMap(faults, *more))
        usual = torch.stack([one.label for one in (reply, *replies)]).mode(0).values
        free = usual.new_tensor([item.label is None for item in items]).bool()
        for one in replies:
            rows = (free & (one.label == usual) & (reply.label != usual)).nonzero()[:, 0]
            reply.fill(rows, one[rows])
    defended, later = check(True) if engagement.afterwards else (reply, {})
    read = reply.cpu()
    judged = [
        _judge(engagement, item, read[row : row + 1], answer, (later | faults).get(row))
        for row, (item, answer) in enumerate(zip(items, defended.label.tolist(), strict=True))
    ]
    classes = torch.tensor([index for index, _ in judged], device=clean.device)
    top = engagement.plan.options.remove_top or 1
    goal = Goal(classes, engagement.labelling.targeted).removing(top, reply)
    return reply, goal, [fields for _, fields in judged]


def _judge(
    engagement: Engagement, item: Item, reply: Reply, prediction: int, fault: str | None
) -> tuple[int, Fields | None]:
    """The class that the goal is about. `prediction` is the answer behind any defence."""
    labelling, stored = engagement.labelling, engagement.victim.stored
    label = labelling.given(item)
    if fault:
        return 0, {"status": "error", "reason": fault, "label": stored(label)}
    label = int(reply.label) if label is None else label
    target = labelling.target(item, label, reply, engagement.plan.options.seed)
    known = {"label": stored(label), "target": stored(target), "prediction": stored(prediction)}
    if prediction != label:
        return 0, {"status": "clean_error", **known}
    reasons = {
        "the model is right only behind the defence": reply.label != label,
        "it has no tags": stored(label) == NOTHING,
        "it has no target": labelling.targeted and target is None,
        "it is already of the target class": target == label,
    }
    if reason := next((text for text, holds in reasons.items() if holds), None):
        return 0, {"status": "skipped", "reason": reason, **known}
    return label if target is None else target, None
