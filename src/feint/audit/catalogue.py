"""`feint.list`."""

import inspect
from dataclasses import dataclass
from typing import Any

from feint.attacks.base import QueryAttack, TransferAttack
from feint.attacks.registry import attack_types


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    description: str
    settings: dict[str, Any]
    """Each setting's default. None means that it is chosen to suit the run."""


def list() -> tuple[Entry, ...]:
    """Every attack, with its settings."""
    return tuple(
        Entry(
            name,
            "transfer"
            if issubclass(kind, TransferAttack)
            else "query"
            if issubclass(kind, QueryAttack)
            else "either",
            inspect.getdoc(kind) or "",
            {key: field.default for key, field in kind.model_fields.items()},
        )
        for name, kind in attack_types().items()
    )
