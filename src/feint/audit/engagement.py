"""A plan fitted to one victim: its classes, what it answers, and the attacks that suit it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.attacks.auto import Auto
from feint.attacks.base import Attack, Pool, QueryAttack, Setting
from feint.attacks.guided.search import Guided
from feint.audit.labels import Labelling
from feint.audit.plan import Job, Plan
from feint.audit.store import Sink
from feint.audit.surrogates import with_heads
from feint.core.classes import Classes
from feint.core.draws import key_of
from feint.core.errors import Refusal
from feint.core.graphs import Graphs
from feint.core.rows import batch_for
from feint.data.images import Item
from feint.engine.line import Line
from feint.engine.oracle import Oracle
from feint.engine.preflight import FIRST, MOST_FOR_CHANCE, Diagnosis, Preflight
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim

_POOL = 64


class Engagement:
    """Making one refuses what can be refused without a query. `preflight` refuses the rest."""

    def __init__(self, plan: Plan, victim: Victim) -> None:
        self.plan, self.victim = plan, victim
        defences = [defence for _, defence in plan.defences]
        self.afterwards = plan.options.defence_mode == "afterwards"
        self.line = Line(victim, [] if self.afterwards else defences)
        self.defended = Line(victim, defences) if self.afterwards else self.line
        self.diagnosis = Diagnosis()
        self.most = 1 << 30
        """The largest batch that has not run out of memory."""
        self._faced: dict[int, Surrogate] = {}
        self._graphs = Graphs()
        self._pool = functools.cache(self._read_pool)
        self._check()

    def preflight(self, sink: Sink, earlier: dict[str, Any] | None) -> dict[str, Any]:
        """What a resumed run passes back as `earlier`, so that it goes on in the same way."""
        plan, victim, shape = self.plan, self.victim, self.plan.pictures.shape
        items = [
            item
            for item in plan.pictures.chosen.items
            if any(job.key(item, victim) not in sink.done for job in plan.jobs)
        ]
        if earlier:
            victim.feedback, victim.outputs = earlier["feedback"], earlier["outputs"]
            victim.settled, self.diagnosis = True, Diagnosis(**earlier["diagnosis"])
            self.line.random = self.diagnosis.random
        # Shuffled, since a folder's first images are all of one class.
        items.sort(key=lambda item: key_of(item.name))
        self.reseed("preflight")
        flight = Preflight(self.line, self._victim_batch(shape))
        try:
            if first := [pixels for _, pixels in self._sample(items, 1 if earlier else FIRST)]:
                flight.meet(torch.stack(first))
                self._check()
                if not earlier:
                    self._diagnose(flight, [item for item in items if item.label is not None])
        finally:
            sink.owe(victim.name, None, flight.spent)
        found = {"feedback": victim.feedback, "outputs": victim.outputs}
        return found | {"diagnosis": asdict(self.diagnosis)}

    def _diagnose(self, flight: Preflight, labelled: Sequence[Item]) -> None:
        plan, labelling = self.plan, self.labelling
        if not plan.options.any_accuracy:
            sample = self._sample(labelled, MOST_FOR_CHANCE)
            pairs = ((pixels, labelling.given(item)) for item, pixels in sample)
            flight.check_accuracy(pairs, len(labelled), labelling.highest + 1)
        self.diagnosis = flight.diagnose(
            plan.options.queries >= 100 and any(map(_adapts, plan.jobs))
        )
        self.diagnosis.distorted |= any(defence.changes_scores for defence in self.line.defences)
        if labelling.note:
            self.diagnosis.findings.append(labelling.note)

    def _sample(self, items: Sequence[Item], count: int) -> Iterator[tuple[Item, Tensor]]:
        pictures = self.plan.pictures
        readable = pictures.readable(items, (pictures.shape[1], pictures.shape[2]))
        for item, pixels in itertools.islice(readable, count):
            yield item, pixels.to(self.plan.device) / 255

    def learned(self) -> tuple[dict[str, Any], Diagnosis]:
        return self.victim.learned(), self.diagnosis

    def adopt(self, learned: tuple[dict[str, Any], Diagnosis]) -> None:
        """Take over another process's preflight."""
        vars(self.victim).update(learned[0])
        self.diagnosis = learned[1]
        self.line.random = self.diagnosis.random
        self._check()

    def prepare(self) -> None:
        """The work that waits until nothing more can be refused."""
        self.defended.purse = self.line.purse
        self.defended.random |= self.line.random
        if self.plan.surrogate_data:
            headed = with_heads([*self._faced.values()], self.plan, self.victim, self.labelling)
            self._faced = dict(zip(self._faced, headed, strict=True))

    def choices(self) -> list[str]:
        shape = self.plan.pictures.shape
        said = (
            f"auto: {job.attack.explain(self.setting(job, shape))}"
            for job in self.plan.jobs
            if isinstance(job.attack, Auto)
        )
        return [*dict.fromkeys(said)]

    def titles(self) -> list[str] | None:
        names = None if self.victim.open else self.labelling.names
        return [names.title(index) for index in range(len(names))] if names else None

    def reseed(self, *site: object) -> None:
        """Defences draw afresh for every query, from a stream that a repeated run repeats."""
        for line in (self.line, self.defended):
            line.generator.manual_seed(key_of(self.plan.options.seed, *site) % 2**63)

    def oracle(self, clean: Tensor, defended: bool = False) -> Oracle:
        line = self.defended if defended else self.line
        return Oracle(line, clean, self._victim_batch(clean.shape))

    def setting(self, job: Job, shape: torch.Size) -> Setting:
        options, diagnosis = self.plan.options, self.diagnosis
        surrogates = [self._faced[id(surrogate)] for surrogate in job.surrogates]
        if self.victim.open and not self.plan.surrogate_data:
            surrogates = [self._face(surrogate) for surrogate in surrogates]
        setting = Setting(
            threat=job.threat,
            budget=options.queries,
            batch_size=self.batch(shape),
            surrogates=tuple(surrogates),
            feedback=self.victim.feedback or "scores",
            pool=functools.partial(self._pool, shape),
            effort=options.effort,
            targeted=self.labelling.targeted,
            transfer=self.plan.command == "transfer",
            random=diagnosis.noisy,
            scores="distorted"
            if diagnosis.distorted
            else "rounded"
            if diagnosis.rounded
            else "true",
        )
        if (options.remove_top or 1) > 1:
            setting = replace(setting, scores="true")  # Labels cannot show this goal.
        # A graph would freeze a defence's draws, and whatever a plain function does in Python.
        modules = all(isinstance(surrogate.function, nn.Module) for surrogate in surrogates)
        if modules and not self.line.defences and not self.victim.open:
            setting = replace(setting, replay=self._graphs)
        return replace(setting, front=self.line.imitated) if _adapts(job) else setting

    def attack(self, job: Job) -> Attack:
        return job.attack.adapted(self.setting(job, self.plan.pictures.shape))

    def batch(self, shape: torch.Size) -> int:
        return min(self.most, self.plan.options.batch_size or batch_for(shape, self.plan.device))

    def _victim_batch(self, shape: torch.Size) -> int:
        # A served model's client makes its own batches.
        return self.most if self.victim.remote else self.batch(shape)

    def _check(self) -> None:
        plan, shape = self.plan, self.plan.pictures.shape
        self.labelling = Labelling(self.victim, plan.pictures.whole, plan.options.target)
        surrogates = {id(surrogate): surrogate for job in plan.jobs for surrogate in job.surrogates}
        self._faced = {key: self._face(surrogate) for key, surrogate in surrogates.items()}
        for job in plan.jobs:
            try:
                attack = self.attack(job)
                attack.check(self.setting(job, shape), shape)
                self._check_removal(attack)
            except Refusal as refusal:
                raise Refusal(f"{job.name} cannot run on {self.victim.name}: {refusal}") from None

    def _check_removal(self, attack: Attack) -> None:
        top, victim = self.plan.options.remove_top, self.victim
        if top and self.labelling.targeted:
            raise Refusal("--remove-top and a target are two goals: give one")
        if not top or top == 1:
            return
        if victim.feedback == "label":
            raise Refusal("--remove-top needs scores, and the model gives only labels")
        if victim.count and victim.count < 2 * top:
            raise Refusal(f"--remove-top {top} needs {2 * top} classes, and it has {victim.count}")
        if isinstance(attack, QueryAttack) and not (
            attack.needs.scores or isinstance(attack, Guided)
        ):
            raise Refusal("it reads only the top label, which cannot show --remove-top: use auto")

    def _face(self, surrogate: Surrogate) -> Surrogate:
        victim, count, device = self.victim, self.victim.count, self.plan.device
        if self.plan.surrogate_data or (count is None and victim.feedback is None):
            return surrogate
        if victim.vocabulary:
            known = Classes(tuple(victim.vocabulary.names))
            return surrogate.facing(known, max(victim.width, len(known)), device, by_name=True)
        if count is None:
            # Bare labels hide the class count. Naming a surrogate then says that it has the same.
            same = self.plan.options.surrogate and self.labelling.highest < surrogate.count
            count = surrogate.count if same else 0
        names = victim.names or (None if count == surrogate.count else self.labelling.names)
        return surrogate.facing(names, len(names) if names else count, device)

    def _read_pool(self, shape: torch.Size) -> Pool:
        """Spread over the whole source, so that --skip and --limit do not change it."""
        pictures, device = self.plan.pictures, self.plan.device
        items = pictures.whole.items[:: -(-len(pictures.whole.items) // _POOL)]
        found = list(pictures.readable(items, (shape[1], shape[2])))
        labels = [
            -1 if (label := self.labelling.given(item)) is None else label for item, _ in found
        ]
        pixels = torch.stack([pixels for _, pixels in found])
        return Pool(pixels.to(device), torch.tensor(labels, device=device))


def _adapts(job: Job) -> bool:
    """Baselines run as published. feint's own attacks make use of what is known of the victim."""
    return isinstance(job.attack, Auto | Guided)
