"""What the attacks that take directions from surrogates have in common."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Task
from feint.core.goal import Goal
from feint.core.rows import per_row
from feint.models.surrogate import Surrogate

Gain = Callable[[Surrogate, Tensor, Tensor], Tensor]
"""What to raise, given a surrogate, some pixels and the task's rows that they belong to."""


def weighted_gradient(gain: Gain, weights: Tensor, at: Tensor, task: Task) -> Tensor:
    """The surrogates' gradients summed with [N, S] weights. A weight of zero costs no pass."""
    total = torch.zeros_like(at)
    for surrogate, weight in zip(task.surrogates, weights.T, strict=True):
        gradient = task.gradient(functools.partial(gain, surrogate), at, weight != 0)
        total += per_row(weight, at) * gradient
    return total


def only(chosen: Tensor, task: Task) -> Tensor:
    """[N, S] weights that select one surrogate for each row."""
    return F.one_hot(chosen, len(task.surrogates))


def margin_weights(goal: Goal, scores: Tensor) -> Tensor:
    """[N, K] weights on logits that lower the margin against the rival that leads in `scores`."""
    own, rival = goal.classes, goal.rivals(scores).argmax(1)
    return goal.sign * (F.one_hot(own, scores.shape[1]) - F.one_hot(rival, scores.shape[1]))
