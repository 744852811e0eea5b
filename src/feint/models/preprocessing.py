"""What a model takes and returns, as users write it in options and files."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

Layout = Literal["nchw", "nhwc", "nhw", "flat"]
ChannelOrder = Literal["rgb", "bgr"]
Outputs = Literal["logits", "probabilities", "tags"]


def _numbers(value: Any) -> Any:
    """A number, a sequence, an array or text such as "[0.5, 0.5, 0.5]", as a flat list."""
    if isinstance(value, str):
        return re.split(r"\s*(?:[,;x×\s]|\.\.|(?<=\d)-)\s*", value.strip("[]() ").lower())
    if value is None or isinstance(value, list | tuple):
        return value
    return np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist()


def _sides(value: Any) -> Any:
    sides = _numbers(value)
    return [*sides, *sides] if sides and len(sides) == 1 else sides or None


_LISTED = BeforeValidator(_numbers)
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _grey_or_colour(channels: int | None) -> int | None:
    if channels not in (None, 1, 3):
        raise ValueError("must be 1 or 3")
    return channels


Channels = Annotated[int | None, AfterValidator(_grey_or_colour)]
Sides = Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_sides)]


class Preprocessing(BaseModel):
    """The fields of `Model` that have these names. None leaves the model's own."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: Sides = None
    channels: Channels = None
    mean: Annotated[tuple[float, ...] | None, _LISTED] = None
    std: Annotated[tuple[PositiveFloat, ...] | None, _LISTED] = None
    range: Annotated[tuple[float, ...] | None, _LISTED] = None
    layout: Annotated[Layout | None, _ANY_CASE] = None
    channel_order: Annotated[ChannelOrder | None, _ANY_CASE] = None
    outputs: Annotated[Outputs | None, _ANY_CASE] = None

    @field_validator("mean", "std")
    @classmethod
    def _per_channel(cls, values: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if values is not None and len(values) not in (1, 3):
            raise ValueError("give one number, or one for each of three channels")
        return values

    @field_validator("range")
    @classmethod
    def _black_and_white(cls, ends: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if ends is not None and (len(ends) != 2 or ends[0] >= ends[1]):
            raise ValueError("give the values of black and white, such as 0,255 or -1,1")
        return ends

    def given(self) -> dict[str, Any]:
        """Those of these fields that are set, and none of a subclass's."""
        values = {name: getattr(self, name) for name in Preprocessing.model_fields}
        return {name: value for name, value in values.items() if value is not None}


def from_shape(shape: Sequence[object]) -> dict[str, Any]:
    """The size, channels and layout that a declared input shape shows. Its batch comes first."""
    sides = [side if isinstance(side, int) and side > 0 else None for side in shape[1:]]
    found: dict[str, Any] = {}
    if len(sides) == 1:
        return {"layout": "flat"}
    if len(sides) == 2:
        found = {"layout": "nhw", "channels": 1}
    elif len(sides) == 3 and sides[0] in (1, 3):
        found = {"channels": sides.pop(0)}
    elif len(sides) == 3 and sides[2] in (1, 3):
        found = {"layout": "nhwc", "channels": sides.pop()}
    return found | ({"size": tuple(sides)} if found and all(sides) else {})
