"""The guided search for victims that give only labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.base import Needs, QueryAttack, Task
from feint.attacks.label import rays
from feint.attacks.transfer.warp import Warp, class_weights, logit_gradient, own_answers, tilted
from feint.core.reply import Ask
from feint.core.rows import Rows, per_row, unit, where


@dataclass
class State(Rows):
    ray: rays.State
    weights: list[Tensor]


class GuidedRays(QueryAttack[State]):
    """Starts from the transferred example, and shortens the ray through it. One query a step.

    The first queries look for a multiple of the transferred perturbation that is adversarial.
    From there it is RayS, in which surrogates propose most changes of direction.
    """

    @property
    def needs(self) -> Needs:
        return Needs(surrogates="any")

    def start(self, task: Task, ask: Ask) -> State:
        weights = class_weights(task, own_answers(task))
        crafted = Warp().run(task, weights, task.setting.scaled(40))
        ask(crafted)
        ray, levels = rays.along(crafted - task.clean, task), 255 * task.threat.per_value(crafted)
        for multiple in (1.5, 2.5, 4, 8):
            ray = rays.tried(
                ray,
                ray.signs,
                torch.full_like(ray.radius, min(multiple * levels, 254)),
                ~ray.found,
                task,
                ask,
            )
        return State(ray, weights)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        ray, draws = state.ray, task.draws.at(t)
        if task.setting.random and t % 4 == 0:
            # At the boundary half of the answers turn. The ball's face may lie well past it.
            face = task.project(task.clean + ray.signs.view_as(task.clean))
            ask(face, ray.radius < 255 * task.threat.per_value(face))
        steered = ask.live & ~ray.bisecting & (draws.at("kind").uniform() < 0.7)
        signs = ray.signs.view_as(task.clean)
        at = (task.clean + signs * task.threat.per_value(signs)).clamp(0, 1)
        push = torch.zeros_like(at)
        for index, (surrogate, weights) in enumerate(
            zip(task.surrogates, state.weights, strict=True)
        ):
            push += logit_gradient(
                task,
                surrogate,
                at,
                tilted(weights, draws.at(index, "tilt")),
                draws.at(index),
                steered,
            )
        strength = 0.5 + 2 * draws.at("strength").uniform()
        proposal = where(
            steered,
            torch.where(signs * per_row(strength, push) * unit(push) < -1, -signs, signs),
            signs,
        )
        return State(rays.advanced(ray, task, ask, proposal.flatten(1)), state.weights)
