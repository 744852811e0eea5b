"""Everything that a run will do, settled before the first query."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from feint.attacks import registry
from feint.attacks.base import Attack
from feint.audit.options import Options
from feint.audit.run import FORMAT
from feint.audit.summary import Key
from feint.core.errors import Refusal, describe
from feint.core.threat import Threat
from feint.data.images import ImageSet, Item, Size
from feint.defences.base import Defence
from feint.models.model import Model
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim


@dataclass(frozen=True, eq=False)
class Job:
    """One attack, with one set of surrogates, at one radius."""

    name: str
    attack: Attack
    surrogates: Sequence[Surrogate]
    surrogate_name: str | None
    threat: Threat
    eps: float | None
    """The radius, where the run has several."""

    def key(self, item: Item, victim: Victim) -> Key:
        return item.name, self.name, victim.name, self.surrogate_name, self.eps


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
    threats: Sequence[Threat]
    device: torch.device
    pictures: Pictures
    victims: Sequence[Victim]
    surrogates: Sequence[Model]
    jobs: Sequence[Job]
    surrogate_data: Pictures | None
    defences: Sequence[tuple[str, Defence]]
    words: list[str] | None
    """The command that repeats the run."""

    @property
    def rows(self) -> int:
        return len(self.pictures.chosen.items) * len(self.victims) * len(self.jobs)

    def check_shape(self, shape: torch.Size) -> None:
        """Surrogates were fitted to the first image, and a folder may hold other sizes."""
        others = () if shape == self.pictures.shape else self.jobs
        for surrogate in {one for job in others for one in job.surrogates}:
            try:
                surrogate.check(shape, self.device)
            except Exception as error:
                raise Refusal(
                    f"surrogate {surrogate.name} fails on {list(shape)} images "
                    f"({describe(error)}): give --size and a new --out, so that all have one size"
                ) from error

    def manifest(self) -> dict[str, Any]:
        """A run resumes only where all of `settings` is the same."""
        options, radii = self.options, [threat.eps for threat in self.threats]
        defences = [{"name": name, "settings": one.fingerprint()} for name, one in self.defences]
        return {
            "feint_format": FORMAT,
            "settings": {
                "command": self.command,
                "eps": radii[-1],
                "radii": radii if len(radii) > 1 else None,
                "norm": options.norm,
                "queries": options.queries,
                "target": None if options.target is None else str(options.target),
                "remove_top": options.remove_top,
                "defences": defences or None,
                "defence_mode": options.defence_mode if defences else None,
                "effort": options.effort,
                "seed": options.seed,
                "size": self.pictures.size,
                "channels": self.pictures.channels,
                "images": self.pictures.chosen.record(),
                "attacks": {job.name: registry.record(job.attack) for job in self.jobs},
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
            "labelled": any(item.label is not None for item in self.pictures.chosen.items),
            "command": self.words,
            "expected_rows": self.rows,
            "versions": {name: version(name) for name in ("feint", "torch", "timm", "pillow")},
        }
