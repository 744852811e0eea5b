"""The guided search."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from feint.attacks.base import Attack, Needs, QueryAttack, Setting, Task
from feint.attacks.guided.labels import GuidedRays
from feint.attacks.guided.moves import Proposal
from feint.attacks.guided.portfolio import Move, Portfolio
from feint.attacks.guided.relay import Relay
from feint.attacks.guided.secants import Secants
from feint.attacks.label.hopskipjump import HopSkipJump
from feint.attacks.label.rays import RayS
from feint.attacks.score.greedy import Best
from feint.attacks.score.square import first_guess
from feint.attacks.transfer.warp import Warp, class_weights, own_answers
from feint.core.goal import Goal
from feint.core.reply import Ask, Reply
from feint.core.rows import Rows, is_large, unit, where

_LEAN = 0.6
"""The learned gradient's weight in a step, where the surrogate's direction has 1."""


@dataclass
class State(Rows):
    best: Best
    latent: Tensor
    """The perturbation whose projection is `best.x`."""
    secants: Secants
    portfolio: Portfolio
    answers: list[Tensor]
    """Each surrogate's own [N] classes for the clean images."""


class Guided(QueryAttack[State]):
    """Secant-guided search: feint's own method, with any surrogates or none. One query a step.

    It starts from a transferred example. Each query then tries a step on the surrogates' class
    logits, a step on their inner features, a patch or smooth noise, whichever has been paying.
    Every step leans along the victim's own gradient, as fitted to all recent replies. A victim
    that gives only labels gets a search along rays instead, to which the settings do not apply.

    `warm` is the number of steps of the start and `passes` the surrogate passes of a class step;
    both follow --effort by default. `memory` is how many replies are fitted. Setting one of these
    to 0, or `features`, `patches`, `waves` or `adaptive` to false, leaves that part out.
    `overshoot` is how many radii the latent perturbation may reach.
    """

    warm: NonNegativeInt | None = None
    passes: NonNegativeInt | None = None
    memory: NonNegativeInt | None = None
    features: bool = True
    patches: bool = True
    waves: bool | None = None
    adaptive: bool = True
    overshoot: float = Field(default=1.6, ge=1)

    @property
    def needs(self) -> Needs:
        return Needs(surrogates="optional")

    def adapted(self, setting: Setting) -> Attack:
        by_labels: QueryAttack[Any] = HopSkipJump()
        if any(surrogate.shared or not setting.targeted for surrogate in setting.surrogates):
            by_labels = GuidedRays()
        elif setting.threat.norm == "linf" and not setting.targeted:
            by_labels = RayS()
        if setting.feedback == "label":
            return by_labels
        if setting.scores == "true":
            return self
        turns = 4 if setting.scores == "distorted" else 1
        return Relay(by_scores=self, by_labels=by_labels, turns=turns)

    def start(self, task: Task, ask: Ask) -> State:
        answers, best = own_answers(task), Best.clean(task)
        window = self.memory or (48 if is_large(task.clean) else 192)
        secants = Secants.empty(task.clean, best.scores.shape[1], window)
        for index, candidate in enumerate(self._openings(task, answers, ask)):
            # A candidate that no surrogate has moved is not worth a second query.
            reply = ask(candidate, (candidate != best.x).flatten(1).any(1) if index else None)
            later = best.keep(reply, reply.answered)
            secants.add(later.x - best.x, _change(reply, best))
            best = later
            if not ask.live.any():
                break
        return State(best, best.x - task.clean, secants, Portfolio.initial(task), answers)

    def step(self, state: State, task: Task, t: int, ask: Ask) -> State:
        best, goal = state.best, task.goal
        moves = state.portfolio.choose(self._offered(task), self.adaptive, task.draws.at(t, "move"))
        focus = _focus(best, goal)
        latent = self._propose(state, task, t, moves, focus * best.scores)
        reply = ask(task.project(task.clean + latent))
        state.secants.add(reply.pixels - best.x, _change(reply, best))

        gain = goal.log_odds(focus * best.scores) - goal.log_odds(focus * reply.scores)
        gain = gain / focus[:, 0]
        # A slightly worse image is kept too, which carries the search over small bumps.
        kept = gain >= -0.5 * state.portfolio.typical
        # Until a top-k reply shows the target, only the surrogates know the way.
        kept |= (moves == Move.CLASS) & (goal.own(best.known.float()) == 0)
        kept &= reply.answered
        if task.setting.random:
            # The best reply is partly luck, so every worse one takes some of its lead away.
            best = replace(best, scores=best.scores + 0.2 * _change(reply, best))
        return State(
            best.keep(reply, kept),
            where(kept, latent, state.latent),
            state.secants,
            state.portfolio.updated(moves, gain, t),
            state.answers,
        )

    def _openings(self, task: Task, answers: list[Tensor], ask: Ask) -> Iterator[Tensor]:
        """Transferred examples, or Square's start where the surrogates have nothing to offer."""
        guess = first_guess(task)
        if not task.surrogates or self.warm == 0:
            yield guess
            return
        rivals, targeted = task.goal.rivals(task.clean_scores), task.goal.targeted
        # On the long way to a target, the clean image's leading classes matter less.
        shares = 0.5 * (rivals / 3).softmax(1) if targeted else rivals.softmax(1)
        steps = self.warm or task.setting.scaled(40 if targeted else 20)
        # Most images fall early, and hard large ones repay much more work.
        multiples = [0.25, 0.5, 1] if targeted else [0.25, 1]
        if is_large(guess):
            multiples += [2, 4] if targeted else [0.05, 2, 4]
        stops = (
            [max(1, round(steps * m)) for m in multiples] if task.setting.budget > 4 else [steps]
        )
        weights = class_weights(task, answers, shares)
        for crafted in Warp().stages(task, weights, stops, lambda: ask.live):
            yield where((crafted != task.clean).flatten(1).any(1), crafted, guess)

    def _offered(self, task: Task) -> list[bool]:
        guided = [bool(task.surrogates) and wanted for wanted in (self.passes != 0, self.features)]
        # A patch changes too little to show through noise.
        others = [*guided, self.patches and not task.setting.random]
        return [*others, self.waves is not False or not any(others)]

    def _propose(self, state: State, task: Task, t: int, moves: Tensor, scores: Tensor) -> Tensor:
        latent = torch.empty_like(state.latent)
        lean = torch.zeros_like(latent)
        if self.memory != 0:
            lean = _LEAN * unit(state.secants.gradient(task.goal.contrast(scores), latent))
        for move in moves.unique().tolist():
            rows = moves == move
            part, share = task[rows], state.portfolio.share[rows, move]
            share = share.clamp(min=0.8) if task.setting.random else share
            proposal = Proposal(part, t, state.latent[rows], lean[rows], share, self.overshoot)
            if move == Move.CLASS:
                rivals = part.goal.rivals(scores[rows]).softmax(1)
                weights = class_weights(part, [answer[rows] for answer in state.answers], rivals)
                passes = self.passes or task.setting.scaled(3)
                latent[rows] = proposal.by_classes(weights, passes)
            elif move == Move.FEATURE:
                latent[rows] = proposal.by_features()
            elif move == Move.WAVE:
                latent[rows] = proposal.by_wave()
            else:
                latent[rows] = proposal.by_patch()
            task.passes[rows] = part.passes
        return latent


def _focus(best: Best, goal: Goal) -> Tensor:
    """[N, 1] factors for the scores. Far from the goal many rivals matter, and near it only one."""
    return 1.5 + 5 / (goal.margin(best.scores).abs()[:, None] + 0.1)


def _change(reply: Reply, best: Best) -> Tensor:
    """In the scores that both replies hold."""
    usable = reply.answered[:, None] & reply.known & best.known
    return torch.where(usable, reply.scores - best.scores, 0)
