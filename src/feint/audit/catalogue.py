"""`feint.list`."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

from feint.attacks.base import QueryAttack, TransferAttack
from feint.attacks.registry import attack_types
from feint.defences.base import Defence
from feint.defences.registry import defence_types


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    description: str
    settings: dict[str, Any]
    """Each setting's default. None means that it is chosen to suit the run."""


def list(what: Literal["attacks", "defences"] = "attacks") -> tuple[Entry, ...]:
    """Every attack or every defence, with its settings."""
    types = defence_types() if what == "defences" else attack_types()
    kinds = {TransferAttack: "transfer", QueryAttack: "query", Defence: "defence", object: "either"}
    return tuple(
        Entry(
            name,
            next(word for base, word in kinds.items() if issubclass(kind, base)),
            inspect.getdoc(kind) or "",
            {key: field.default for key, field in kind.model_fields.items()},
        )
        for name, kind in types.items()
    )
