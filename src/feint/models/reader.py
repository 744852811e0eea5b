"""Puts a model's answers in one form, and keeps what they have shown about the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.answers import Answer
from feint.core.classes import Classes
from feint.core.errors import Refusal
from feint.core.reply import Feedback, Reply
from feint.models.vocabulary import CAPACITY, NOTHING, Vocabulary

_UNKNOWN_GAP = 1.0
"""How far below the lowest known log-probability the unknown ones are put, all together."""
_UNDERFLOW = -104.0
"""The logarithm of the smallest float32: where the rivals of a certain answer must lie."""


@dataclass
class Reader:
    name: str
    names: Classes | None
    count: int | None
    """The number of classes, once declared or seen. Bare labels and names do not show it."""
    outputs: str | None
    """Logits, probabilities or tags, where declared or settled."""
    feedback: Feedback | None = None
    width: int = 0
    """How many scores its answers have."""
    vocabulary: Vocabulary | None = None
    """For a model that answers with names which nobody has listed."""
    settled: bool = False
    """Whether the preflight is over, so that `feedback` is final."""
    lone_values: list[float] = field(default_factory=list)
    """Answers of one number each, while it is open whether they are logits or probabilities."""

    matches: dict[str, int | None] = field(default_factory=dict)
    only_probabilities: bool | None = None
    """Whether all scores so far could be probabilities."""

    @property
    def open(self) -> bool:
        return self.vocabulary is not None

    def index_of(self, name: str) -> int | None:
        """The class that the user means."""
        if self.vocabulary:
            return self.vocabulary.named(name)
        return self.names.find(name) if self.names else None

    def stored(self, index: int | None) -> int | str | None:
        """A class as rows give it."""
        return self.vocabulary.names[index] if self.vocabulary and index is not None else index

    def settle(self) -> None:
        """From here on every answer is read in the same way."""
        self.settled = True
        if self.outputs is None and self.only_probabilities is not None:
            self.outputs = "probabilities" if self.only_probabilities else "logits"

    def settle_lone_output(self) -> None:
        """A logit is negative for one of its classes, where a probability is below a half."""
        values, self.lone_values = torch.tensor(self.lone_values), []
        values = values[values.isfinite()]
        inside = bool(((values >= 0) & (values <= 1)).all())
        if inside and values.min() < 0.5 < values.max():
            self.outputs = "probabilities"
        elif not inside and not values.equal(values.round()):
            self.outputs = "logits"
        else:
            raise Refusal(
                f"{self.name} returns one number for each image, from {values.min():.3g} to "
                f"{values.max():.3g} so far, and that does not show what it means: give --outputs "
                "logits or --outputs probabilities, or return labels as integers"
            )
        self.feedback = None

    def read(self, pixels: Tensor, output: Any) -> Reply:
        """A row whose scores are not numbers is left unanswered."""
        values = self._dense(logits_of(output, len(pixels))).to(pixels.device)
        if len(pixels) == 1 and values.dim() == (values.numel() > 1):
            values = values[None]  # A `squeeze` has taken the batch's axis too.
        if values.dim() > 2 and values.shape[1] == values[0].numel():
            values = values.flatten(1)
        if values.dim() not in (1, 2) or len(values) != len(pixels):
            raise Refusal(
                f"{self.name} returned shape {list(values.shape)} for {len(pixels)} images: "
                "it must return [N, classes] scores or [N] integer labels"
            )
        if values[0].numel() > 1:
            return self._scores(pixels, values)
        if values.is_floating_point():
            return self._scores(pixels, self._two_classes(values.flatten().float()))
        self.feedback = self.feedback or "label"
        labels, nothing = values.flatten().long(), pixels.new_empty(len(pixels), 0)
        return Reply(pixels, labels >= 0, labels, nothing, nothing.bool())

    def _two_classes(self, lone: Tensor) -> Tensor:
        if self.outputs is None:
            self.lone_values += lone.tolist()
        if self.outputs in (None, "logits"):
            return torch.stack([torch.zeros_like(lone), lone], 1)
        if ((lone < 0) | (lone > 1)).any():
            raise Refusal(
                f"{self.name} returned a number outside [0, 1], so it is no probability: "
                "give --outputs logits and a new --out"
            )
        return torch.stack([1 - lone, lone], 1)

    def _dense(self, output: Any) -> Tensor:
        """A tensor, in which the classes that a top-k answer leaves out are -inf."""
        if isinstance(output, Tensor):
            return output
        if isinstance(output, np.ndarray) and output.dtype.kind not in "OUS":
            return torch.tensor(output)
        if not hasattr(output, "indices"):
            return self._listed(output)
        blank = output.values.new_full((len(output.values), self._room()), -torch.inf)
        return blank.scatter(1, output.indices, output.values)

    def _listed(self, answers: Sequence[Answer]) -> Tensor:
        if not isinstance(answers, list | tuple | np.ndarray):
            raise Refusal(
                f"{self.name} returned a {type(answers).__name__}: it must return "
                "[N, classes] scores, [N] labels, or a list with one answer for each image"
            )
        if all(isinstance(answer, str) for answer in answers):
            return torch.tensor([self._class_of(answer) for answer in answers])
        tables = [answer for answer in map(_table, answers) if isinstance(answer, Mapping)]
        if not tables:
            return torch.stack([torch.as_tensor(answer) for answer in answers])
        if self.outputs == "tags":
            tables = [table or {NOTHING: 1e-3} for table in tables]
        places = [[self._class_of(key) for key in table] for table in tables]
        values = torch.full((len(tables), self._room()), -torch.inf)
        for row, classes, table in zip(values, places, tables, strict=True):
            scores = torch.tensor([*table.values()], dtype=row.dtype)
            row.scatter_reduce_(0, torch.tensor(classes, dtype=torch.long), scores, "amax")
        return values

    def _class_of(self, key: Any) -> int:
        if isinstance(key, str):
            if self.vocabulary:
                return self.vocabulary.heard(key)
            if self.names and (index := self._listed_as(key)) is not None:
                return index
            if not key.isdecimal() and not self.names:
                self.vocabulary, self.count = Vocabulary(), None
                return self.vocabulary.heard(key)
        if not str(key).isdecimal() or int(key) >= (self.count or int(key) + 1):
            raise Refusal(
                f"{self.name} answered '{str(key)[:80]}', which is not one of its {self.count} "
                "classes: correct --classes, or leave it out if the model answers with names"
            )
        return int(key)

    def _listed_as(self, name: str) -> int | None:
        """Where two classes share a name, the model cannot tell us which: it is the first."""
        assert self.names
        if name not in self.matches:
            title, found = name.split(",")[0], self.names.candidates(name)
            exact = {index for index in found if self.names.title(index) == title}
            self.matches[name] = min(exact or found, default=None)
        return self.matches[name]

    def _room(self) -> int:
        if self.count is None and not self.open:
            raise Refusal(
                f"{self.name} returns its top k, which does not show how many classes it has: "
                "give them with --classes, or feint.Model(function, classes=...)"
            )
        return self.count or CAPACITY

    def _scores(self, pixels: Tensor, values: Tensor) -> Reply:
        if self.count not in (None, values.shape[1]):
            raise Refusal(
                f"{self.name} returned {values.shape[1]} scores but has {self.count} classes: "
                "give one class name for each score"
            )
        self.width = values.shape[1]
        self.count = None if self.open else self.width
        label, values = values.argmax(1), values.float()
        if self.settled and self.outputs == "logits" and math.isfinite(values.sum()):
            known = torch.ones_like(values, dtype=torch.bool)
            return Reply(pixels, known[:, 0], label, values, known)
        given = values != -torch.inf
        listed = values.where(given, 0)
        scores = torch.where(self._are_probabilities(listed, given), listed.log(), values)
        known = scores.isfinite()
        answered = known.any(1) & (scores < torch.inf).all(1)
        alone = known.sum(1, True) == 1
        if answered.any() and (
            not self.feedback or (self.feedback == "label" and not self.settled)
        ):
            one_hot = (alone & (scores.amax(1, True) == 0))[answered].all()
            self.feedback = "label" if one_hot else "scores" if given[answered].all() else "top-k"
        unknown = scores.where(known, torch.inf).amin(1, True) - _UNKNOWN_GAP
        unknown -= (~known).sum(1, True).clamp(min=1).log()
        if self.outputs != "tags":
            unknown = torch.where(alone, unknown.clamp(max=_UNDERFLOW), unknown)
        scores = scores.where(known, unknown).where(answered[:, None], 0)
        return Reply(pixels, answered, label, scores, known)

    def _are_probabilities(self, listed: Tensor, given: Tensor) -> Tensor:
        """[N, 1]. Those that are cut short or rounded to zero may add up to less than 1."""
        if self.outputs is not None or self.lone_values:
            declared = self.outputs in ("probabilities", "tags")
            if declared and (listed < 0).any():
                raise Refusal(
                    f"{self.name} returned negative scores, which are no {self.outputs}: "
                    "give --outputs logits"
                )
            return torch.full_like(given[:, :1], declared)
        total = listed.sum(1, True)
        least = torch.where(given.all(1, True), 0.98 - 0.8 * (listed == 0).any(1, True), 0)
        found = (listed >= 0).all(1, True) & (total > least) & (total < 1.02)
        if (usable := total.isfinite()).any():
            self.only_probabilities = self.only_probabilities is not False and bool(
                found[usable].all()
            )
        return found


def logits_of(output: Any, count: int) -> Any:
    """The scores, out of an object, a dictionary or a tuple that holds other things too."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    if type(output) is tuple and output and np.shape(getattr(output[0], "shape", ())) == (2,):
        return output[0] if len(output[0]) == count else output
    return getattr(output, "logits", output)


def _table(answer: Any) -> Any:
    """A transformers pipeline lists an image's classes as records."""
    if isinstance(answer, list) and answer and isinstance(answer[0], Mapping):
        return {entry["label"]: entry["score"] for entry in answer}
    return answer
