"""Attacks by name: feint's own, other packages' and the user's."""

import pkgutil
import re
from typing import Any

from feint.attacks import plugins
from feint.attacks.base import Attack
from feint.core.console import note
from feint.core.errors import Refusal, validated
from feint.core.settings import split_settings

_PLACES = {
    "auto": "auto:Auto",
    "guided": "guided.search:Guided",
    "difattack": "score.difattack:DifAttack",
    "cg-attack": "score.cgattack:CGAttack",
    "square": "score.square:Square",
    "nes": "score.nes:NES",
    "signhunter": "score.signhunter:SignHunter",
    "nattack": "score.nattack:NAttack",
    "simba": "score.simba:SimBA",
    "p-rgf": "score.prgf:PRGF",
    "subspace": "score.subspace:Subspace",
    "gfcs": "score.gfcs:GFCS",
    "bases": "score.bases:BASES",
    "rays": "label.rays:RayS",
    "adba": "label.adba:ADBA",
    "hopskipjump": "label.hopskipjump:HopSkipJump",
    "fgsm": "transfer.classic:FGSM",
    "i-fgsm": "transfer.classic:IFGSM",
    "pgd": "transfer.classic:PGD",
    "mi-fgsm": "transfer.loop:MIFGSM",
    "ni-fgsm": "transfer.classic:NIFGSM",
    "vmi-fgsm": "transfer.vmi:VMIFGSM",
    "dim": "transfer.classic:DIM",
    "tim": "transfer.classic:TIM",
    "sim": "transfer.admix:SIM",
    "admix": "transfer.admix:Admix",
    "caam": "transfer.admix:CAAM",
    "cdam": "transfer.cdam:CDAM",
    "ccdam": "transfer.cdam:CCDAM",
    "sia": "transfer.sia:SIA",
    "warp": "transfer.warp:Warp",
    "bsr": "transfer.bsr:BSR",
}
_CLASS = re.compile(r"(?P<place>(?:.+?\.py|[\w.]+):\w+)(?::(?P<settings>.*))?")


def attack_types() -> dict[str, type[Attack]]:
    """Every attack that has a name. A plug-in that does not load is reported and left out."""
    types = {name: _built_in(name) for name in _PLACES}
    for name, place in sorted(plugins.installed().items()):
        try:
            types[name] = types.get(name) or plugins.load_class(place)
        except Refusal as refusal:
            note(f"{name} is left out: {refusal}")
    return types


def parse(text: str) -> Attack:
    """From `NAME`, `FILE.py:Class` or `module:Class`, with any `:key=value,...` after it."""
    name = text.partition(":")[0]
    if name in _PLACES:
        kind = _built_in(name)
    elif name in (installed := plugins.installed()):
        kind = plugins.load_class(installed[name])
    elif match := _CLASS.fullmatch(text):
        kind = plugins.load_class(match["place"])
        name, text = kind.__name__, f"{kind.__name__}:{match['settings'] or ''}"
    else:
        raise Refusal(
            f"unknown attack '{name}': choose from {', '.join(_PLACES | installed)}, "
            "or give your own as FILE.py:Class"
        )
    return validated(kind, split_settings(text)[1], f"attack {name}")


def resolve(given: str | Attack | type[Attack]) -> tuple[str, Attack]:
    """The name for the rows, and the attack. An object is named by its class and its settings."""
    if isinstance(given, str):
        return given, parse(given)
    kind = given if isinstance(given, type) else type(given)
    plugins.checked(kind, getattr(given, "__name__", kind.__name__))
    place = f"{kind.__module__}:{kind.__name__}"
    name = next((n for n, p in _PLACES.items() if place == f"feint.attacks.{p}"), kind.__name__)
    attack = given if isinstance(given, Attack) else validated(given, {}, f"attack {name}")
    changed = attack.model_dump(mode="json", exclude_defaults=True)
    settings = ",".join(f"{key}={value}" for key, value in changed.items())
    return f"{name}:{settings}" if settings else name, attack


def record(attack: Attack) -> dict[str, Any]:
    """What a manifest keeps, so that a run resumes only with the same settings and code."""
    code = plugins.code_fingerprint(type(attack))
    return attack.fingerprint() | ({"class code": code} if code else {})


def _built_in(name: str) -> type[Attack]:
    return pkgutil.resolve_name(f"feint.attacks.{_PLACES[name]}")
