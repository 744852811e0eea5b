"""`feint.train`."""

import functools
import itertools
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from feint.audit.options import Inputs, choose_device, load_all, own_torch_state
from feint.audit.plan import Pictures
from feint.core.draws import key_of
from feint.core.errors import Refusal, describe, validated
from feint.core.files import differences
from feint.core.rows import is_large
from feint.core.threat import Threat
from feint.models.surrogate import Surrogate
from feint.networks.weights import read_record
from feint.training.loop import Course
from feint.training.registry import parse


class TrainingOptions(Inputs):
    minutes: PositiveFloat | None = None
    epochs: PositiveFloat | None = None


@own_torch_state()
def train(what: str, images: Any, *, out: str | Path, **options: Any) -> dict[str, Any]:
    """Train a network on each `surrogate`, and return the weights file's record.

    `what` is "difattack", "cg-attack" or "nrp", with ":key=value,..." for another recipe. Training
    ends after `minutes` or `epochs`, whichever comes first, and by default after five minutes. The
    same call resumes it. Labels are not used.
    """
    name, kind, recipe = parse(what)
    given, out = validated(TrainingOptions, options, "train"), Path(out)
    threat, device = Threat.parse(given.eps, given.norm), choose_device(given.device)
    if not given.surrogate or not threat.eps:
        raise Refusal("training needs at least one --surrogate, and an eps above 0")
    whole = given.read(images)
    chosen, models = whole.cut(given.skip, given.limit), load_all(given.surrogate, device)
    pictures = Pictures(whole, chosen, *given.geometry(models, chosen))
    batch = given.batch_size or recipe.batch[is_large(pictures.shape)]
    minutes = given.minutes or (None if given.epochs else 5.0)
    settings = {
        "recipe": recipe.model_dump() | {"batch": batch},
        "eps": threat.eps,
        "norm": threat.norm,
        "seed": given.seed,
        "minutes": minutes,
        "epochs": given.epochs,
        "shape": pictures.shape,
        "images": chosen.record(),
        "surrogates": [model.record() for model in models],
    }
    if out.exists() and _finished(out, name, json.loads(json.dumps(settings))):
        return read_record(out)

    surrogates = [Surrogate(model, pictures.shape, device) for model in models]
    batches = _batches(pictures, batch, given.seed, device)
    trainer = kind(Course(batches, surrogates, threat, given.seed), recipe)
    if out.exists():
        trainer.resume(out)
    steps = (given.epochs or math.inf) * len(chosen.items) / batch * recipe.steps_a_batch
    try:
        trainer.run(out, settings, steps, 60 * (minutes or math.inf))
    except OSError as error:
        raise Refusal(f"cannot write '{out}': {describe(error)}") from error
    return read_record(out)


def _finished(out: Path, name: str, settings: dict[str, Any]) -> bool:
    try:
        record = read_record(out)
    except Refusal as refusal:
        raise Refusal(f"{refusal}. It will not be overwritten: choose another --out") from None
    if record["kind"] != name:
        raise Refusal(f"'{out}' holds weights for {record['kind']}: choose another --out")
    if changed := differences(record["settings"], settings):
        raise Refusal(
            f"'{out}' holds another training ({'; '.join(changed)}): choose another --out"
        )
    return record["finished"]


def _batches(
    pictures: Pictures, size: int, seed: int, device: torch.device
) -> Callable[[int], Tensor]:
    """Batches by number, from a new shuffle each epoch. Unreadable images are passed over."""
    items, (_, height, width) = pictures.chosen.items, pictures.shape

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> list[int]:
        return random.Random(key_of(seed, epoch)).sample(range(len(items)), len(items))

    def batch(number: int) -> Tensor:
        places = (divmod(place, len(items)) for place in itertools.count(number * size))
        stream = pictures.readable((items[order(e)[i]] for e, i in places), (height, width))
        return torch.stack([pixels for _, pixels in itertools.islice(stream, size)]).to(device)

    return batch
