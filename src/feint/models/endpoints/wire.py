"""What the wire formats share: images as PNG files or numbers, and answers in one form."""

import json
import struct
import zlib
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feint.core.answers import Answer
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
    levels, scale = np.empty(images.shape, np.uint8), 255 if datatype == "bytes" else 1
    for image, out in zip(images, levels, strict=True):  # One at a time stays in the cache.
        out[...] = np.rint(image * scale).clip(0, 255)
    return levels


def png(levels: Array) -> bytes:
    """A PNG file without filters or compression, of which perturbed photographs need little.

    Pillow tries its filters even when told not to compress, and that limits the request rate.
    """
    channels, height, width = levels.shape
    rows = np.zeros((height, 1 + width * channels), np.uint8)  # Each begins with its filter, 0.
    for channel, plane in enumerate(levels):
        rows[:, 1 + channel :: channels] = plane
    header = struct.pack(">2I5B", width, height, 8, {1: 0, 3: 2}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.data, 0), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def parse(content: bytes) -> Any:
    """The standard parser, which takes the bare NaN and Infinity that some servers write."""
    try:
        return json.loads(content)
    except ValueError, RecursionError:
        raise ValueError(
            f"the reply is not JSON: {content[:1000].decode(errors='replace')}"
        ) from None


def as_scores(value: Any) -> Array:
    """One image's scores. A null is what some servers write for NaN."""
    try:
        scores = np.atleast_1d(np.array(value, np.float64).squeeze())
    except ValueError, TypeError, OverflowError:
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
