"""What a function can be seen to use: its modules, its weights and its code."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from feint.models.functions import OnArrays, learned

_LONGEST = 1000
"""A longer container holds data, not a model."""


def parts(function: Any, depth: int = 4) -> list[Any]:
    """A callable, and the objects that it can be seen to use, also through other callables."""
    if isinstance(function, OnArrays):
        function = function.function
    if inspect.ismethod(function):
        function = function.__self__
    elif not callable(function) or isinstance(function, type):
        return [function]
    if isinstance(function, nn.Module) or not depth:
        return [function]
    if isinstance(function, functools.partial):
        used = [function.func, *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        scopes = sorted((dict(names.globals) | dict(names.nonlocals)).items())
        used = [*(value for _, value in scopes), *(function.__defaults__ or ())]
    else:
        used = [*getattr(function, "__dict__", {}).values()]
    return [function, *(part for value in used for part in parts(value, depth - 1))]


def held(function: Any) -> list[Any]:
    """Modules and weights that `parts` has inside containers, or inside objects of other kinds."""
    seen = {id(part): part for part in parts(function)}
    found: list[Any] = []
    level = list(seen.values())
    for _ in range(3):
        inner: dict[int, Any] = {}
        for part in (part for part in level if not isinstance(part, nn.Module | type | ModuleType)):
            weights = [np.frombuffer(content, np.uint8) for content in learned(part)]
            if weights := weights or _named_arrays(part):
                found += weights
            else:
                inner |= {id(value): value for value in _members(part) if id(value) not in seen}
        seen |= inner
        level = list(inner.values())
        found += [value for value in level if isinstance(value, nn.Module)]
    return found


def _named_arrays(part: Any) -> list[Any]:
    """Arrays in a list are left out, since that is where a function logs what it was sent."""
    if not isinstance(part, Mapping) or not all(isinstance(key, str) for key in part):
        return []
    values = [*part.values()]
    return values if all(isinstance(value, np.ndarray | Tensor) for value in values) else []


def _members(part: Any) -> Iterable[Any]:
    if isinstance(part, dict | list | tuple):
        return () if len(part) > _LONGEST else part.values() if isinstance(part, dict) else part
    return getattr(part, "__dict__", {}).values()


def of(found: Iterable[Any]) -> Iterator[object]:
    """What goes into a fingerprint for these parts."""
    for part in found:
        if isinstance(part, nn.Module):
            yield [type(module).__name__ for module in part.modules()]
            yield from (*part.parameters(), *part.buffers())
        elif isinstance(part, Tensor):
            yield part
        elif isinstance(part, np.ndarray):
            yield part.tobytes()
        elif inspect.isfunction(part):
            code = part.__code__
            yield code.co_code, code.co_names
            yield [value for value in code.co_consts if isinstance(value, int | float | str)]
