"""Attacks a plan's images, cohort by cohort, and hands over each row as soon as it is known."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from feint.attacks.base import QueryAttack, Task, TransferAttack
from feint.audit.engagement import Engagement
from feint.audit.evidence import Evidence
from feint.audit.plan import Job, Plan
from feint.audit.screening import screen
from feint.audit.store import Sink
from feint.audit.summary import Fields, Key, Row
from feint.core.draws import Draws
from feint.core.errors import Halt, Refusal
from feint.core.files import fingerprint
from feint.core.rows import batch_for, spans
from feint.data.images import Item
from feint.engine.cohort import Outcome, cohort_size, judge, search, undone_by
from feint.engine.line import Allowance
from feint.engine.oracle import Oracle


@dataclass
class Cohort:
    """Images of one shape."""

    items: Sequence[Item]
    pixels: Tensor
    """uint8 [N, C, H, W]."""
    crafted: dict[object, tuple[Tensor, int, float]] = field(default_factory=dict)
    """Transferred examples with their passes and seconds, for other victims to reuse."""


def pending_spans(
    plan: Plan, done: Collection[Key], allowance: Allowance | None, workers: int = 1
) -> Iterator[list[int]]:
    """The places of the unfinished images, in groups to be attacked together."""
    places = [
        place
        for place, item in enumerate(plan.pictures.chosen.items)
        if any(job.key(item, victim) not in done for job in plan.jobs for victim in plan.victims)
    ]
    # Transfer attacks finish all rows at once, so a small cohort loses less to a kill.
    crafting = plan.command == "transfer" or all(
        isinstance(job.attack, TransferAttack) for job in plan.jobs
    )
    size = (batch_for if crafting else cohort_size)(plan.pictures.shape, plan.device)
    if any(victim.open for victim in plan.victims):
        size = min(size, 32)  # Their replies are wide.
    if allowance:
        # Queries for images that the cap leaves unfinished are wasted.
        size = min(size, allowance.left // plan.options.queries)
    busy = max(victim.remote.parallel if victim.remote else 1 for victim in plan.victims)
    size = plan.options.batch_size or min(max(size, busy), -(-len(places) // workers))
    return (places[span] for span in spans(len(places), size))


class Runner:
    def __init__(self, engagements: Sequence[Engagement], sink: Sink) -> None:
        self._engagements, self._sink, self._plan = engagements, sink, engagements[0].plan
        # Until glibc has seen a block this large freed, it hands every batch's memory back to the
        # system, and faulting it in again takes a tenth of a CPU's time.
        torch.empty(33_000_000, dtype=torch.uint8)

    def run(self, places: Sequence[int]) -> None:
        items = [self._plan.pictures.chosen.items[place] for place in places]
        for cohort in self._cohorts(items):
            for engagement in self._engagements:
                self._fit(engagement, cohort)

    def _pending(self, engagement: Engagement, item: Item) -> list[Job]:
        done = self._sink.done
        return [job for job in self._plan.jobs if job.key(item, engagement.victim) not in done]

    def _cohorts(self, items: Sequence[Item]) -> Iterator[Cohort]:
        by_shape = defaultdict(list)
        for item in items:
            pixels = self._plan.pictures.load(item)
            if isinstance(pixels, Tensor):
                by_shape[pixels.shape].append((item, pixels))
                continue
            for engagement in self._engagements:
                self._close(engagement, item, {"status": "error", "reason": pixels})
        for shape, group in by_shape.items():
            self._plan.check_shape(shape)
            members, images = zip(*group, strict=True)
            yield Cohort(members, torch.stack(images).to(self._plan.device))

    def _fit(self, engagement: Engagement, cohort: Cohort) -> None:
        """Where memory runs out, go on with half the batch and half the images."""
        try:
            self._engage(engagement, cohort)
            return
        except torch.OutOfMemoryError:
            batch, count = engagement.batch(cohort.pixels.shape), len(cohort.items)
            if batch == count == 1:
                raise Halt(
                    "one image does not fit in the device's memory: try a smaller --size, "
                    "fewer surrogates or --device cpu"
                ) from None
        engagement.most = max(1, batch // 2)
        for span in spans(count, -(-count // 2)):
            self._fit(
                engagement, replace(cohort, items=cohort.items[span], pixels=cohort.pixels[span])
            )

    def _engage(self, engagement: Engagement, cohort: Cohort) -> None:
        """Check the clean images once, and run each job on those that are worth attacking."""
        rows = [row for row, item in enumerate(cohort.items) if self._pending(engagement, item)]
        if not rows:
            return
        items, clean = [cohort.items[row] for row in rows], cohort.pixels[rows] / 255
        engagement.reseed([item.name for item in items])
        reply, goal, verdicts = screen(engagement, items, clean, self._sink)
        for item, fields in zip(items, verdicts, strict=True):
            if fields:
                self._close(engagement, item, fields)

        for job in self._plan.jobs:
            mask = [job.key(item, engagement.victim) not in self._sink.done for item in items]
            if not any(mask):
                continue
            kind = type(engagement.attack(job)).__name__
            draws = Draws.of(self._plan.options.seed, [(i.name, kind) for i in items], clean.device)
            setting = engagement.setting(job, clean.shape[1:])
            task = Task(clean, goal, draws, torch.zeros_like(goal.classes), setting, reply)
            chosen = list(itertools.compress(items, mask))
            self._work(engagement, job, task[torch.tensor(mask)], chosen, cohort)

    def _work(
        self, engagement: Engagement, job: Job, task: Task, items: Sequence[Item], cohort: Cohort
    ) -> None:
        oracle, written = engagement.oracle(task.clean), set()
        oracle.engage(task.goal, task.threat, task.setting.budget)
        try:
            groups = self._attack(engagement, job, task, oracle, cohort)
            if engagement.afterwards:
                outcomes = [*itertools.chain.from_iterable(groups)]
                groups = [[*undone_by(engagement.defended, outcomes, task, oracle)]]
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:
                evidence = Evidence(engagement.victim, task, threads)
                for group in groups:
                    for outcome, (fields, files) in zip(group, evidence.of(group), strict=True):
                        self._write(engagement, job, items[outcome.index], fields, *files)
                        written.add(outcome.index)
        finally:
            # What an interrupted search spent is billed when its image is attacked again.
            for index, spent in enumerate(oracle.spent()):
                if index not in written:
                    self._sink.owe(engagement.victim.name, items[index].name, spent)

    def _attack(
        self, engagement: Engagement, job: Job, task: Task, oracle: Oracle, cohort: Cohort
    ) -> Iterable[list[Outcome]]:
        attack, setting = engagement.attack(job), task.setting
        if attack.needs.surrogates == "same classes" and any(
            (surrogate.position_of(task.goal.classes) < 0).any() for surrogate in setting.surrogates
        ):
            raise Refusal(
                f"{engagement.victim.name} gave a label that {job.name}'s surrogates lack: use auto"
            )
        title = job.name.partition(":")[0]
        self._sink.tell(title)
        if isinstance(attack, QueryAttack):
            return search(attack, task, oracle, lambda n: self._sink.tell(f"{title}, query {n}"))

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
            crafted, spent = attack.craft(part), part.passes.tolist()  # This waits for a GPU.
            seconds = (time.perf_counter() - clock) / len(missing)
            for row, image, passes in zip(missing, crafted, spent, strict=True):
                cohort.crafted[keys[row]] = image, passes, seconds
        images, costs, times = zip(*(cohort.crafted[key] for key in keys), strict=True)
        task.passes = task.passes.new_tensor(costs)
        return [judge(torch.stack(images), max(times), task, oracle)]

    def _close(self, engagement: Engagement, item: Item, fields: Fields) -> None:
        """Give every unfinished job the same row."""
        for job in self._pending(engagement, item):
            self._write(engagement, job, item, fields)

    def _write(
        self, engagement: Engagement, job: Job, item: Item, fields: Fields, *files: bytes
    ) -> None:
        names = ("image", "attack", "victim", "surrogate", "eps")
        key = dict(zip(names, job.key(item, engagement.victim), strict=True))
        self._sink.add(Row.model_validate(key | fields), *files)
