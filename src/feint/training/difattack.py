"""The training loop of DifAttack's autoencoder. The weights file is also its checkpoint."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from feint.core.console import note, progress
from feint.core.draws import Draws, key_of
from feint.core.errors import Refusal
from feint.core.threat import Threat
from feint.models.precision import autocast, half_pays
from feint.models.surrogate import Surrogate
from feint.networks import weights
from feint.networks.autoencoder import Architecture, Autoencoder
from feint.training.losses import decodings, total_loss
from feint.training.pairs import Pairs, make_pairs
from feint.training.recipe import Recipe


class Trainer:
    """Every draw is keyed by the step, so a resumed training equals an unbroken one."""

    def __init__(
        self,
        batches: Callable[[int], Tensor],
        surrogates: Sequence[Surrogate],
        threat: Threat,
        recipe: Recipe,
        seed: int,
    ) -> None:
        """`batches(i)` gives the i-th batch of uint8 images, on the device to train on."""
        self._batches, self._surrogates = batches, surrogates
        self._threat, self._recipe, self._seed = threat, recipe, seed
        self._first = batches(0)
        self._device = self._first.device
        architecture = Architecture(
            channels=self._first.shape[1], width=recipe.width, df=recipe.df, cancel=recipe.cancel
        )
        torch.default_generator.manual_seed(key_of(seed))
        self._network = Autoencoder(architecture).to(
            self._device, memory_format=torch.channels_last
        )  # type: ignore[call-overload]
        self._half = half_pays(self._network, self._device)
        self._optimiser = torch.optim.Adam(
            self._network.parameters(), weight_decay=1e-5, fused=True
        )
        self._pairs: Pairs | None = None
        self._steps, self._seconds = 0, 0.0

    def resume(self, path: Path) -> None:
        record = weights.read_record(path)
        tensors = safetensors.torch.load_file(path, str(self._device))

        def part(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self._steps, self._seconds = record["steps"], record["seconds"]
        self._network.load_state_dict(part("network."))
        if self._steps:
            self._pairs = Pairs(**part("pairs."))
            for index, parameter in enumerate(self._network.parameters()):
                # Fused Adam needs its moments laid out as the parameter is.
                self._optimiser.state[parameter] = {
                    name: value if name == "step" else torch.empty_like(parameter).copy_(value)
                    for name, value in part(f"adam.{index}.").items()
                }
        note(f"Resuming from step {self._steps}.")

    def run(self, path: Path, settings: dict[str, Any], steps: float, seconds: float) -> None:
        """Train until either bound is reached. One of them may be infinite."""
        self._save(path, settings, finished=False)
        saved = self._seconds, 0.0
        with progress() as bar:
            line = bar.add_task("training", total=100)
            while (done := max(self._steps / steps, self._seconds / seconds)) < 1:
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
        recipe, pairs = self._recipe, self._next_pairs()
        clean, adversarial = pairs.clean / 255, pairs.adversarial / 255
        judges = list(zip(self._surrogates, pairs.labels.T, strict=True))
        if not recipe.all_surrogates:
            judges = [judges[self._steps % len(judges)]]
        with autocast(self._device, self._half):
            decoded = decodings(self._network, clean, adversarial)
        loss = total_loss(
            decoded, clean, adversarial, judges, recipe, self._threat.per_value(clean)
        )
        if not loss.isfinite():
            raise Refusal("the training loss is not finite: lower learning_rate, with a new --out")
        rate = recipe.learning_rate * (min(1, 3 * (1 - done)) if recipe.anneal else 1)
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.zero_grad()
        loss.backward(inputs=list(self._network.parameters()))
        self._optimiser.step()
        self._steps += 1
        return loss.item()

    def _next_pairs(self) -> Pairs:
        draws = Draws.of(self._seed, range(len(self._first)), self._device).at(self._steps)
        batch, repeat = divmod(self._steps, self._recipe.reuse)
        if repeat and self._pairs:
            return self._pairs[draws.integers(len(self._pairs.clean))]
        pixels = self._batches(batch)
        fresh = make_pairs(pixels, self._surrogates, self._threat, self._recipe, draws)
        self._pairs = self._pairs.joined(fresh) if self._pairs and self._recipe.reuse > 1 else fresh
        return fresh

    def _save(self, path: Path, settings: dict[str, Any], finished: bool) -> None:
        record = {
            "architecture": self._network.architecture.model_dump(),
            "settings": settings,
            "steps": self._steps,
            "seconds": self._seconds,
            "finished": finished,
        }
        tensors = self._network.state_dict(prefix="" if finished else "network.")
        if finished:
            record["reconstruction_error"] = self._reconstruction_error()
        elif self._pairs:
            tensors |= {f"pairs.{name}": value for name, value in vars(self._pairs).items()}
            for index, state in self._optimiser.state_dict()["state"].items():
                tensors |= {f"adam.{index}.{name}": value for name, value in state.items()}
        weights.save(path, tensors, record)

    @torch.no_grad()
    def _reconstruction_error(self) -> float:
        """The mean L2 distance of G(x, x) from x in [0, 1], on the first training batch."""
        clean = self._first / 255
        same = decodings(self._network.eval(), clean, clean)[0]
        return float((same - clean).flatten(1).norm(dim=1).mean())
