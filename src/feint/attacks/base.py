"""What an attack is given, what it declares, and the two shapes that it can take."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from feint.core.draws import Draws
from feint.core.errors import Refusal
from feint.core.goal import Goal
from feint.core.reply import Ask, Feedback, Reply
from feint.core.rows import Rows, spans
from feint.core.threat import Threat
from feint.models.surrogate import Surrogate


@dataclass(frozen=True)
class Pool:
    """Other images for attacks that mix them in. It is the same whatever the batch."""

    pixels: Tensor
    """uint8 [P, C, H, W]."""
    labels: Tensor
    """[P]: their classes, or -1 where none was given."""


@dataclass(frozen=True)
class Setting:
    """The circumstances of a run, which are the same for all of its images."""

    threat: Threat
    budget: int
    batch_size: int
    """The most images to put through a network at once."""
    surrogates: tuple[Surrogate, ...] = ()
    feedback: Feedback = "scores"
    pool: Callable[[], Pool] = field(default=lambda: Pool(torch.empty(0), torch.empty(0)))
    effort: float = 1.0
    targeted: bool = False
    transfer: bool = False
    """Whether the run may only try finished examples."""
    random: bool = False
    """Whether the answers to one image differ enough to mislead a search."""
    scores: Literal["true", "rounded", "distorted"] = "true"
    front: Callable[[Tensor], Tensor] = field(default=lambda pixels: pixels)
    """The victim's known preprocessing, through which `Task.gradient` differentiates."""
    replay: Callable[..., Tensor] = operator.call
    """Calls a function with its arguments, through `Graphs` where they suit the run."""

    def scaled(self, passes: int) -> int:
        """A default amount of surrogate work, at this run's effort."""
        return max(1, round(passes * self.effort))


@dataclass
class Task(Rows):
    """A cohort of images to attack."""

    clean: Tensor
    """[N, C, H, W] in [0, 1], on the 8-bit grid."""
    goal: Goal
    draws: Draws
    passes: Tensor
    """[N]: surrogate passes spent so far, each one image forward and backward."""
    setting: Setting
    reply: Reply | None = None
    """The victim's answer to the clean images, which is already paid for."""

    @property
    def threat(self) -> Threat:
        return self.setting.threat

    @property
    def surrogates(self) -> tuple[Surrogate, ...]:
        return self.setting.surrogates

    @property
    def clean_scores(self) -> Tensor:
        assert self.reply is not None
        return self.reply.scores

    def project(self, candidates: Tensor) -> Tensor:
        return self.threat.project(candidates, self.clean)

    def gradient(
        self,
        objective: Callable[..., Tensor],
        at: Tensor,
        where: Tensor | None = None,
        given: Sequence[object] = (),
    ) -> Tensor:
        """The gradient of `objective(pixels, rows)` in one pass a row, and zero where masked.

        An objective that reads only `given` takes that in place of `rows`, and can be replayed.
        """
        every = torch.arange(len(at), device=at.device)
        result, chosen = torch.zeros_like(at), every if where is None else every[where]
        call = self.setting.replay if given else operator.call
        for span in spans(len(chosen), self.setting.batch_size):
            rows = chosen[span]
            more = [v[rows] if isinstance(v, Tensor) else v for v in given] or [rows]
            result[rows] = call(_gradient, objective, self.setting.front, at[rows], *more)
        self.passes += 1 if where is None else where
        return result


@torch.enable_grad()
def _gradient(
    objective: Callable[..., Tensor], front: Callable[[Tensor], Tensor], at: Tensor, *more: object
) -> Tensor:
    at = at.detach().requires_grad_()
    return torch.autograd.grad(objective(front(at), *more).sum(), at)[0].nan_to_num(0, 0, 0)


@dataclass(frozen=True)
class Needs:
    scores: bool = False
    surrogates: Literal["none", "optional", "any", "same classes"] = "none"
    channels: int | None = None
    partners: bool = False


class Attack(BaseModel):
    """An attack's fields are its settings, given on the command line as `name:key=value`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @property
    def needs(self) -> Needs:
        return Needs()

    def adapted(self, setting: Setting) -> Attack:
        """The attack that runs under this name in these circumstances."""
        return self

    def fingerprint(self) -> dict[str, Any]:
        """Everything about the attack that decides its results."""
        return self.model_dump(mode="json")

    def check(self, setting: Setting, shape: torch.Size) -> None:
        """Refuse circumstances in which the method cannot apply."""
        needs = self.needs
        if needs.scores and setting.feedback == "label":
            raise Refusal("it needs scores, and the model gives only labels: use auto or rays")
        if needs.channels not in (None, shape[0]):
            raise Refusal(f"it needs {needs.channels} channels, and the images have {shape[0]}")
        if needs.surrogates in ("any", "same classes") and not setting.surrogates:
            raise Refusal("it needs a surrogate: name one with --surrogate")
        for surrogate in setting.surrogates if needs.surrogates == "same classes" else ():
            if not surrogate.has_all_classes:
                raise Refusal(
                    f"it needs surrogates with the victim's classes, and {surrogate.name} has "
                    f"{surrogate.shared} of them: use auto"
                )
        if needs.partners and len(setting.pool().pixels) < 2:
            raise Refusal("it mixes in other images, and there is only one: give more")


class QueryAttack[State: Rows](Attack):
    """A search in masked, batched steps. The engine drops finished rows between them."""

    @abstractmethod
    def start(self, task: Task, ask: Ask) -> State: ...

    @abstractmethod
    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        """Iteration `t`, counted from 0."""


class TransferAttack(Attack):
    """Crafts without the victim. The result is then tried once on each victim."""

    @abstractmethod
    def craft(self, task: Task) -> Tensor:
        """8-bit images inside the ball."""
