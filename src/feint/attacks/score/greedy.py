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
    known: Tensor
    improved: Tensor
    """[N]: whether the latest reply was kept."""

    @classmethod
    def clean(cls, task: Task) -> Self:
        assert task.reply is not None
        reply = task.reply
        return cls(task.clean, reply.scores, reply.known, torch.zeros_like(reply.answered))

    def keep(self, reply: Reply, mask: Tensor) -> Self:
        x, scores = where(mask, reply.pixels, self.x), where(mask, reply.scores, self.scores)
        return type(self)(x, scores, where(mask, reply.known, self.known), mask)

    def keep_better(self, reply: Reply, goal: Goal) -> Self:
        return self.keep(reply, reply.answered & (goal.loss(reply.scores) < goal.loss(self.scores)))
