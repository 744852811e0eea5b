"""From the labels and targets that came with the images to a victim's class indices."""

import difflib
from collections.abc import Sequence
from typing import Any

import torch

from feint.core.classes import WORDNET_ID, Classes, imagenet, plain
from feint.core.draws import Draws
from feint.core.errors import Refusal
from feint.core.reply import Reply
from feint.data.columns import as_label
from feint.data.images import ImageSet, Item, Label
from feint.models.victim import Victim

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def _some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:4])) + ", ..." * (len(names) > 4)


class Labelling:
    """Refuses, when it is made, any label or target that the victim cannot have.

    Before the victim's first answer some of that cannot be known, so it is made again afterwards.
    Whatever it has to assume is said in `note`.
    """

    def __init__(
        self, victim: Victim, images: ImageSet, target: Any = None, names: Classes | None = None
    ) -> None:
        self._victim, self._target, self._notes = victim, as_label(target), [*images.notes]
        labels = dict.fromkeys(item.label for item in images.items)
        used = [*(labels | dict.fromkeys(item.target for item in images.items))]
        self._check_folders(images)
        self.names = (
            None if victim.open else names or victim.names or self._infer(images, [*labels])
        )
        self._numbers = self._numbers_as_names(images, used)
        stored = self._from_stored(images.class_names or (), used)
        self._index = {
            value: stored[value] if value in stored else self._resolve(value, "label")
            for value in used
        }
        if None in labels and len(labels) > 1:
            bare = [item.name for item in images.items if item.label is None]
            self._notes.append(
                f"{len(bare)} of {len(images.items)} images have no label ({_some(bare)}), so the "
                "model's own answers count as right for them."
            )
        self.targeted = target is not None or any(item.target is not None for item in images.items)
        self._fixed = None
        if self._target == "runner-up":
            if victim.feedback == "label":
                raise Refusal(f"{victim.name} gives only labels, so it has no runner-up to target")
        elif self._target == "random":
            if victim.feedback and victim.count is None:
                raise Refusal("a random target needs the number of classes: give --classes")
        else:
            self._fixed = self._resolve(self._target, "target")

    @property
    def note(self) -> str | None:
        return " ".join(self._notes) or None

    @property
    def highest(self) -> int:
        return max(index or 0 for index in (*self._index.values(), self._fixed))

    def given(self, item: Item) -> int | None:
        return self._index[item.label]

    def target(self, item: Item, label: int, clean: Reply, seed: int) -> int | None:
        """`clean` is the victim's reply to this one image."""
        if self._target == "runner-up":
            others = clean.scores[0].where(clean.known[0], -torch.inf)
            others[label] = -torch.inf
            return int(others.argmax()) if others.isfinite().any() else None
        if self._target == "random":
            assert self._victim.count
            draws = Draws.of(seed, [item.name], torch.device("cpu")).at("target")
            return (label + 1 + int(draws.integers(self._victim.count - 1))) % self._victim.count
        return self._index[item.target] if self._target is None else self._fixed

    def _check_folders(self, images: ImageSet) -> None:
        folders, own = [*images.folders.values()], self._victim.names
        splits = folders and {*map(plain, folders)} <= _SPLITS
        if splits and not (own and all(map(own.candidates, folders))):
            raise Refusal(
                f"the folders of {images.source} ({_some(folders)}) would be taken for classes: "
                f"give one of them, such as {images.source}/{folders[0]}"
            )

    def _infer(self, images: ImageSet, labels: list[Label]) -> Classes | None:
        """Names for a model that has none, where the images leave little doubt about them."""
        name, count = self._victim.name, self._victim.count
        if images.class_names and count in (None, len(images.class_names)):
            return Classes(tuple(images.class_names))
        words = sorted(images.class_names or (one for one in labels if isinstance(one, str)))
        ids = words and count in (None, 1000) and all(map(WORDNET_ID.search, words))
        if ids and all(map(imagenet().candidates, words)):
            if count is None:
                self._notes.append(f"{name} is taken to have ImageNet's 1,000 classes.")
            return imagenet()
        if images.class_names:
            return None
        folders = sorted(images.folders.values())
        if not words:
            if folders != sorted(folders, key=lambda folder: as_label(folder) or 0):
                self._notes.append(
                    "The folders' numbers are taken as class indices. If the model was trained on "
                    f"them in sorted order ({_some(folders)}), give that order with --classes."
                )
            return None
        if folders:
            words = sorted({*words, *folders})
        elif count is None and any(isinstance(label, int) for label in labels):
            return None
        if len(words) != count:  # One class may have been typed in several ways.
            words = sorted({plain(word): word for word in words}.values(), key=plain)
        if len(words) < 2 or count not in (None, len(words)):
            return None
        self._notes.append(
            f"{name} has no class names, so they are taken in sorted order ({_some(words)})"
            f"{'' if count else ', and as all that it has'}: --classes gives another."
        )
        return Classes(tuple(words))

    def _numbers_as_names(self, images: ImageSet, used: list[Label]) -> dict[Label, int | None]:
        """The class of each number, if the labels' numbers are names such as "747", not indices."""
        victim, numbers = self._victim, [value for value in used if isinstance(value, int)]
        if not numbers or images.class_names:
            return {}
        named = bool(images.folders) or any(isinstance(value, str) for value in used)
        if victim.open and named:
            return {n: victim.index_of(images.folders.get(n, str(n))) for n in numbers}
        own = self.names.names if self.names else ()
        found: dict[Label, int | None] = {as_label(name): index for index, name in enumerate(own)}
        if any(n not in found for n in numbers) or all(found[n] == n for n in numbers):
            return {}
        if named or not all(0 <= n < len(own) for n in numbers):
            return found
        self._notes.append(
            f"The labels are taken as class indices, although {victim.name} also has classes with "
            f"these numbers as names ({_some(own)})."
        )
        return {}

    def _from_stored(self, stored: Sequence[str], used: list[Label]) -> dict[Label, int | None]:
        """The classes of labels that count through a list of names which came with the images."""
        victim, own = self._victim, self.names
        values = [value for value in used if isinstance(value, int) and 0 <= value < len(stored)]
        positions = own.positions(stored) if own else [-1] * len(stored)
        in_place = all(position in (-1, index) for index, position in enumerate(positions))
        if own and len(own) == len(stored) and in_place:
            positions = list(range(len(stored)))
        if own and (
            guessed := [
                stored[v] for v in values if positions[v] == v and not own.candidates(stored[v])
            ]
        ):
            self._notes.append(
                f"{victim.name} has no class named {_some(guessed)}, so those labels are taken to "
                "mean its classes of the same index."
            )
        numbered = all(isinstance(as_label(name), int) for name in stored) and not victim.open

        def index(value: int) -> int | None:
            if positions[value] != -1:
                return positions[value]
            if not own and not numbered and (victim.count or len(stored)) < len(stored):
                return self._resolve(value, "label")
            return self._resolve(as_label(stored[value]) if numbered else stored[value], "label")

        return {value: index(value) for value in values}

    def _resolve(self, value: Label, role: str) -> int | None:
        victim = self._victim
        if value is None:
            return None
        if isinstance(value, str):
            return self._by_name(value, role)
        if value in self._numbers:
            return self._numbers[value]
        if victim.open:
            raise Refusal(
                f"{role} {value} is an index, but {victim.name} answers with names: give {role}s "
                "as names, or the model's class names in index order with --classes"
            )
        if not 0 <= value < (victim.count or value + 1):
            raise Refusal(
                f"{role} {value} is not a class of {victim.name}, whose indices run from 0"
                + (f" to {victim.count - 1}" if victim.count else "")
                + ": if the labels count from 1, give --label-base 1" * (value == victim.count)
            )
        return value

    def _by_name(self, name: str, role: str) -> int | None:
        victim, own = self._victim, self.names
        if victim.open:
            return victim.index_of(name)
        matches = sorted(own.candidates(name)) if own else []
        if len(matches) == 1:
            return matches[0]
        if not victim.names and not victim.feedback:
            return None  # It may yet turn out to answer with names.
        if own and matches:
            choices = " or ".join(f"{index} ({own.names[index]})" for index in matches[:4])
            raise Refusal(f"{role} '{name}' could be class {choices}: use the index")
        if not own:
            raise Refusal(
                f"{role} '{name}' is a name, but {victim.name} has only numbers for its classes: "
                f"give all {victim.count or 'their'} names in index order with --classes, "
                "or use a class index"
            )
        titles = [own.title(index) for index in range(len(own))]
        close = difflib.get_close_matches(name, titles, 1)
        raise Refusal(
            f"{role} '{name}' does not name one class of {victim.name}"
            + (f" (is it '{close[0]}'?)" if close else f" ({_some(titles)})")
            + ": use a class index, or give all of the model's class names with --classes"
        )
