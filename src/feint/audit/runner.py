"""Carries out a plan, cohort by cohort, and writes each row as soon as it is known."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from feint.attacks.base import QueryAttack, Task, TransferAttack
from feint.audit.engagement import Engagement
from feint.audit.plan import Job, Plan
from feint.audit.run import Run
from feint.audit.store import Store, open_store
from feint.audit.summary import Row
from feint.core.console import note, progress
from feint.core.draws import Draws
from feint.core.errors import Refusal
from feint.core.files import fingerprint
from feint.core.goal import Goal
from feint.core.reply import Reply
from feint.core.rows import batch_for, spans
from feint.core.threat import Threat, to_levels
from feint.data.images import Item
from feint.engine.cohort import Outcome, cohort_size, judge, search
from feint.engine.oracle import Oracle


@dataclass
class Cohort:
    """Images of one shape."""

    items: Sequence[Item]
    pixels: Tensor
    """uint8 [N, C, H, W]."""
    crafted: dict[object, tuple[Tensor, int, float]] = field(default_factory=dict)
    """Transferred examples with their passes and seconds, for other victims to reuse."""


def execute(plan: Plan, folder: Path) -> Run:
    engagements = [Engagement(plan, victim) for victim in plan.victims]
    with open_store(folder, plan.manifest()) as store:
        if store.done:
            note(f"Resuming: {len(store.done)} of {plan.rows} rows are finished.")
        with progress() as bar:
            Runner(plan, store, bar).run(engagements)
    return Run.open(folder)


class Runner:
    def __init__(self, plan: Plan, store: Store, bar: Progress) -> None:
        self._plan, self._store, self._bar = plan, store, bar
        self._line = bar.add_task("starting", total=plan.rows, completed=len(store.done))

    def run(self, engagements: Sequence[Engagement]) -> None:
        plan, items = self._plan, self._plan.pictures.chosen.items
        for engagement in engagements:
            engagement.probe([item for item in items if self._pending(engagement, item)])
        items = [item for item in items if any(self._pending(e, item) for e in engagements)]
        # Transfer attacks finish all rows at once, so a small cohort loses less to a kill.
        searching = any(isinstance(engagements[0].attack(job), QueryAttack) for job in plan.jobs)
        size = (cohort_size if searching else batch_for)(plan.pictures.shape, plan.device)
        for span in spans(len(items), plan.options.batch_size or size):
            for cohort in self._cohorts(items[span], engagements):
                for engagement in engagements:
                    self._engage(engagement, cohort)

    def _pending(self, engagement: Engagement, item: Item) -> list[Job]:
        done = self._store.done
        return [job for job in self._plan.jobs if job.key(item, engagement.victim) not in done]

    def _cohorts(
        self, items: Sequence[Item], engagements: Sequence[Engagement]
    ) -> Iterator[Cohort]:
        by_shape = defaultdict(list)
        for item in items:
            pixels = self._plan.pictures.load(item)
            if isinstance(pixels, Tensor):
                by_shape[pixels.shape].append((item, pixels))
                continue
            for engagement in engagements:
                self._close(engagement, item, status="error", reason=pixels)
        for group in by_shape.values():
            members, images = zip(*group, strict=True)
            yield Cohort(members, torch.stack(images).to(self._plan.device))

    def _engage(self, engagement: Engagement, cohort: Cohort) -> None:
        """Check the clean images once, and run each job on those that are worth attacking."""
        rows = [row for row, item in enumerate(cohort.items) if self._pending(engagement, item)]
        if not rows:
            return
        items, clean = [cohort.items[row] for row in rows], cohort.pixels[rows] / 255
        settings = [engagement.setting(job, clean.shape[1:]) for job in self._plan.jobs]
        oracle = Oracle(engagement.victim, clean, settings[0].batch_size)
        reply = oracle.check_clean()
        classes = []
        for row, item in enumerate(items):
            engagement.unbilled[item.name] += int(oracle.ledger.overhead[row])
            classes.append(
                self._screen(engagement, item, reply[row : row + 1], oracle.faults.get(row))
            )
        goal = Goal(torch.tensor(classes, device=clean.device), engagement.labelling.targeted)

        for job, setting in zip(self._plan.jobs, settings, strict=True):
            mask = [job in self._pending(engagement, item) for item in items]
            if not any(mask):
                continue
            attack = engagement.attack(job)
            names = [(item.name, type(attack).__name__) for item in items]
            draws = Draws.of(self._plan.options.seed, names, clean.device)
            task = Task(clean, goal, draws, torch.zeros_like(goal.classes), setting, reply)
            task, chosen = task[torch.tensor(mask)], list(itertools.compress(items, mask))
            for outcome in self._attack(engagement, job, task, cohort):
                self._record(engagement, job, chosen[outcome.index], task, outcome)

    def _screen(self, engagement: Engagement, item: Item, reply: Reply, fault: str | None) -> int:
        """The class that the goal is about. An image that needs no attack gets its rows here."""
        labelling, prediction = engagement.labelling, int(reply.label)
        label = labelling.given(item)
        if fault:
            self._close(engagement, item, status="error", reason=fault, label=label)
            return 0
        label = prediction if label is None else label
        target = labelling.target(item, label, reply, self._plan.options.seed)
        known = {"label": label, "target": target, "prediction": prediction}
        if prediction != label:
            self._close(engagement, item, status="clean_error", **known)
        elif labelling.targeted and target in (None, label):
            reason = "it has no target" if target is None else "it is already of the target class"
            self._close(engagement, item, status="skipped", reason=reason, **known)
        return label if target is None else target

    def _attack(
        self, engagement: Engagement, job: Job, task: Task, cohort: Cohort
    ) -> Iterator[Outcome]:
        attack, setting = engagement.attack(job), task.setting
        if attack.needs.surrogates == "same classes" and any(
            (surrogate.position_of(task.goal.classes) < 0).any() for surrogate in setting.surrogates
        ):
            raise Refusal(
                f"{engagement.victim.name} gave a label that {job.name}'s surrogates lack: use auto"
            )
        oracle = Oracle(engagement.victim, task.clean, setting.batch_size)
        oracle.engage(task.goal, setting.threat, setting.budget)
        title = job.name.partition(":")[0]
        self._bar.update(self._line, description=title)
        if isinstance(attack, QueryAttack):

            def on_step(queries: int) -> None:
                self._bar.update(self._line, description=f"{title}, query {queries}")

            return search(attack, task, oracle, on_step)

        assert isinstance(attack, TransferAttack)
        # Victims share an example where they share the surrogates' classes and the image's goal.
        matching = fingerprint(
            part for s in setting.surrogates for part in (id(s.head), s.positions)
        )
        keys = [
            (id(job), matching, *pair)
            for pair in zip(task.draws.keys.tolist(), task.goal.classes.tolist(), strict=True)
        ]
        if missing := [row for row, key in enumerate(keys) if key not in cohort.crafted]:
            part, clock = task[torch.tensor(missing)], time.perf_counter()
            crafted = attack.craft(part)
            seconds = (time.perf_counter() - clock) / len(missing)
            for row, image, passes in zip(missing, crafted, part.passes.tolist(), strict=True):
                cohort.crafted[keys[row]] = image, passes, seconds
        images, costs, times = zip(*(cohort.crafted[key] for key in keys), strict=True)
        task.passes = task.passes.new_tensor(costs)
        return judge(torch.stack(images), max(times), task, oracle)

    def _record(
        self, engagement: Engagement, job: Job, item: Item, task: Task, outcome: Outcome
    ) -> None:
        assert task.reply is not None
        row, label = outcome.index, int(task.reply.label[outcome.index])
        engagement.unbilled[item.name] += outcome.overhead
        fields: dict[str, Any] = {
            "status": "error" if outcome.fault else "resisted",
            "reason": outcome.fault,
            "label": label,
            "target": int(task.goal.classes[row]) if task.goal.targeted else None,
            "prediction": label,
            "queries": outcome.queries,
            "surrogate_passes": outcome.passes,
            "seconds": round(outcome.seconds, 4),
        }
        images: tuple[Tensor, ...] = ()
        if outcome.adversarial is not None:
            pair = outcome.adversarial[None] / 255, task.clean[row : row + 1]
            images = to_levels(task.clean[row]).byte(), outcome.adversarial
            fields |= {
                "status": "fooled",
                "prediction": outcome.prediction,
                "distance": float(task.threat.distance(*pair)),
                "l2": float(Threat(0, "l2").distance(*pair)),
            }
        self._write(engagement, job, item, fields, *images)

    def _close(self, engagement: Engagement, item: Item, **fields: Any) -> None:
        """Give every unfinished job the same row."""
        for job in self._pending(engagement, item):
            self._write(engagement, job, item, fields)

    def _write(
        self, engagement: Engagement, job: Job, item: Item, fields: dict[str, Any], *images: Tensor
    ) -> None:
        row = Row(
            image=item.name,
            attack=job.name,
            victim=engagement.victim.name,
            surrogate=job.surrogate_name,
            overhead_queries=engagement.unbilled.pop(item.name, 0),
            **fields,
        )
        self._store.add(row, *images)
        self._bar.advance(self._line)
