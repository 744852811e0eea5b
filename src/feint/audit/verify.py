"""`feint.verify`: a run's claims, checked again from its files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.audit.options import choose_device, own_torch_state
from feint.audit.run import Run
from feint.audit.summary import Row
from feint.core.console import progress
from feint.core.errors import Refusal, describe
from feint.core.goal import Goal
from feint.core.threat import Threat
from feint.data.images import decode, from_picture
from feint.engine.oracle import Oracle
from feint.models.loading import load
from feint.models.model import Model, ModelLike
from feint.models.victim import Victim


@dataclass(frozen=True)
class Verification:
    checked: int
    """The run's `fooled` rows."""
    fooling: int
    """How many of their files are within eps and fool the model now."""
    problems: list[str]
    """Claims that do not hold, and files that could not be checked."""
    other_model: bool
    """Whether the model differs from the victim. It is then no problem if it resists a file."""

    @property
    def ok(self) -> bool:
        return not self.problems


@own_torch_state()
def verify(
    run: str | Path | Run, model: ModelLike | None = None, *, device: Any = None
) -> Verification:
    """Reload every adversarial file, measure its distance, and show it to the model again.

    Without `model`, the run's victims are loaded as its manifest names them.
    """
    run = Run.open(run.path if isinstance(run, Run) else run)
    settings, place = run.manifest["settings"], choose_device(device)
    threat = Threat(settings["eps"], settings["norm"])
    fooled = [row for row in run.rows if row.status == "fooled"]
    given = None if model is None else load(model, place)
    fooling, problems, other_model = 0, [], False
    with progress() as bar:
        line = bar.add_task("verifying", total=len(fooled))
        for record in settings["victims"]:
            victim = Victim(given or _reload(record, place), place)
            other = given is not None and given.record()["fingerprint"] != record["fingerprint"]
            other_model |= other
            for row in (row for row in fooled if row.victim == record["name"]):
                verdict = _check(row, run.path, threat, victim, place)
                fooling += verdict is True
                if isinstance(verdict, str) or not (verdict or other):
                    problems.append(
                        f"{row.adversarial_file}: {verdict or 'does not fool the model'}"
                    )
                bar.advance(line)
    return Verification(len(fooled), fooling, problems, other_model)


def _reload(record: dict[str, Any], device: torch.device) -> Model:
    if record["source"] is None:
        raise Refusal(f"{record['name']} was passed as a Python object: give verify the model too")
    return load(record["source"], device)


def _check(
    row: Row, folder: Path, threat: Threat, victim: Victim, device: torch.device
) -> bool | str:
    """Whether the row's file fools the victim, or what is wrong with the row."""

    def read(name: str | None) -> Tensor:
        return from_picture(decode((folder / str(name)).read_bytes()))[None].to(device) / 255

    try:
        clean, adversarial = read(row.clean_file), read(row.adversarial_file)
    except (OSError, SyntaxError) as error:
        return f"cannot be read ({describe(error)})"
    if clean.shape != adversarial.shape or not threat.contains(adversarial, clean):
        return "is not within eps of its clean file"
    if abs(float(threat.distance(adversarial, clean)) - (row.distance or 0)) > 1e-6:
        return "is not at the distance that its row gives"
    targeted = row.target is not None
    oracle = Oracle(victim, clean, 1)
    oracle.engage(
        Goal(torch.tensor([row.target if targeted else row.label], device=device), targeted),
        threat,
        1,
    )
    oracle(adversarial)
    return oracle.faults.get(0) or bool(oracle.ledger.fooled)
