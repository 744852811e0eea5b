"""Attacks that users write: loading them, and noticing when their code has changed."""

import inspect
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType
from typing import Any

from feint.attacks.base import Attack, QueryAttack, TransferAttack
from feint.core.errors import Refusal, describe
from feint.core.files import fingerprint
from feint.models.loading import python_namespace


def installed() -> dict[str, str]:
    """`module:Class` by name, for the entry points of other packages. Nothing is imported."""
    return {
        point.name: f"{point.module}:{point.attr}" for point in entry_points(group="feint.attacks")
    }


def load_class(text: str) -> type[Attack]:
    """From `FILE.py:Class` or `module:Class`."""
    place, _, name = text.rpartition(":")
    try:
        namespace = python_namespace(place)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"could not load attack '{text}': {describe(error)}") from error
    if name not in namespace:
        raise Refusal(f"'{place}' defines no '{name}': name the attack's class")
    return checked(namespace[name], f"'{text}'")


def checked(kind: Any, title: str) -> type[Attack]:
    """`kind`, if it is a class of attack that can run."""
    if not (isinstance(kind, type) and issubclass(kind, Attack)) or not (
        issubclass(kind, QueryAttack | TransferAttack) or kind.adapted is not Attack.adapted
    ):
        raise Refusal(
            f"{title} is no attack: subclass QueryAttack or TransferAttack from feint.attacks"
        )
    if missing := sorted(kind.__abstractmethods__):
        raise Refusal(f"attack {title} must define {' and '.join(missing)}")
    return kind


def code_fingerprint(kind: type[Attack]) -> str | None:
    """A digest of the code that a user wrote for this class, or None if it is all feint's."""
    written = [base for base in kind.__mro__ if base not in QueryAttack.__mro__ and not _ours(base)]
    seen: set[int] = set()
    return fingerprint(part for base in written for part in _code(base, seen)) if written else None


def _ours(thing: Any) -> bool:
    return str(thing.__module__).startswith("feint.")


def _code(thing: Any, seen: set[int]) -> Iterator[object]:
    """Source files, and the compiled code too, since a notebook's classes have no file."""
    if isinstance(thing, int | float | str):
        yield thing
    elif isinstance(thing, tuple | list | frozenset):
        for item in sorted(thing, key=repr) if isinstance(thing, frozenset) else thing:
            yield from _code(item, seen)
    elif isinstance(thing, CodeType):
        yield thing.co_code, thing.co_names
        yield from _code(thing.co_consts, seen)
    elif isinstance(thing, property):
        yield from _code(thing.fget, seen)
    elif id(thing) not in seen and (
        inspect.isclass(thing) or hasattr(thing, "__wrapped__") or inspect.isfunction(thing)
    ):
        seen.add(id(thing))
        yield from _definition(inspect.unwrap(thing), seen)


def _definition(thing: Any, seen: set[int]) -> Iterator[object]:
    if origin := getattr(inspect.getmodule(thing), "__file__", None):
        yield Path(origin).read_bytes()
    if inspect.isfunction(thing):
        scopes = inspect.getclosurevars(thing)
        used = [value for _, value in sorted({**scopes.globals, **scopes.nonlocals}.items())]
        used += [thing.__code__, thing.__defaults__]
    else:
        used = [value for key, value in vars(thing).items() if callable(value) or key[0] != "_"]
    # What comes from other modules, such as torch, is not the attack's own code.
    yield from _code(
        [u for u in used if getattr(u, "__module__", thing.__module__) == thing.__module__], seen
    )
