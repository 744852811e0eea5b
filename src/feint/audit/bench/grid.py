"""A table as the runs that fill it. Making them refuses whatever can be refused from the text."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from feint.attacks.registry import parse
from feint.audit.bench.suite import Contender, Table, Value
from feint.audit.options import Options, listed
from feint.audit.train import TrainingOptions
from feint.core.errors import Refusal, validated
from feint.core.settings import split_settings
from feint.core.threat import Threat
from feint.defences.registry import parse as parse_defence
from feint.training.registry import parse as parse_training

_ALIASES = {"feature-noise": "feint.audit.bench.sensitivity:FeatureNoise"}
_NETWORKS = {
    "difattack": "difattack",
    "feature-noise": "difattack",
    "cg-attack": "cg-attack",
    "nrp": "nrp",
}
"""What is trained for an attack or a defence that is given no weights."""
_GRID_KEYS = {
    "attack": "attacks",
    "surrogate": "surrogates",
    "target": "goals",
    "defence": "defences",
}
_TRAINED_ALIKE = ("eps", "norm", "seed", "size", "channels")


def _parts(text: str) -> tuple[str, dict[str, Any]]:
    """The name and the settings. The name of a user's own attack has a colon in it."""
    name, *settings = re.split(r":(?=[\w-]+=)", text, maxsplit=1)
    return name, split_settings(":".join(["", *settings]))[1]


def _spelt(name: str, settings: Mapping[str, Any]) -> str:
    pairs = ",".join(f"{key}={value}" for key, value in settings.items())
    return f"{name}:{pairs}" if pairs else name


@dataclass(frozen=True)
class Training:
    what: str
    images: str
    surrogates: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Method:
    """An attack or a defence, and the training that it waits for."""

    name: str
    settings: dict[str, Any]
    training: Training | None = None

    def text(self, **more: Any) -> str:
        return _spelt(_ALIASES.get(self.name, self.name), self.settings | more)


@dataclass(frozen=True)
class Trial:
    """One run. It fills a cell for each of its victims."""

    line: str
    value: Value | None
    """Of the swept setting, unless the attack lacks it."""
    goal: int | str
    defence: str
    source: str | None
    """In a transfer table, the surrogate's name or "ensemble"."""
    victims: dict[str, str]
    surrogates: tuple[str, ...]
    attack: Method
    defences: tuple[Method, ...]
    options: dict[str, Any]


def trials(table: Table) -> list[Trial]:
    for key, plural in _GRID_KEYS.items():
        if key in table.options or key in table.sweep:
            raise Refusal(f"'{key}' is one of the grid's sides: list it under '{plural}'")
    if table.options.get("surrogate_data") and table.options.get("label_base"):
        raise Refusal("label_base holds only for `images`: with surrogate_data, count from 0")
    lines = [contender.name or contender.attack for contender in table.attacks]
    for kind, names in (("attack", lines), ("goal", table.goals), ("defence", table.defences)):
        name, count = Counter(map(str, names)).most_common(1)[0]
        if count > 1:
            raise Refusal(f"the {kind} '{name}' is listed {count} times: keep one, or name each")
    if unknown := set(table.train) - set(_NETWORKS.values()):
        raise Refusal(f"cannot train '{min(unknown)}': there are difattack, cg-attack and nrp")
    for name in table.budgets:
        parse(name)
    found = [
        _trial(table, contender, value, goal, chain, *sides)
        for goal, sides, chain in itertools.product(table.goals, _sides(table), table.defences)
        for contender in table.attacks
        for value in _values(table, contender)
    ]
    if table.sweep and all(trial.value is None for trial in found):
        raise Refusal(f"'{min(table.sweep)}' is swept, but is no option and no attack's setting")
    return found


def _sides(table: Table) -> Iterator[tuple[str | None, dict[str, str], tuple[str, ...]]]:
    """Who is attacked with the help of whom."""
    transfer = table.command == "transfer"
    role, models = ("surrogate", table.surrogates) if transfer else ("victim", table.victims)
    if unknown := set(table.only) - set(models):
        raise Refusal(f"only: '{min(unknown)}' is not a {role}; there are {', '.join(models)}")
    chosen = {name: models[name] for name in table.only or models}
    if not transfer:
        for name, victim in chosen.items():
            others = (text for key, text in table.surrogates.items() if key != name)
            yield None, {name: victim}, tuple(text for text in others if text != victim)
        return
    if not chosen:
        raise Refusal("a transfer table needs at least one surrogate")
    for name, text in chosen.items() if table.ensemble != "only" else ():
        yield name, table.victims, (text,)
    if table.ensemble != "no":
        yield "ensemble", table.victims, tuple(table.surrogates.values())


def _values(table: Table, contender: Contender) -> list[Value | None]:
    """An attack without the swept setting runs once, for comparison."""
    fields = type(parse(Method(*_parts(contender.attack)).text())).model_fields
    for key, values in table.sweep.items():
        if key in fields or key in Options.model_fields:
            return [*values]
    return [None]


def _trial(
    table: Table,
    contender: Contender,
    value: Value | None,
    goal: int | str,
    chain: str | list[str],
    source: str | None,
    victims: dict[str, str],
    surrogates: tuple[str, ...],
) -> Trial:
    options, (name, settings) = table.options, _parts(contender.attack)
    plain = parse(Method(name, settings).text())
    for key in table.sweep if value is not None else ():
        if key not in type(plain).model_fields:
            options[key] = value
        elif getattr(plain, key) != value:  # Else it is the run that other tables have too.
            settings[key] = value
    checked = validated(Options, options, "options")
    if len(listed(options.get("eps"))) > 1 or "," in str(options.get("eps")):
        raise Refusal("a cell has one radius: for several, write sweep = { eps = [...] }")
    Threat.parse(options.get("eps"), checked.norm)
    options["queries"] = min(checked.queries, table.budgets.get(name, checked.queries))

    def method(name: str, settings: dict[str, Any], changes: Mapping[str, Value]) -> Method:
        trained = name in _NETWORKS and "weights" not in settings
        if changes and not trained:
            raise Refusal(f"nothing is trained for {name}: remove its 'train' key")
        training = _training(table, name, changes, surrogates, options) if trained else None
        return Method(name, settings, training)

    aimed = table.train_for_target and (name, "weights" in settings) == ("cg-attack", False)
    aimed = aimed and goal != "untargeted"
    attack = method(name, settings, contender.train | ({"target": goal} if aimed else {}))
    parse(attack.text())
    texts = [text for text in listed(chain) if text != "none"]
    defences = tuple(method(*_parts(text), {}) for text in texts)
    for defence in defences:
        parse_defence(defence.text())
    if not defences:
        options.pop("defence_mode", None)
    line, title = contender.name or contender.attack, " + ".join(texts) or "none"
    return Trial(line, value, goal, title, source, victims, surrogates, attack, defences, options)


def _training(
    table: Table,
    name: str,
    changes: Mapping[str, Value],
    surrogates: tuple[str, ...],
    options: Mapping[str, Any],
) -> Training:
    if table.training_images is None or not surrogates:
        raise Refusal(
            f"{name} needs weights: give {name}:weights=FILE, or training_images and a surrogate "
            "other than the victim to have them trained"
        )
    network = _NETWORKS[name]
    alike = {key: options[key] for key in _TRAINED_ALIKE if key in options}
    keys = sorted((alike | table.train.get(network, {}) | dict(changes)).items())
    given = {key: value for key, value in keys if key in TrainingOptions.model_fields}
    what = _spelt(network, {key: value for key, value in keys if key not in given})
    validated(TrainingOptions, given, f"train {network}")
    parse_training(what)
    frozen = tuple((key, tuple(v) if isinstance(v, list) else v) for key, v in given.items())
    return Training(what, table.training_images, surrogates, frozen)
