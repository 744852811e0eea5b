"""Class names, and how one list of them is matched to another."""

import functools
import json
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feint.core.errors import Refusal, describe
from feint.core.text import read_text

WORDNET_ID = re.compile(r"\bn\d{8}(?!\d)")


def plain(name: str) -> str:
    """A name without its letter case, its way of joining words and its way of storing accents."""
    return unicodedata.normalize("NFC", re.sub(r"[\s_-]+", " ", name).strip().casefold())


def _synonyms(name: str) -> frozenset[str]:
    return frozenset(map(plain, WORDNET_ID.sub(",", name).split(","))) - {""}


@dataclass(frozen=True)
class Classes:
    """A model's class names in index order. Commas separate a class's synonyms."""

    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _words(self) -> tuple[str, ...]:
        """The names without their numbers, where the list reads "0 cat", "1 dog" and so on."""
        found = (re.fullmatch(r"\s*(\d+)[\s:.,]+(\S.*)", name) for name in self.names)
        words = tuple(match[2] for i, match in enumerate(found) if match and match[1] == str(i))
        return words if len(words) == len(self) else self.names

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str], set[int]]:
        found: dict[tuple[str, str], set[int]] = {}
        for index, (name, words) in enumerate(zip(self.names, self._words, strict=True)):
            keys = [("exact", name), ("plain", plain(name)), ("plain", plain(words))]
            keys += [("id", key) for key in WORDNET_ID.findall(words)]
            keys += [("synonym", synonym) for synonym in _synonyms(words)]
            for key in keys:
                found.setdefault(key, set()).add(index)
        return found

    def _having(self, kind: str, spellings: Iterable[str]) -> set[int]:
        return {index for spelling in spellings for index in self._index.get((kind, spelling), ())}

    def candidates(self, name: str) -> set[int]:
        """The classes that a name may mean, by the strictest comparison that finds any.

        Sharing one synonym is not enough: "Smith, Jane" is not "Smith, John".
        """
        synonyms = _synonyms(name)
        return (
            self._having("exact", [name])
            or self._having("plain", [plain(name)])
            or self._having("id", WORDNET_ID.findall(name))
            or {
                index
                for index in self._having("synonym", synonyms)
                if (own := _synonyms(self._words[index])) >= synonyms or own <= synonyms
            }
        )

    def find(self, name: str) -> int | None:
        """The one class that has this name, synonym or WordNet id, in any letter case."""
        matches = self.candidates(name)
        return min(matches) if len(matches) == 1 else None

    def title(self, index: int) -> str:
        return self._words[index].split(",")[0]

    def positions(self, names: Sequence[str]) -> list[int]:
        """For each name of another list its index here, or -1.

        Two long lists of the same classes spell some of them differently, and repeat others.
        Where nearly every name agrees with the one at its index, the order is the same.
        """
        found = [self.candidates(name) for name in Classes(tuple(names))._words]
        positions = [min(matches) if len(matches) == 1 else -1 for matches in found]
        agreeing = {index for index, matches in enumerate(found) if index in matches}
        if len(names) != len(self) or len(agreeing) < 0.9 * len(self):
            return positions
        moved = {i: p for i, p in enumerate(positions) if p != -1 and p not in agreeing}
        taken = set(moved.values())
        return [moved.get(index, -1 if index in taken else index) for index in range(len(names))]


@functools.cache
def imagenet() -> Classes:
    """The 1,000 ImageNet classes, with the WordNet id as each one's last synonym."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return Classes(
        tuple(f"{info.label_name_to_description(key)}, {key}" for key in info.label_names())
    )


def class_list(value: Any, folder: Path | None = None) -> tuple[str, ...] | int | None:
    """Class names in index order, or their number, from any of the ways to give them.

    Text is a number, `imagenet`, a file (relative to `folder`), or names with commas between.
    """
    if isinstance(value, str | Path):
        value = _from_text(str(value), folder or Path())
    if value is None:
        return None
    if isinstance(value, numbers.Integral):
        if int(value) < 1:
            raise Refusal(f"a model cannot have {value} classes")
        return int(value)
    if isinstance(value, Mapping):
        value = _from_mapping(value)
    if isinstance(value, Set) or not isinstance(value, Iterable):
        raise Refusal(f"a {type(value).__name__} gives the classes no order: give a list of names")
    names = tuple(", ".join(name[::-1]) if isinstance(name, list) else str(name) for name in value)
    if not names:
        raise Refusal("the list of classes is empty")
    return names


def _from_text(text: str, folder: Path) -> Any:
    if text.isdecimal():
        return int(text)
    path = folder / Path(text).expanduser()
    if len(path.name) > 255 or not path.is_file():
        if text.casefold() == "imagenet":
            return imagenet().names
        if "," in text:
            return [name.strip() for name in text.split(",")]
        raise Refusal(
            f"there is no file '{text}': --classes takes a file of names, names with commas "
            "between them, a number, or imagenet"
        )
    content = read_text(path)
    if path.suffix.lower() != ".json":
        return content.strip().splitlines()
    try:
        found = json.loads(content)
    except ValueError as error:
        raise Refusal(f"{path} is not JSON: {describe(error)}") from None
    return found.get("id2label", found) if isinstance(found, dict) else found


def _from_mapping(mapping: Mapping[Any, Any]) -> list[Any]:
    """From indices to names, or from names to indices, as in torchvision's `class_to_idx`."""
    if all(isinstance(index, numbers.Integral) for index in mapping.values()):
        mapping = {index: name for name, index in mapping.items()}
    names = {str(index): name for index, name in mapping.items()}
    if missing := [index for index in range(len(names)) if str(index) not in names]:
        raise Refusal(f"the classes have no name for index {missing[0]}: number them from 0")
    return [names[str(index)] for index in range(len(names))]
