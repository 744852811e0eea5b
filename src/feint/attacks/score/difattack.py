"""DifAttack: a search of the adversarial feature, with the visual feature held still."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from feint.attacks.base import Needs, QueryAttack, Setting, Task
from feint.attacks.transfer.classic import TransferStart
from feint.core.errors import Refusal
from feint.core.files import fingerprint
from feint.core.reply import Ask
from feint.core.rows import Rows, spans
from feint.core.settings import Amount
from feint.models.precision import autocast, half_pays
from feint.networks.autoencoder import Autoencoder, FoldedAutoencoder
from feint.networks.weights import load_autoencoder


class Search(NamedTuple):
    tau: int
    sigma: float
    eta: float
    cooling: float


_PRESETS = {  # Untargeted, then targeted.
    "fast": (Search(6, 0.03, 0.002, 0.1), Search(10, 0.015, 0.0007, 0.1)),
    "paper": (Search(8, 0.05, 0.0025, 0), Search(12, 0.05, 0.0025, 0)),
}


@dataclass
class State(Rows):
    source: Tensor
    """x + μ, the mean of the images that supply the adversarial feature."""
    visual: list[Tensor]
    offset: Tensor


class DifAttack(QueryAttack[State]):
    """Evolution strategies through a disentangling autoencoder (Liu et al., AAAI 2024).

    Algorithm 1, at `tau` queries a step. `weights` come from `feint train difattack`. It uses no
    surrogate, so open-set and closed-set runs are the same. `start_from=transfer` is the start
    of DifAttack++, and does need surrogates with the victim's classes.

    `sigma` and `eta` are for pixels in [0, 1]: the paper's 0.1 and 0.01 in [-1, 1] are 0.05 and
    0.0025. `preset=paper` takes its values, and is the default for weights of its recipe.
    The `fast` preset also divides η by √(1 + `cooling`·t), which the hardest images need.

    Departures: the τ candidates go one at a time, so none is sent after a success. μ starts with
    deviation σ, as in the authors' code, where the paper has 1.
    """

    weights: Path | None = None
    preset: Literal["fast", "paper"] | None = None
    tau: int | None = Field(default=None, ge=2)
    sigma: Amount | None = None
    eta: Amount | None = None
    cooling: float | None = Field(default=None, ge=0)
    start_from: Literal["clean", "transfer"] = "clean"

    @property
    def needs(self) -> Needs:
        surrogates = "same classes" if self.start_from == "transfer" else "none"
        return Needs(True, surrogates, self._trained.architecture.channels)  # type: ignore[arg-type]

    @functools.cached_property
    def _trained(self) -> Autoencoder:
        if self.weights is None:
            raise Refusal(
                "difattack needs trained weights: run `feint train difattack IMAGES --surrogate "
                "MODEL --out FILE`, then use --attack difattack:weights=FILE"
            )
        return load_autoencoder(self.weights.expanduser())

    @functools.cached_property
    def _network(self) -> FoldedAutoencoder:
        return FoldedAutoencoder(self._trained)

    def fingerprint(self) -> dict[str, Any]:
        """Format 1 has only `weights`, which are folded and so rounded by the machine."""
        return super().fingerprint() | {
            "weights": fingerprint(self._network.parameters()),
            "trained": fingerprint(self._trained.state_dict().values()),
        }

    def search_settings(self, targeted: bool) -> Search:
        preset = self.preset or ("fast" if self._trained.architecture.cancel else "paper")
        given = self.model_dump(include=set(Search._fields), exclude_none=True)
        return _PRESETS[preset][targeted]._replace(**given)

    def start(self, task: Task, ask: Ask) -> State:
        x = TransferStart().craft(task) if self.start_from == "transfer" else task.clean
        network = self._network.to(x.device)
        with self._precision(x):
            parts = [network.visual(x[span]) for span in spans(len(x), task.setting.batch_size)]
        terms, offsets = zip(*parts, strict=True)
        sigma = self.search_settings(task.goal.targeted).sigma
        mu = sigma * task.draws.at("mu").normal(*x.shape[1:])
        return State(
            x + mu, [torch.cat(level) for level in zip(*terms, strict=True)], torch.cat(offsets)
        )

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        tau, sigma, eta, cooling = self.search_settings(task.goal.targeted)
        eta /= (1 + cooling * t) ** 0.5
        gamma = task.draws.at(t).normal(tau, *task.clean.shape[1:])
        decoded = self._decode(state, sigma * gamma, task.setting)
        replies = (ask(task.project(decoded[:, i])) for i in range(tau))
        losses = torch.stack([task.goal.margin(reply.scores) for reply in replies], 1)
        source = state.source - eta * search_gradient(losses, gamma, sigma)
        return State(source, state.visual, state.offset)

    def _decode(self, state: State, noise: Tensor, setting: Setting) -> Tensor:
        decoded = []
        for span in spans(len(noise), max(1, setting.batch_size // noise.shape[1])):
            part, sources = state[span], state.source[span, None] + noise[span]
            with self._precision(noise):
                decoded.append(self._network(sources, part.visual, part.offset))
        return torch.cat(decoded)

    def _precision(self, like: Tensor) -> torch.autocast:
        return autocast(like.device, half_pays(self._network, like.device))


def search_gradient(losses: Tensor, gamma: Tensor, sigma: float) -> Tensor:
    """Lines 12 and 13 of Algorithm 1, for [N, τ] losses and [N, τ, ...] noise."""
    standard = (losses - losses.mean(1, keepdim=True)) / (losses.std(1, keepdim=True) + 1e-10)
    return (standard[..., None, None, None] * gamma).mean(1) / sigma
