"""The state of a search that keeps its best image so far."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from feint.attacks.base import Task
from feint.core.goal import Goal
from feint.core.reply import Reply
from feint.core.rows import Rows, where


@dataclass
class Best(Rows):
    x: Tensor
    scores: Tensor
    improved: Tensor
    """[N]: whether the latest reply was kept."""

    @classmethod
    def clean(cls, task: Task) -> Self:
        return cls(task.clean, task.clean_scores, torch.zeros_like(task.passes, dtype=torch.bool))

    def keep(self, reply: Reply, mask: Tensor) -> Self:
        x, scores = where(mask, reply.pixels, self.x), where(mask, reply.scores, self.scores)
        return type(self)(x, scores, mask)

    def keep_better(self, reply: Reply, goal: Goal) -> Self:
        return self.keep(reply, reply.answered & (goal.loss(reply.scores) < goal.loss(self.scores)))
