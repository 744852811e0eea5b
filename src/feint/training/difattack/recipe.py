"""How DifAttack's autoencoder is trained."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from feint.core.errors import Refusal, validated
from feint.training.loop import BaseRecipe


class Recipe(BaseRecipe):
    """The defaults are the `fast` preset."""

    width: PositiveInt = 16
    """Channels of the first level. Each level doubles them."""
    df: bool = True
    """False gives the paper's ablation without the decouple-fusion module."""
    cancel: bool = True
    """Use v + G(a, v) - G(v, v) for G(a, v), so that no radius goes on reconstruction error."""
    pairs: Literal["pgd", "mi-fgsm", "both"] = "pgd"
    pair_steps: PositiveInt = 10
    reuse: PositiveInt = 8
    """Training steps for each batch of new pairs. The other steps draw from recent pairs."""
    image_loss: Literal["mse", "norm"] = "mse"
    image_weight: PositiveFloat = 30.0
    reconstruction_weight: NonNegativeFloat = 1.0
    """λ of Eq. 6."""
    kappa: NonNegativeFloat = 5.0
    bounded: bool = True
    """Squash the swapped images into the ball before the surrogates judge them."""
    all_surrogates: bool = False
    """Judge each batch on every surrogate, rather than on one in turn."""

    @property
    def steps_a_batch(self) -> int:
        return self.reuse


_RELEASE: dict[str, Any] = {
    "width": 32,
    "cancel": False,
    "pair_steps": 30,
    "reuse": 1,
    "image_weight": 1.0,
    "bounded": False,
    "all_surrogates": True,
    "anneal": False,
    "batch": (128, 32),
}
_PRESETS = {"fast": {}, "paper": _RELEASE | {"image_loss": "norm"}, "release": _RELEASE}


def recipe_from(settings: dict[str, Any]) -> Recipe:
    """A preset, with any of its values replaced."""
    changes = {key: value for key, value in settings.items() if key != "preset"}
    preset = settings.get("preset", "fast")
    if preset not in _PRESETS:
        raise Refusal(f"unknown preset '{preset}': choose from {', '.join(_PRESETS)}")
    return validated(Recipe, _PRESETS[preset] | changes, "train difattack")
