"""What the wire formats share: images as PNG files or numbers, and answers in one form."""

import io
import json
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feint.core.answers import Answer
from feint.core.errors import Refusal
from feint.models.endpoints.credentials import Credentials
from feint.models.endpoints.link import Message

Array = NDArray[Any]

DTYPES = {"fp16": "<f2", "fp32": "<f4", "fp64": "<f8", "uint8": "u1"}
JSON = {"Content-Type": "application/json"}


class Format(Protocol):
    url: str
    batches: bool
    datatype: str
    """A key of DTYPES, or "bytes" for PNG files."""

    def request(self, images: Array, credentials: Credentials) -> Message: ...

    def answers(self, reply: Message, count: int) -> list[Answer]:
        """Raises Misfit, or another ValueError if the reply is broken."""


class Misfit(ValueError):
    """A well-formed reply that does not hold what the settings say."""


def as_sent(images: Array, datatype: str) -> Array:
    """The values that travel. For files they are grey levels, [N, C, H, W]."""
    if datatype not in ("bytes", "uint8"):
        return np.ascontiguousarray(images, DTYPES[datatype])
    return (images * 255 if datatype == "bytes" else images).round().clip(0, 255).astype("u1", "C")


def png(levels: Array) -> bytes:
    if len(levels) not in (1, 3):
        raise Refusal(f"an image of shape {list(levels.shape)} cannot be sent as a PNG file")
    file = io.BytesIO()
    image = Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))
    # Perturbed photographs hardly compress, and trying would limit the request rate.
    image.save(file, "PNG", compress_level=0)
    return file.getvalue()


def parse(content: bytes) -> Any:
    """The standard parser, which takes the bare NaN and Infinity that some servers write."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError(
            f"the reply is not JSON: {content[:1000].decode(errors='replace')}"
        ) from None


def as_scores(value: Any) -> Array:
    """One image's scores. A null is what some servers write for NaN."""
    try:
        scores = np.atleast_1d(np.array(value, np.float64).squeeze())
    except (ValueError, TypeError, OverflowError):
        scores = np.empty(0)
    if scores.ndim > 1 or not scores.size:
        raise Misfit(f"{excerpt(value)} is not one image's scores")
    return scores


def as_label(value: Any) -> int | str:
    """One image's label, or the first of a ranked list."""
    if isinstance(value, list) and value:
        return as_label(value[0])
    if isinstance(value, str) and value:
        return value
    if isinstance(value, int | float) and 0 <= value < 2**31 and value == int(value):
        return int(value)
    raise Misfit(f"{excerpt(value)} is not a label")


def excerpt(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:1000]
