"""The exceptions that users are meant to see."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError


class Refusal(ValueError):
    """Input that feint will not run on. The message names the cause and the fix."""


class Halt(Exception):
    """The run cannot go on now. What is finished is kept, and the same call resumes it."""

    def __init__(self, message: str, sent: Sequence[int] | None = None) -> None:
        super().__init__(message)
        self.sent = sent
        """How often each image of the interrupted call was sent."""


def describe(error: BaseException) -> str:
    """Someone else's exception on one line."""
    if isinstance(error, Refusal):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def validated[Settings: BaseModel](
    kind: type[Settings], values: Mapping[str, Any], owner: str
) -> Settings:
    """Build settings, or refuse with every fault in them."""
    try:
        return kind(**values)
    except ValidationError as error:
        faults = [
            f"no setting '{fault['loc'][0]}' (there are: {', '.join(kind.model_fields)})"
            if fault["type"] == "extra_forbidden"
            else ": ".join(
                [*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")]
            )
            for fault in error.errors()
        ]
        raise Refusal(f"{owner}: {'; '.join(faults)}") from None
