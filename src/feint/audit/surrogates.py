"""Surrogates that feint supplies: default hub models, and heads for the user's own classes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from feint.audit.labels import Labelling
from feint.audit.options import Options
from feint.audit.plan import Pictures, Plan
from feint.core.console import note
from feint.core.errors import Refusal
from feint.core.files import fingerprint
from feint.core.rows import is_large
from feint.models.loading import load
from feint.models.model import Model
from feint.models.surrogate import Surrogate
from feint.models.victim import Victim
from feint.training.heads import fit_head

DEFAULTS = (
    "timm:mobilenetv3_small_100.lamb_in1k",
    "timm:resnet18.a1_in1k",
    "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm:efficientnet_b0.ra_in1k",
)
_MOST_IMAGES = 5000, 1000
"""That a head is fitted on: small ones, and large ones."""


def default_surrogates(victims: Sequence[Model], device: torch.device) -> list[Model]:
    """The first three that do not have a victim's own weights."""
    models = (load(text, device) for text in DEFAULTS)
    try:
        return list(
            itertools.islice((m for m in models if not any(map(m.same_weights, victims))), 3)
        )
    except Refusal as refusal:
        raise Refusal(
            f"{refusal}. Name your own with --surrogate, or give --surrogate none"
        ) from None


def read_surrogate_data(source: Any, options: Options, attacked: Pictures) -> Pictures:
    """The labelled images for the heads, less any that the run attacks."""
    pair = isinstance(source, tuple) and len(source) == 2
    whole = options.read(*source) if pair else options.read(source)
    taken = {fingerprint([item.content()]) for item in attacked.chosen.items}
    items = [
        replace(item, target=None)
        for item in whole.items
        if item.label is not None and fingerprint([item.content()]) not in taken
    ]
    if len({item.label for item in items}) < 2:
        raise Refusal(
            "--surrogate-data needs labelled images of at least two classes, "
            "other than those being attacked"
        )
    most = _MOST_IMAGES[is_large(attacked.shape)]
    if len(items) > most:
        items = [items[index * len(items) // most] for index in range(most)]
    size = attacked.shape[1], attacked.shape[2]
    return Pictures(whole, replace(whole, items=items), size, attacked.channels)


def with_heads(
    backbones: Sequence[Surrogate], plan: Plan, victim: Victim, names: Labelling
) -> list[Surrogate]:
    data, device = plan.surrogate_data, plan.device
    assert data is not None
    labelling = Labelling(victim, data.chosen, names=names.names)
    items, images = zip(*data.readable(data.chosen.items), strict=True)
    labels = torch.tensor([labelling.given(item) for item in items], device=device)
    count = victim.count or max(labelling.highest, names.highest) + 1
    note(f"Teaching the surrogates your classes on {len(items)} labelled images.")
    pixels = torch.stack(images).to(device)
    headed = (fit_head(one, pixels, labels, count, plan.options.seed) for one in backbones)
    return [one.facing(None, count, device).widened(victim.width) for one in headed]
