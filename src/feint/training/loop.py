"""The resumable training loop that every network shares. The weights file is its checkpoint."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt
from torch import Tensor

from feint.core.console import note, progress
from feint.core.draws import Draws, key_of
from feint.core.errors import Refusal
from feint.core.threat import Threat
from feint.models.surrogate import Surrogate
from feint.networks import weights
from feint.networks.base import Network


class BaseRecipe(BaseModel):
    """A training's settings, given on the command line as `name:key=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    learning_rate: PositiveFloat = 1e-3
    anneal: bool = True
    """Lower the learning rate to zero over the last third."""
    batch: tuple[PositiveInt, PositiveInt] = (32, 4)
    """For images of up to 64 px, and for larger ones."""

    @property
    def steps_a_batch(self) -> int:
        """How many steps each batch of images serves."""
        return 1


@dataclass(frozen=True)
class Course:
    """What a network is trained on."""

    batches: Callable[[int], Tensor]
    """The i-th batch of uint8 images, on the device to train on."""
    surrogates: Sequence[Surrogate]
    threat: Threat
    seed: int


class Trainer[R: BaseRecipe, N: Network](ABC):
    """Every draw is keyed by the step, so a resumed training equals an unbroken one."""

    weight_decay: ClassVar[float] = 0.0
    gradient_limit: ClassVar[float | None] = None
    warm_up: ClassVar[int] = 1
    """Steps over which the learning rate rises."""

    def __init__(self, course: Course, recipe: R) -> None:
        self.course, self.recipe = course, recipe
        self.first = course.batches(0)
        self.device = self.first.device
        torch.default_generator.manual_seed(key_of(course.seed))
        self.network = self.build(self.first.shape[1])
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimiser = torch.optim.Adam(
            self.network.parameters(), weight_decay=self.weight_decay, fused=True
        )
        self.steps, self._seconds = 0, 0.0

    @abstractmethod
    def build(self, channels: int) -> N:
        """The untrained network."""

    @abstractmethod
    def loss(self, draws: Draws) -> Tensor:
        """The objective at step `self.steps`. `draws` has a stream for each image of a batch."""

    @abstractmethod
    def figures(self, draws: Draws) -> dict[str, float]:
        """How well the finished network does on the first batch, for the file's record."""

    def memory(self) -> dict[str, Tensor]:
        """Whatever else a checkpoint must hold."""
        return {}

    def recall(self, tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """Take `memory` back from a checkpoint's tensors."""

    def resume(self, path: Path) -> None:
        record = weights.read_record(path)
        tensors = safetensors.torch.load_file(path, str(self.device))
        self.steps, self._seconds = record["steps"], record["seconds"]
        self.network.load_state_dict(under("network.", tensors))
        self.recall(tensors)
        for index, parameter in enumerate(self.network.parameters()):
            # Fused Adam needs its moments laid out as the parameter is.
            self._optimiser.state[parameter] = {
                name: value if name == "step" else torch.empty_like(parameter).copy_(value)
                for name, value in under(f"adam.{index}.", tensors).items()
            }
        note(f"Resuming from step {self.steps}.")

    def run(self, path: Path, settings: dict[str, Any], steps: float, seconds: float) -> None:
        """Train until either bound is reached. One of them may be infinite."""
        self._save(path, settings, finished=False)
        saved = self._seconds, 0.0
        with progress() as bar:
            line = bar.add_task("training", total=100)
            while (done := max(self.steps / steps, self._seconds / seconds)) < 1:
                clock = time.perf_counter()
                if self._seconds - saved[0] > 30 or done - saved[1] > 0.1:
                    self._save(path, settings, finished=False)
                    saved = self._seconds, done
                loss = self._step(done)
                self._seconds += time.perf_counter() - clock
                bar.update(
                    line, completed=int(100 * done), description=f"training, loss {loss:.2f}"
                )
        self._save(path, settings, finished=True)

    def _step(self, done: float) -> float:
        loss = self.loss(self._draws(self.steps))
        if not loss.isfinite():
            raise Refusal("the training loss is not finite: lower learning_rate, with a new --out")
        share = min(1, (self.steps + 1) / self.warm_up, 3 * (1 - done) if self.recipe.anneal else 1)
        self._optimiser.param_groups[0]["lr"] = share * self.recipe.learning_rate
        self._optimiser.zero_grad()
        loss.backward(inputs=list(self.network.parameters()))
        if self.gradient_limit:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.gradient_limit)
        self._optimiser.step()
        self.steps += 1
        return loss.item()

    def _draws(self, site: object) -> Draws:
        return Draws.of(self.course.seed, range(len(self.first)), self.device).at(site)

    def _save(self, path: Path, settings: dict[str, Any], finished: bool) -> None:
        record = {
            "kind": self.network.kind,
            "architecture": self.network.architecture.model_dump(),
            "settings": settings,
            "steps": self.steps,
            "seconds": self._seconds,
            "finished": finished,
        }
        tensors = self.network.state_dict(prefix="" if finished else "network.")
        if finished:
            self.network.eval()
            with torch.no_grad():
                record |= self.figures(self._draws("figures"))
        else:
            tensors |= self.memory()
            for index, state in self._optimiser.state_dict()["state"].items():
                tensors |= {f"adam.{index}.{name}": value for name, value in state.items()}
        weights.save(path, tensors, record)


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with the prefix, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
