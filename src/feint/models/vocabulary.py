"""The classes of a model that answers with names, and has not said which it knows."""

from dataclasses import dataclass, field

from feint.core.classes import Classes
from feint.core.errors import Refusal

CAPACITY = 16_384
"""Replies have one score for each name that there is room for."""
NOTHING = "(no tags)"
"""The answer of a tagger that finds nothing."""


@dataclass
class Vocabulary:
    """Names get their indices as they turn up, so that only the names may be stored."""

    names: list[str] = field(default_factory=list)
    _heard: dict[str, int] = field(default_factory=dict)
    _awaited: list[int] = field(default_factory=list)
    """Classes that the user named, and that no reply has held yet."""

    def named(self, name: str) -> int:
        """The index for a label or target, which may be one of the synonyms in a reply's name."""
        if name in self.names:
            return self.names.index(name)
        index = Classes(tuple(self.names)).find(name)
        if index is None:
            self._awaited.append(index := self._add(name))
        return index

    def heard(self, name: str) -> int:
        """The index for a name in a reply."""
        if name not in self._heard:
            awaited = Classes(tuple(self.names[index] for index in self._awaited)).find(name)
            self._heard[name] = self._add(name) if awaited is None else self._awaited.pop(awaited)
        return self._heard[name]

    def awaits(self, index: int) -> bool:
        return index in self._awaited

    def _add(self, name: str) -> int:
        if len(self.names) == CAPACITY:
            raise Refusal(
                f"the model has answered with more than {CAPACITY:,} names: "
                "list them all with --classes"
            )
        self.names.append(name)
        return len(self.names) - 1
