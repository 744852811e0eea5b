"""CG-Attack: CMA-ES over the latent of a flow that was trained on surrogates."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.score.cma import Evolution
from feint.core.errors import Refusal
from feint.core.files import fingerprint
from feint.core.reply import Ask
from feint.core.rows import Rows, spans
from feint.networks.flow import Architecture, Flow, enlarged
from feint.networks.weights import load


@dataclass
class State(Rows):
    search: Evolution
    context: list[Tensor]


class CGAttack(QueryAttack[State]):
    """CMA-ES over the latent of a conditional flow (Feng et al., CVPR 2022).

    `weights` come from `feint train cg-attack`, and no surrogate is used after that. It costs one
    query for the latent's centre and then `population` a generation. A candidate is the sign of
    the flow's output. Along a side of over 64 px, that holds only the 32 lowest DCT frequencies.

    Departures: the candidates go one at a time, so none is sent after a success, and the search
    never gives up before the budget. The covariance is diagonal, since a full one hardly moves
    within 10,000 queries. The flow is smaller, and is trained with its entropy, so `sigma` is near
    1 where the authors' code has 10⁵. It has no L2 mode: here the output is scaled to the radius.
    """

    weights: Path | None = None
    population: int = Field(default=20, ge=4)
    sigma: PositiveFloat = 1.0
    latent: Literal["top", "all"] = "all"

    @property
    def needs(self) -> Needs:
        return Needs(scores=True, channels=self._flow.architecture.channels)

    @functools.cached_property
    def _flow(self) -> Flow:
        if self.weights is None:
            raise Refusal(
                "cg-attack needs trained weights: run `feint train cg-attack IMAGES --surrogate "
                "MODEL --out FILE`, then use --attack cg-attack:weights=FILE"
            )
        return load(self.weights.expanduser(), Flow, Architecture).requires_grad_(False)

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"weights": fingerprint(self._flow.state_dict().values())}

    def start(self, task: Task, ask: Ask) -> State:
        flow, clean = self._flow.to(task.clean.device), task.clean
        parts = (flow.context(clean[span]) for span in spans(len(clean), task.setting.batch_size))
        context = [torch.cat(level) for level in zip(*parts, strict=True)]
        size = flow.latent_size(context) // (4 if self.latent == "top" else 1)
        centre = clean.new_zeros(len(clean), size)
        ask(_candidate(self._fields(centre[:, None], context, task)[:, 0], task))
        return State(Evolution.around(centre, self.sigma), context)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        noise = task.draws.at(t).normal(self.population, state.search.mean.shape[1])
        fields = self._fields(state.search.points(noise), state.context, task)
        replies = (ask(_candidate(field, task)) for field in fields.unbind(1))
        losses = torch.stack([task.goal.loss(reply.scores) for reply in replies], 1)
        return State(state.search.told(noise, losses, t), state.context)

    def _fields(self, latents: Tensor, context: list[Tensor], task: Task) -> Tensor:
        """The flow's [N, λ, C, h, w] outputs for [N, λ, D] latents."""
        count, each = latents.shape[:2]
        latents = F.pad(
            latents.flatten(0, 1), (0, self._flow.latent_size(context) - latents.shape[2])
        )
        rows = torch.arange(count, device=latents.device).repeat_interleave(each)
        fields = [
            self._flow(latents[span], [level[rows[span]] for level in context])[0]
            for span in spans(len(rows), task.setting.batch_size)
        ]
        return torch.cat(fields).unflatten(0, (count, each))


def _candidate(field: Tensor, task: Task) -> Tensor:
    direction = task.threat.steepest(enlarged(field, task.clean.shape))
    return task.project(task.clean + task.threat.per_value(task.clean) * direction)
