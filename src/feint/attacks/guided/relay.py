"""Two searches in turns, for a victim whose scores may or may not be of use."""

from dataclasses import dataclass
from typing import Any

from pydantic import SkipValidation

from feint.attacks.base import Needs, QueryAttack, Task
from feint.core.reply import Ask
from feint.core.rows import Rows


@dataclass
class State(Rows):
    by_scores: Rows
    by_labels: Rows | None
    """Begun only once the first query has failed, since most images need no more."""


class Relay(QueryAttack[State]):
    """A search by scores takes one step for every `turns` steps of a search by labels."""

    by_scores: SkipValidation[QueryAttack[Any]]
    by_labels: SkipValidation[QueryAttack[Any]]
    turns: int

    @property
    def needs(self) -> Needs:
        return self.by_scores.needs

    def start(self, task: Task, ask: Ask) -> State:
        return State(self.by_scores.start(task, ask), None)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        by_labels = state.by_labels or self.by_labels.start(task, ask)
        for turn in range(self.turns):
            by_labels = self.by_labels.step(by_labels, task, t * self.turns + turn, ask)
        return State(self.by_scores.step(state.by_scores, task, t, ask), by_labels)
