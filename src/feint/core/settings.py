"""Settings as they are written on the command line."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from feint.core.errors import Refusal


def _quotient(value: Any) -> Any:
    if isinstance(value, str) and "/" in value:
        numerator, denominator = map(float, value.split("/"))
        return numerator / denominator if denominator else value
    return value


Amount = Annotated[float, BeforeValidator(_quotient), Field(gt=0)]
"""A positive setting in pixel units, which may be written as 2/255."""


def split_settings(text: str) -> tuple[str, dict[str, str]]:
    """The parts of `NAME[:key=value,...]`."""
    name, _, rest = text.partition(":")
    settings = {}
    # A comma ends a value only where another key follows, since paths may hold commas.
    for pair in re.split(r",\s*(?=[\w.-]+=)", rest) if rest else ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise Refusal(f"write the settings of {name} as {name}:key=value,key=value")
        head, dot, tail = key.strip().partition(".")
        settings[head.replace("-", "_") + dot + tail] = value
    return name, settings
