"""What a model may return image by image, and what the engine knows of a served one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

Answer = Sequence[float] | np.ndarray | Tensor | Mapping[Any, float] | int | str
"""All scores or one sigmoid output; scores by class index or name; or a label."""


@dataclass
class Answers:
    replies: list[Answer | None]
    sent: list[int]
    """For each image, every attempt that may have reached the model."""
    faults: dict[int, str] = field(default_factory=dict)
    """Why replies are None, by their place."""


@runtime_checkable
class Remote(Protocol):
    """A model behind a network connection."""

    allowance: int | None
    """How many images the next call may send, retries included."""

    @property
    def connections(self) -> int: ...

    @property
    def parallel(self) -> int:
        """Images in flight that keep it busy."""

    def requests(self, images: int) -> int:
        """The most requests that so many images can take."""

    def share(self, fraction: float) -> None:
        """Keep only this part of the rate and the connections."""

    def close(self) -> None: ...
