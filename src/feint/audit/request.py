"""What the user asked for, and the plan that it comes to."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from feint.attacks import registry
from feint.attacks.auto import Auto
from feint.attacks.base import Attack, TransferAttack
from feint.audit.command import command_words
from feint.audit.options import Options, choose_device, distinct, listed, load_all
from feint.audit.plan import Job, Pictures, Plan
from feint.audit.surrogates import default_surrogates, read_surrogate_data
from feint.core.errors import Refusal, validated
from feint.core.rows import is_large
from feint.core.threat import Threat
from feint.data.reading import with_column
from feint.defences import registry as defence_registry
from feint.defences.base import Defence
from feint.models.model import ModelLike
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim

Ensemble = Literal["no", "also", "only"]


@dataclass(frozen=True)
class Request:
    victims: list[ModelLike]
    images: Any
    labels: Any
    typed: dict[str, Any]
    """The options as they were given."""
    ensemble: Ensemble | None = None
    """None for a query run."""

    @functools.cached_property
    def options(self) -> Options:
        return validated(Options, self.typed, "transfer" if self.ensemble else "attack")

    def plan(self) -> Plan:
        options, ensemble = self.options, self.ensemble
        threats, device = self._threats(), choose_device(options.device)
        attacks = self._attacks()
        defences = [(name, defence_registry.parse(name)) for name in options.defence]
        if options.defence_mode == "afterwards" and not defences:
            raise Refusal("--defence-mode afterwards needs a --defence")

        whole = options.read(self.images, self.labels)
        target = options.target
        if not isinstance(target, str) and getattr(target, "ndim", isinstance(target, Sequence)):
            whole = with_column(whole, "target", target)
            options = options.model_copy(update={"target": None})
        chosen = whole.cut(options.skip, options.limit)
        models = distinct([options.victim(model, device) for model in self.victims])
        pictures = Pictures(whole, chosen, *options.geometry(models, chosen))
        for name, defence in defences:
            _check(name, defence, pictures.shape)

        data = options.surrogate_data
        held = load_all([model for model in options.surrogate if model != "none"], device)
        automatic = {name for name, method in attacks.items() if isinstance(method, Auto)}
        if automatic and not options.surrogate and (is_large(pictures.shape) or data is not None):
            held = default_surrogates(models, device)
        if not held and (ensemble or data is not None):
            raise Refusal(f"{'transfer' if ensemble else '--surrogate-data'} needs a --surrogate")
        surrogates = [Surrogate(model, pictures.shape, device) for model in held]
        jobs = [
            Job(
                name,
                method,
                members if options.surrogate or name in automatic else [],
                title,
                threat,
                threat.eps if len(threats) > 1 else None,
            )
            for name, method in attacks.items()
            for title, members in _surrogate_sets(surrogates, ensemble).items()
            for threat in threats
        ]
        # An endpoint's source is its address without any secret.
        sources = [
            model.source if isinstance(given, str | Path) else None
            for given, model in zip(self.victims, models, strict=True)
        ]
        return Plan(
            command="transfer" if ensemble else "attack",
            options=options,
            threats=threats,
            device=device,
            pictures=pictures,
            victims=[Victim(model, device) for model in models],
            surrogates=held,
            jobs=jobs,
            surrogate_data=None if data is None else read_surrogate_data(data, options, pictures),
            defences=defences,
            words=command_words(sources, self.images, self.labels, self.typed, ensemble),
        )

    def _threats(self) -> list[Threat]:
        """Smallest first."""
        eps = self.options.eps
        radii = eps.split(",") if isinstance(eps, str) else listed(eps) or [None]
        if isinstance(eps, str) and re.fullmatch(r"\d+,\d+", eps):
            raise Refusal(f"eps '{eps}' could be one radius or two: write 0.5, or 1.0,2.0")
        threats = {Threat.parse(radius, self.options.norm) for radius in radii}
        return sorted(threats, key=lambda threat: threat.eps)

    def _attacks(self) -> dict[str, Attack]:
        attacks: dict[str, Attack] = {}
        for name, method in map(registry.resolve, self.options.attack):
            if attacks.setdefault(name, method) != method:
                raise Refusal(f"two different attacks are both named {name}: rename a class")
            if self.ensemble and not isinstance(method, TransferAttack | Auto):
                raise Refusal(f"{name} searches by querying the victim: run it with `feint attack`")
        if not attacks:
            raise Refusal("no attack was named: leave the option out to use auto")
        return attacks


def _check(name: str, defence: Defence, shape: torch.Size) -> None:
    try:
        defence.check(shape)
    except Refusal as refusal:
        raise Refusal(f"defence {name}: {refusal}") from None


def _surrogate_sets(
    surrogates: list[Surrogate], ensemble: Ensemble | None
) -> dict[str | None, list[Surrogate]]:
    if ensemble is None:
        return {None: surrogates}
    alone: dict[str | None, list[Surrogate]] = {one.name: [one] for one in surrogates}
    if ensemble == "no" or len(surrogates) == 1:
        return alone
    return (alone if ensemble == "also" else {}) | {"ensemble": surrogates}
