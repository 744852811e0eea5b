"""Class names, and how one list of them is matched to another."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Classes:
    """A model's class names in index order. Commas separate a class's synonyms."""

    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _spellings(self) -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for index, name in enumerate(self.names):
            for spelling in (name, *name.split(",")):
                found.setdefault(_plain(spelling), set()).add(index)
        return found

    def find(self, name: str) -> int | None:
        """The one class that has this name or one of its synonyms, in any letter case."""
        for spelling in (name, *name.split(",")):
            matches = self._spellings.get(_plain(spelling), set())
            if len(matches) == 1:
                return min(matches)
        return None

    def title(self, index: int) -> str:
        return self.names[index].split(",")[0]

    def positions(self, names: Sequence[str]) -> list[int]:
        """For each name its index here, or -1."""
        if tuple(names) == self.names:
            return list(range(len(self)))
        return [-1 if (index := self.find(name)) is None else index for name in names]


@functools.cache
def imagenet() -> Classes:
    """The 1,000 ImageNet classes, with the WordNet id as each one's last synonym."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return Classes(
        tuple(f"{info.label_name_to_description(key)}, {key}" for key in info.label_names())
    )
