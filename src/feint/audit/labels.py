"""From the labels and targets that came with the images to a victim's class indices."""

from typing import Any

import torch

from feint.core.classes import Classes, imagenet
from feint.core.draws import Draws
from feint.core.errors import Refusal
from feint.core.reply import Reply
from feint.data.arrays import as_label
from feint.data.images import ImageSet, Item, Label
from feint.models.victim import Victim


class Labelling:
    """Refuses, when it is made, any label or target that the victim cannot have."""

    def __init__(
        self, victim: Victim, images: ImageSet, target: Any = None, names: Classes | None = None
    ) -> None:
        self._victim, self._target = victim, as_label(target)
        self._stored_names = images.class_names
        self.note: str | None = None
        self.names = names or victim.names or self._infer_names(images)
        used = dict.fromkeys(value for item in images.items for value in (item.label, item.target))
        self._index = {value: self._from_data(value) for value in used}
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

    def _infer_names(self, images: ImageSet) -> Classes | None:
        """Names for a model that has none, where the images leave no doubt about them."""
        count = self._victim.count
        if images.class_names:
            return (
                Classes(tuple(images.class_names))
                if count in (None, len(images.class_names))
                else None
            )
        words = sorted({item.label for item in images.items if isinstance(item.label, str)})
        if count in (None, 1000) and words and all(word[1:].isdigit() for word in words):
            return imagenet() if -1 not in imagenet().positions(words) else None
        if words and count in (None, len(words)):
            self.note = (
                f"{self._victim.name} has no class names, so they are taken in sorted order "
                f"({', '.join(words[:4])}{', ...' * (len(words) > 4)}): --classes gives another"
            )
            return Classes(tuple(words))
        return None

    def _from_data(self, value: Label) -> int | None:
        stored, own = self._stored_names, self.names
        if isinstance(value, int) and stored and own and 0 <= value < len(stored):
            found = own.find(stored[value])
            if found is not None or len(own) != len(stored):
                value = stored[value] if found is None else found
        return self._resolve(value, "label")

    def _resolve(self, value: Label, role: str) -> int | None:
        victim = self._victim
        if isinstance(value, str):
            index = self.names.find(value) if self.names else None
            if index is None and (self.names or victim.feedback):
                raise Refusal(
                    f"{role} '{value}' does not name one class of {victim.name}: "
                    "use a class index, or give the model's class names with --classes"
                )
            return index
        if value is not None and not 0 <= value < (victim.count or value + 1):
            raise Refusal(
                f"{role} {value} is not a class of {victim.name}, whose indices run from 0"
                + (f" to {victim.count - 1}" if victim.count else "")
                + (
                    ": if the labels count from 1, give --label-base 1"
                    if value == victim.count
                    else ""
                )
            )
        return value
