"""The command that repeats a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feint.audit.options import Options, listed

_OF_THE_MACHINE = {"device", "batch_size", "workers", "ray", "max_total_queries"}
_REPEATED = {"attack", "surrogate", "defence", "victim"}


def command_words(
    victims: Sequence[str | None],
    images: Any,
    labels: Any,
    typed: Mapping[str, Any],
    ensemble: str | None,
) -> list[str] | None:
    """None where Python objects stand in for what a command would name."""
    given = {key: value for key, value in typed.items() if key not in _OF_THE_MACHINE}
    single = [labels, *(given.get(key) for key in ("target", "classes", "surrogate_data"))]
    named = [*victims, images, *listed(given.get("attack")), *listed(given.get("surrogate"))]
    if not all(isinstance(value, str | Path) for value in named) or not all(
        isinstance(value, str | Path | int | None) for value in single
    ):
        return None
    given = {
        key: value for key, value in given.items() if value != Options.model_fields[key].default
    }
    words = ["feint", "attack", *victims, images]
    if ensemble:
        words = ["feint", "transfer", images]
        given |= {"victim": victims, "ensemble": ensemble, "queries": None}
    for key, value in ({"labels": labels} | given).items():
        flag = f"--{key.replace('_', '-')}"
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{key}")
        elif key in _REPEATED:
            words += [word for one in listed(value) for word in (flag, one)]
        elif isinstance(value, dict):
            words += [flag, ",".join(f"{name}={setting}" for name, setting in value.items())]
        elif value is not None:
            words += [flag, ("x" if key == "size" else ",").join(map(str, listed(value)))]
    return [str(word) for word in words]
