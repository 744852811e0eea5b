"""`feint.verify`: a run's claims, checked again from its files alone."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.audit.options import choose_device, own_torch_state
from feint.audit.run import Run
from feint.audit.summary import Row
from feint.audit.victim_options import VictimOptions, reload
from feint.core.console import note, progress
from feint.core.errors import Refusal, describe, validated
from feint.core.files import differences
from feint.core.goal import Goal
from feint.core.reply import Reply
from feint.core.rows import batch_for, spans
from feint.core.threat import Threat
from feint.data.images import decode, from_picture
from feint.defences.registry import parse
from feint.engine.line import Line
from feint.engine.oracle import REPEATS, Oracle
from feint.engine.preflight import FIRST, Preflight
from feint.models.endpoints import is_endpoint
from feint.models.model import Model, ModelLike
from feint.models.victim import Victim

Saved = tuple[Row, Tensor, Tensor]
"""A row with its clean and adversarial pixels."""


@dataclass
class Verification:
    checked: int
    """The run's `fooled` rows, less those that repeat a smaller radius's file."""
    fooling: int = 0
    """How many of their files are within eps and fool the model now."""
    clean_wrong: int = 0
    """For how many the model is wrong on the clean file."""
    problems: list[str] = field(default_factory=list)
    """Claims that do not hold, and files that could not be checked."""
    other_model: bool = False
    """Whether the model differs from the victim. It is then no problem if it resists a file."""
    resisting: int = 0
    """For how many the model is right on the clean file, and is not fooled."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def passes(self, share: float) -> bool:
        """Whether the model resists this share of the examples. With none, nothing is shown."""
        return self.ok and self.checked > 0 and self.resisting >= share * self.checked


@own_torch_state()
def verify(
    run: str | Path | Run, model: ModelLike | None = None, *, device: Any = None, **options: Any
) -> Verification:
    """Reload every adversarial file, measure its distance, and show it to the model again.

    Without `model`, the run's victims are loaded as its manifest names them. `options` describe
    `model` as they do for `feint.attack`. The run's defences stand before either.
    """
    run = Run.open(run.path if isinstance(run, Run) else run)
    settings, place = run.manifest["settings"], choose_device(device)
    if options and model is None:
        raise Refusal(f"{', '.join(options)} would describe a model: name one after the run")
    defences = [parse(defence["name"]) for defence in settings.get("defences") or ()]
    fooled = [row for row in run.rows if row.status == "fooled" and not row.earlier_queries]
    result = Verification(len(fooled))
    with progress() as bar, contextlib.ExitStack() as stack:
        for record in settings["victims"]:
            loaded = (
                _reload(record, place) if model is None else _like(record, model, options, place)
            )
            line = Line(Victim(loaded, place), defences)
            if line.victim.remote:
                stack.callback(line.victim.remote.close)
            now = json.loads(json.dumps(loaded.record())) | {"name": record["name"]}
            changed = differences(record, now)
            if changed and model is None:
                result.problems.append(f"{record['name']} has changed since the run: {changed[0]}")
            other = bool(changed)
            result.other_model |= other
            rows = [row for row in fooled if row.victim == record["name"]]
            for span in bar.track([*spans(len(rows), 64)], description="verifying"):
                saved = _read(rows[span], run, place, result)
                for _, group in itertools.groupby(saved, lambda one: one[1].shape):
                    _show([*group], line, settings.get("remove_top") or 1, other, result)
    return result


def _reload(record: dict[str, Any], device: torch.device) -> Model:
    if is_endpoint(record["source"]):
        raise Refusal(f"{record['name']} is contacted only if you name it: give it after the run")
    return reload(record, device)


def _like(
    record: dict[str, Any], model: ModelLike, options: dict[str, Any], device: torch.device
) -> Model:
    """A new version is described as the old one was, unless the user describes it afresh."""
    kept = {
        k: v for k, v in (record.get("given") or {}).items() if k not in ("endpoint", "checkpoint")
    }
    if kept and not options and not isinstance(model, Model):
        note(f"Using the run's {', '.join(kept)}. Any option for the model replaces them all.")
        options = kept
    return validated(VictimOptions, options, "verify").victim(model, device)


def _read(
    rows: Sequence[Row], run: Run, device: torch.device, result: Verification
) -> Iterator[Saved]:
    """The rows whose files are as they say."""
    settings = run.manifest["settings"]
    for row in rows:
        threat = Threat(settings["eps"] if row.eps is None else row.eps, settings["norm"])
        paths = (run.path / str(name) for name in (row.clean_file, row.adversarial_file))
        try:
            clean, turned = (
                from_picture(decode(p.read_bytes()))[None].to(device) / 255 for p in paths
            )
        except (OSError, SyntaxError, Refusal) as error:
            problem = f"cannot be read ({describe(error)})"
        else:
            if clean.shape != turned.shape or not threat.contains(turned, clean):
                problem = "is not within eps of its clean file"
            elif abs(float(threat.distance(turned, clean)) - (row.distance or 0)) > 1e-6:
                problem = "is not at the distance that its row gives"
            else:
                yield row, clean, turned
                continue
        result.problems.append(f"{row.adversarial_file}: {problem}")


def _show(saved: Sequence[Saved], line: Line, top: int, other: bool, result: Verification) -> None:
    rows, cleans, examples = zip(*saved, strict=True)
    clean, victim = torch.cat(cleans), line.victim
    size = batch_for(clean.shape, clean.device)
    if not victim.settled:
        flight = Preflight(line, size)
        flight.meet(clean[:FIRST])
        flight.diagnose(searching=False)
    first, again = Oracle(line, clean, size), Oracle(line, torch.cat(examples), size)
    before = first.check_clean()
    replies = [again.check_clean() for _ in range(REPEATS if line.random else 1)]
    for place, row in enumerate(rows):
        label, target = (_index(victim, value) for value in (row.label, row.target))
        one = slice(place, place + 1)
        goal = Goal(
            before.label.new_tensor([label if target is None else target]), target is not None
        )
        share = _share(goal.removing(top, before[one]), [reply[one] for reply in replies])
        fault = (first.faults | again.faults).get(place)
        right = int(before.label[place]) == label
        result.fooling += not fault and share >= 0.5
        result.resisting += not fault and right and share < 0.5
        result.clean_wrong += not fault and not right
        # Eight of ten can well be followed by four of ten, so chance refutes no claim.
        if fault or (share < 0.25 and not other):
            result.problems.append(f"{row.adversarial_file}: {fault or 'does not fool the model'}")


def _share(goal: Goal, replies: Sequence[Reply]) -> float:
    return sum(bool(goal.reached(reply)) for reply in replies) / len(replies)


def _index(victim: Victim, value: int | str | None) -> int | None:
    if victim.open and isinstance(value, int):
        raise Refusal(f"the run has class indices, and {victim.name} gives names: add --classes")
    if not isinstance(value, str):
        return value
    if (index := victim.index_of(value)) is None:
        raise Refusal(f"the run's class '{value}' is not one of {victim.name}'s: give --classes")
    return index
