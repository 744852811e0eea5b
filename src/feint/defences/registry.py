"""Defences by name."""

from feint.core.errors import Refusal, validated
from feint.core.settings import split_settings
from feint.defences.aaa import AAA
from feint.defences.base import Defence
from feint.defences.diffpure import DiffPure
from feint.defences.nrp import NRP
from feint.defences.transforms import JPEG, BitDepth, Noise, ResizePad


def defence_types() -> dict[str, type[Defence]]:
    return {
        "bit-depth": BitDepth,
        "jpeg": JPEG,
        "resize-pad": ResizePad,
        "noise": Noise,
        "aaa": AAA,
        "nrp": NRP,
        "diffpure": DiffPure,
    }


def parse(text: str) -> Defence:
    name, settings = split_settings(text)
    types = defence_types()
    if name not in types:
        raise Refusal(f"unknown defence '{name}': choose from {', '.join(types)}")
    return validated(types[name], settings, f"defence {name}")
