"""Loads, trains and runs what trials need, each thing once, in one folder."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from feint.attacks.registry import parse
from feint.audit.api import attack, transfer
from feint.audit.bench.grid import Method, Training, Trial
from feint.audit.bench.sample import Sample, candidates, sample
from feint.audit.bench.suite import Table
from feint.audit.options import Options, choose_device
from feint.audit.run import Run
from feint.audit.train import TrainingOptions, train
from feint.audit.victim_options import VictimOptions
from feint.core.answers import Remote
from feint.core.console import note
from feint.core.errors import Refusal, validated
from feint.core.files import file_name
from feint.data.images import ImageSet
from feint.defences.registry import parse as parse_defence
from feint.models.loading import load
from feint.models.model import Model

_SPENT_ON_SAMPLING = ("skip", "limit", "label_base")
_MACHINE = ("batch_size", "device", "workers", "ray", "max_total_queries")
"""Options that may change between two attempts at one run."""
_SCREENING = {"attack": "rays", "eps": 0, "queries": 1, "any_accuracy": True}
"""A run that can change nothing, and so shows only which images a model gets right."""


class Workshop:
    def __init__(self, folder: Path, machine: dict[str, Any]) -> None:
        self._folder, self._machine = folder.resolve(), machine
        self._device = choose_device(machine.get("device"))
        self._models: dict[str, Model | Refusal] = {}
        self._checked: set[tuple[str, str]] = set()
        self._sources: dict[object, ImageSet] = {}
        self._trained: dict[Training, dict[str, Any] | Refusal] = {}
        self._runs: dict[Path, Run] = {}

    def faults(self, table: Table, trials: Sequence[Trial]) -> Iterator[str]:
        """Every file and model of the table that cannot be had. No model is queried."""
        trainings = {m.training for t in trials for m in (t.attack, *t.defences) if m.training}
        victims = {text for trial in trials for text in trial.victims.values()}
        surrogates = {text for trial in trials for text in trial.surrogates}
        if table.all_correct:
            victims |= {*table.victims.values()}
            surrogates |= {*table.surrogates.values()}
        methods = {(parse, t.attack.text()) for t in trials if not t.attack.training} | {
            (parse_defence, one.text()) for t in trials for one in t.defences if not one.training
        }
        checks: list[Callable[[], object]] = [
            partial(self._candidates, table),
            *(partial(self._training_images, training) for training in trainings),
            *(partial(self._surrogate, text) for text in sorted(surrogates)),
            *(partial(self._check_victim, table, text) for text in sorted(victims)),
            *(read(text).fingerprint for read, text in methods),  # It opens their files.
        ]
        for check in checks:
            try:
                check()
            except Refusal as refusal:
                yield str(refusal)

    def images(self, table: Table) -> Sample:
        models = dict.fromkeys(table.surrogates.values(), _among(table, "size", "channels"))
        own = _among(table, *VictimOptions.model_fields, *_MACHINE)
        models |= dict.fromkeys(table.victims.values(), own)

        def wrong(part: Sample) -> set[str]:
            return {
                row.image
                for text, options in models.items()
                for row in self._run("clean", [text], (), part, options | _SCREENING).rows
                if row.status in ("clean_error", "error")
            }

        return sample(table, self._candidates(table), self._options(table).limit, wrong)

    def run(self, table: Table, trial: Trial, images: Sample) -> Run:
        options = {k: v for k, v in trial.options.items() if k not in _SPENT_ON_SAMPLING}
        options["attack"] = self._ready(trial.attack)
        if trial.defences:
            options["defence"] = [self._ready(defence) for defence in trial.defences]
        if trial.goal != "per-image":
            options["target"] = None if trial.goal == "untargeted" else trial.goal
        surrogates = trial.surrogates
        if table.command == "transfer":
            options |= {"ensemble": "only", "queries": 1}
        elif parse(options["attack"]).needs.surrogates == "none":
            surrogates = ()
        victims, targets = [*trial.victims.values()], trial.goal == "per-image"
        return self._run(trial.attack.name, victims, surrogates, images, options, targets)

    def record(self, training: Training) -> dict[str, Any]:
        """The weights file's record, once it is trained."""
        if training not in self._trained:
            if not self._weights(training).exists():
                note(f"Training {training.what}.")
            try:
                self._trained[training] = train(
                    training.what,
                    training.images,
                    out=self._weights(training),
                    surrogate=[self._surrogate(text) for text in training.surrogates],
                    device=self._device,
                    **dict(training.options),
                )
            except Refusal as refusal:
                self._trained[training] = Refusal(f"training {training.what} failed: {refusal}")
        if isinstance(record := self._trained[training], Refusal):
            raise record
        return record

    def _ready(self, method: Method) -> str:
        if method.training is None:
            return method.text()
        self.record(method.training)
        return method.text(weights=self._weights(method.training))

    def _weights(self, training: Training) -> Path:
        return self._folder / "weights" / f"{file_name(training.what, repr(training))}.safetensors"

    def _run(
        self,
        title: str,
        victims: Sequence[str],
        surrogates: Sequence[str],
        images: Sample,
        options: dict[str, Any],
        targets: bool = False,
    ) -> Run:
        """A run's folder is named by what decides its results, so that tables share it."""
        deciding = sorted((key, value) for key, value in options.items() if key not in _MACHINE)
        chosen = [
            (item.name, item.label, item.target if targets else None) for item in images.items
        ]
        identity = repr((victims, surrogates, images.whole.source, chosen, deciding))
        out = self._folder / "runs" / file_name(title, identity)
        if out not in self._runs:
            held = [self._surrogate(text) for text in surrogates]
            given = {"surrogate": held or "none", "limit": len(chosen), "out": out}
            whole, options = images.leading(targets), options | self._machine | given
            self._runs[out] = (
                transfer(whole, victim=victims, **options)
                if "ensemble" in options
                else attack(victims[0], whole, **options)
            )
        return self._runs[out]

    def _check_victim(self, table: Table, text: str) -> None:
        """Each run loads its victims itself, since it closes an endpoint's connections."""
        key = text, repr(_among(table, *VictimOptions.model_fields))
        if key not in self._checked:
            self._checked.add(key)
            function = self._options(table).victim(text, self._device).function
            if isinstance(function, Remote):
                function.close()

    def _surrogate(self, text: str) -> Model:
        if text not in self._models:
            try:
                self._models[text] = load(text, self._device)
            except Refusal as refusal:
                self._models[text] = refusal
        if isinstance(model := self._models[text], Refusal):
            raise model
        return model

    def _options(self, table: Table) -> Options:
        return validated(Options, table.options | self._machine, "options")

    def _candidates(self, table: Table) -> Sample:
        options = self._options(table)
        reading = [value for key, value in options if key.endswith(("_column", "_folder", "_base"))]
        key = table.images, table.labels, *reading
        if key not in self._sources:
            self._sources[key] = options.read(table.images, table.labels)
        return candidates(table, self._sources[key], options)

    def _training_images(self, training: Training) -> None:
        key = training.images, training.options
        if key not in self._sources:
            self._sources[key] = TrainingOptions(**dict(training.options)).read(training.images)


def _among(table: Table, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.options.items() if key in keys}
