"""Everything that a run will do, settled before the first query."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from feint.attacks.base import Attack
from feint.audit.options import Options
from feint.audit.run import FORMAT
from feint.core.errors import Refusal, describe
from feint.core.threat import Threat
from feint.data.images import ImageSet, Item, Size
from feint.models.model import Model
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim


@dataclass(frozen=True, eq=False)
class Job:
    """One attack with one set of surrogates."""

    name: str
    attack: Attack
    surrogates: Sequence[Surrogate]
    surrogate_name: str | None = None

    def key(self, item: Item, victim: Victim) -> tuple[str, str, str, str | None]:
        return item.name, self.name, victim.name, self.surrogate_name


@dataclass(frozen=True)
class Pictures:
    """The user's images at the size and channels of the run."""

    whole: ImageSet
    chosen: ImageSet
    size: Size | None
    channels: int

    def load(self, item: Item, size: Size | None = None) -> Tensor | str:
        """The pixels, or why there are none."""
        try:
            return item.pixels(size or self.size, self.channels)
        except Exception as error:  # Decoders raise many kinds on a damaged file.
            return f"the image could not be read: {describe(error)}"

    def readable(
        self, items: Iterable[Item], size: Size | None = None
    ) -> Iterator[tuple[Item, Tensor]]:
        loaded = ((item, self.load(item, size)) for item in items)
        return ((item, pixels) for item, pixels in loaded if isinstance(pixels, Tensor))

    @functools.cached_property
    def shape(self) -> torch.Size:
        """The first image's."""
        for _, pixels in self.readable(self.chosen.items):
            return pixels.shape
        first = self.chosen.items[0]
        raise Refusal(
            f"no image in {self.whole.source} is usable; {first.name}: {self.load(first)}"
        )


@dataclass(frozen=True)
class Plan:
    command: str
    options: Options
    threat: Threat
    device: torch.device
    pictures: Pictures
    victims: Sequence[Victim]
    surrogates: Sequence[Model]
    jobs: Sequence[Job]
    surrogate_data: Pictures | None

    @property
    def rows(self) -> int:
        return len(self.pictures.chosen.items) * len(self.victims) * len(self.jobs)

    def manifest(self) -> dict[str, Any]:
        """A run resumes only where all of `settings` is the same."""
        options = self.options
        return {
            "feint_format": FORMAT,
            "settings": {
                "command": self.command,
                "eps": self.threat.eps,
                "norm": self.threat.norm,
                "queries": options.queries,
                "target": None if options.target is None else str(options.target),
                "effort": options.effort,
                "seed": options.seed,
                "size": self.pictures.size,
                "channels": self.pictures.channels,
                "images": self.pictures.chosen.record(),
                "attacks": {job.name: job.attack.fingerprint() for job in self.jobs},
                "victims": [victim.model.record() for victim in self.victims],
                "surrogates": [model.record() for model in self.surrogates],
                "surrogate_data": self.surrogate_data and self.surrogate_data.chosen.record(),
                "surrogate_sets": [*dict.fromkeys(job.surrogate_name for job in self.jobs)],
            },
            "white_box": [
                [job.surrogate_name, victim.name]
                for job in {job.surrogate_name: job for job in self.jobs if job.surrogates}.values()
                for victim in self.victims
                if any(victim.model.same_weights(other.model) for other in job.surrogates)
            ],
            "expected_rows": self.rows,
            "versions": {name: version(name) for name in ("feint", "torch", "timm", "pillow")},
        }
