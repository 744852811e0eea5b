"""Attacks by name."""

import pkgutil
import re

from feint.attacks.base import Attack
from feint.core.errors import Refusal, validated

_PLACES = {
    "auto": "auto:Auto",
    "guided": "guided.search:Guided",
    "difattack": "score.difattack:DifAttack",
    "square": "score.square:Square",
    "gfcs": "score.gfcs:GFCS",
    "rays": "label.rays:RayS",
    "hopskipjump": "label.hopskipjump:HopSkipJump",
    "fgsm": "transfer.classic:FGSM",
    "i-fgsm": "transfer.classic:IFGSM",
    "pgd": "transfer.classic:PGD",
    "mi-fgsm": "transfer.loop:MIFGSM",
    "ni-fgsm": "transfer.classic:NIFGSM",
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


def attack_types() -> dict[str, type[Attack]]:
    return {name: pkgutil.resolve_name(f"feint.attacks.{place}") for name, place in _PLACES.items()}


def split_settings(text: str) -> tuple[str, dict[str, str]]:
    """The parts of `NAME[:key=value,...]`."""
    name, _, rest = text.partition(":")
    settings = {}
    # A comma ends a value only where another key follows, since paths may hold commas.
    for pair in re.split(r",\s*(?=[\w-]+=)", rest) if rest else ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise Refusal(f"'{text}': write settings as {name}:key=value,key=value")
        settings[key.strip().replace("-", "_")] = value
    return name, settings


def parse(text: str) -> Attack:
    name, settings = split_settings(text)
    if name not in _PLACES:
        raise Refusal(f"unknown attack '{name}': choose from {', '.join(_PLACES)}")
    return validated(attack_types()[name], settings, f"attack {name}")
