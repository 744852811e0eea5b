"""Trainings by name."""

from typing import Any

from feint.core.errors import Refusal, validated
from feint.core.settings import split_settings
from feint.training import cgattack, nrp
from feint.training.difattack.recipe import recipe_from
from feint.training.difattack.trainer import AutoencoderTrainer
from feint.training.loop import BaseRecipe, Trainer


def parse(text: str) -> tuple[str, type[Trainer[Any, Any]], BaseRecipe]:
    """The name, trainer and recipe of `NAME[:key=value,...]`."""
    name, settings = split_settings(text)
    match name:
        case "difattack":
            return name, AutoencoderTrainer, recipe_from(settings)
        case "cg-attack":
            recipe = validated(cgattack.Recipe, settings, "train cg-attack")
            return name, cgattack.FlowTrainer, recipe
        case "nrp":
            return name, nrp.PurifierTrainer, validated(nrp.Recipe, settings, "train nrp")
    raise Refusal(f"cannot train '{name}': choose from difattack, cg-attack, nrp")
