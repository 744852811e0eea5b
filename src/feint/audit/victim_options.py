"""The options that say what a victim takes and returns, and `feint.load`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field
from torch import nn

from feint.core.answers import Remote
from feint.core.classes import class_list
from feint.core.console import note
from feint.core.errors import Refusal, validated
from feint.core.settings import split_settings
from feint.models import loading
from feint.models.endpoints import is_endpoint, open_endpoint
from feint.models.functions import OnArrays
from feint.models.model import Model, ModelLike
from feint.models.preprocessing import Preprocessing


def _settings(value: Any) -> Any:
    """A mapping, `key=value,...`, or several such texts."""
    if isinstance(value, list | tuple):
        value = ",".join(value)
    return split_settings(f"endpoint:{value}")[1] if isinstance(value, str) else value or {}


class VictimOptions(Preprocessing):
    """Each applies to every victim of a run, and overrides what the model declares."""

    classes: Annotated[tuple[str, ...] | int | None, BeforeValidator(class_list)] = None
    numpy: bool | None = None
    checkpoint: Path | None = None
    endpoint: Annotated[dict[str, Any], BeforeValidator(_settings)] = Field(default_factory=dict)

    def victim(self, model: ModelLike | Path, device: torch.device) -> Model:
        """A run's `size` and `channels` are its images', which a model converts to its own."""
        fields = {k: v for k, v in self.given().items() if k not in ("size", "channels")}
        return self._fitted(model, device, fields)

    def _fitted(
        self, model: ModelLike | Path, device: torch.device, fields: dict[str, Any]
    ) -> Model:
        model = str(model) if isinstance(model, Path) else model
        if self.checkpoint and not str(model).startswith(("timm:", "torchvision:")):
            raise Refusal("--checkpoint goes with timm:ARCHITECTURE or torchvision:ARCHITECTURE")
        own = {key: getattr(self, key) for key in ("classes", "numpy")}
        own = {key: value for key, value in own.items() if value is not None}
        given = fields | own
        if is_endpoint(model):
            found = replace(open_endpoint(str(model), self.endpoint | fields), **own)
            given |= {"endpoint": self.endpoint} if self.endpoint else {}
        else:
            found = _callable(replace(self._local(model, device), **given))
            if self.endpoint:
                note(f"{found.name} is no endpoint, so --endpoint does not apply to it.")
        return replace(found, given={**(found.given or {}), **given} or None)

    def _local(self, model: ModelLike, device: torch.device) -> Model:
        if not isinstance(model, str) or not (self.checkpoint or ":checkpoint=" in model):
            return loading.load(model, device)
        # Unlike published weights, a checkpoint does not say what size it was trained at.
        text = f"{model}:checkpoint={self.checkpoint}" if self.checkpoint else model
        if self.size and ",size=" not in text:
            text += ",size={}x{}".format(*self.size)
        return replace(loading.load(text, device), name=model)


def _callable(model: Model) -> Model:
    """The model with a function that tensors can be given to."""
    function = model.function
    feeder = getattr(function, "feeder", None)
    if getattr(feeder, "dtype", None) == torch.uint8 and (
        model.mean or model.std or model.range != (0, 255)
    ):
        raise Refusal(
            f"{model.name} takes uint8 pixels, so it normalises them itself: "
            "leave out --mean, --std and --range"
        )
    if isinstance(function, OnArrays):
        function = function.function
    if feeder or isinstance(function, nn.Module | Remote):
        return model
    return replace(
        model, function=function if model.numpy is False else OnArrays(function, model.numpy)
    )


def load(model: ModelLike | Path, *, device: Any = "cpu", **options: Any) -> Model:
    """A model with options of its own, for use as one of several victims or as a surrogate.

    `model` is anything that `feint.attack` takes. The options are `size`, `channels`, `mean`,
    `std`, `range`, `layout`, `channel_order`, `outputs`, `classes`, `numpy`, `checkpoint` and
    `endpoint`.
    """
    settings = validated(VictimOptions, options, "load")
    with torch.random.fork_rng([]):
        return settings._fitted(model, torch.device(device), settings.given())


def reload(record: Mapping[str, Any], device: torch.device) -> Model:
    """The model of a `Model.record()`, with its options, as it is found now."""
    if record["source"] is None:
        raise Refusal(f"{record['name']} was passed as a Python object: give the model again")
    model = load(record["source"], device=device, **record.get("given") or {})
    return replace(model, name=record["name"])
