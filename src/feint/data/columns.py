"""Finding the images, labels and targets among a table's columns, and reading their cells."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.classes import plain
from feint.core.errors import Refusal
from feint.data.images import Label

_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?")
"""An index, also as a spreadsheet writes it: 3.0, or 3,00."""


def as_label(value: Any) -> Label:
    """A cell or an element as an index, a name, or nothing."""
    if isinstance(value, Tensor | np.ndarray | np.generic | list | tuple):
        values = np.ravel(value.tolist() if isinstance(value, Tensor) else value)
        if len(values) != 1:
            raise Refusal("each label must be one class index or name: take the argmax of one-hot")
        (value,) = values.tolist()
    if isinstance(value, int):
        return int(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip()
    return int(whole[1]) if (whole := _WHOLE.fullmatch(text)) else text or None


@dataclass(frozen=True)
class Columns:
    """Column names, where they are not the usual ones."""

    file: str | None = None
    label: str | None = None
    target: str | None = None

    def matches(self, role: str, header: Sequence[str], *usual: str) -> list[str]:
        """The columns with the first of the role's names that the header has."""
        named = getattr(self, role)
        if named and header.count(named) == 1:
            return [named]
        present = [plain(column) for column in header]
        for name in map(plain, [named] if named else usual or [role]):
            if name in present:
                return [c for c, key in zip(header, present, strict=True) if key == name]
        return []

    def find(self, role: str, header: Sequence[str], *usual: str) -> str | None:
        """The header's column for a role. Only the images' must exist, and any that is named."""
        found, named = self.matches(role, header, *usual), getattr(self, role)
        if len(found) > 1:
            raise Refusal(f"{len(found)} columns are called '{found[0]}': rename all but one")
        if not found and (named or role == "file"):
            raise Refusal(
                f"no column '{named or (*usual, role)[0]}' among {', '.join(header)[:300]}: "
                f"name the right one with --{role}-column"
            )
        return found[0] if found else None


def unlabelled(source: object, others: Sequence[str]) -> list[str]:
    """A note for a file in which one of the `others` may be the labels."""
    text = f"{source} has no labels, unless --label-column names one of {', '.join(others)[:200]}."
    return [text] if others else []
