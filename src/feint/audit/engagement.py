"""A plan fitted to one victim: its classes, what it answers, and the attacks that suit it."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence

import torch

from feint.attacks.auto import Auto
from feint.attacks.base import Attack, Pool, Setting
from feint.audit.labels import Labelling
from feint.audit.plan import Job, Plan
from feint.audit.surrogates import with_head
from feint.core.console import note
from feint.core.errors import Refusal
from feint.core.rows import batch_for
from feint.data.images import Item
from feint.engine.oracle import Oracle
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim

_PROBES = 4
"""Images that the victim may fail on before it is taken not to work at all."""
_POOL = 64


class Engagement:
    """Making one refuses what can be refused without a query. `probe` refuses the rest."""

    def __init__(self, plan: Plan, victim: Victim) -> None:
        self.plan, self.victim = plan, victim
        self.unbilled: Counter[str] = Counter()
        """Overhead queries by image, until a row of that image takes them."""
        self._faced: dict[int, Surrogate] = {}
        self._pool = functools.cache(self._read_pool)
        self._check()

    def probe(self, items: Sequence[Item]) -> None:
        """Send one image, to learn what the victim returns."""
        for item, pixels in itertools.islice(self.plan.pictures.readable(items), _PROBES):
            oracle = Oracle(self.victim, pixels[None].to(self.plan.device) / 255, 1)
            answered = oracle.check_clean().answered.all()
            self.unbilled[item.name] += int(oracle.ledger.overhead)
            if answered:
                break
        else:
            if not self.unbilled:
                return
            raise Refusal(
                f"{self.victim.name} failed on clean {list(pixels.shape)} images: "
                f"{oracle.faults[0]}. It is given float [N, C, H, W] pixels in [0, 1]; "
                "--size and --channels set their shape"
            )
        self._check()
        if self.labelling.note:
            note(self.labelling.note)
        plan = self.plan
        if plan.surrogate_data:
            self._faced = {
                key: with_head(backbone, plan, self.victim, self.labelling)
                for key, backbone in self._faced.items()
            }
        for job in plan.jobs:
            if isinstance(job.attack, Auto) and self.victim is plan.victims[0]:
                note(f"auto: {job.attack.explain(self.setting(job, plan.pictures.shape))}")

    def setting(self, job: Job, shape: torch.Size) -> Setting:
        options = self.plan.options
        return Setting(
            threat=self.plan.threat,
            budget=options.queries,
            batch_size=options.batch_size or batch_for(shape, self.plan.device),
            surrogates=tuple(self._faced[id(surrogate)] for surrogate in job.surrogates),
            feedback=self.victim.feedback or "scores",
            pool=functools.partial(self._pool, shape),
            effort=options.effort,
            targeted=self.labelling.targeted,
            transfer=self.plan.command == "transfer",
        )

    def attack(self, job: Job) -> Attack:
        return job.attack.adapted(self.setting(job, self.plan.pictures.shape))

    def _check(self) -> None:
        plan, shape = self.plan, self.plan.pictures.shape
        self.labelling = Labelling(self.victim, plan.pictures.whole, plan.options.target)
        surrogates = {id(surrogate): surrogate for job in plan.jobs for surrogate in job.surrogates}
        self._faced = {key: self._face(surrogate) for key, surrogate in surrogates.items()}
        for job in plan.jobs:
            try:
                self.attack(job).check(self.setting(job, shape), shape)
            except Refusal as refusal:
                raise Refusal(f"{job.name} cannot run on {self.victim.name}: {refusal}") from None

    def _face(self, surrogate: Surrogate) -> Surrogate:
        victim, count = self.victim, self.victim.count
        if self.plan.surrogate_data or (count is None and victim.feedback is None):
            return surrogate
        if count is None:
            # Bare labels hide the class count. Naming a surrogate then says that it has the same.
            same = self.plan.options.surrogate and self.labelling.highest < surrogate.count
            count = surrogate.count if same else 0
        names = victim.names or (None if count == surrogate.count else self.labelling.names)
        return surrogate.facing(names, len(names) if names else count, self.plan.device)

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
