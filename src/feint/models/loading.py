"""From what a user names or passes to a `Model`."""

import importlib.util
import inspect
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from feint.core.classes import imagenet
from feint.core.errors import Refusal, describe
from feint.core.files import fingerprint
from feint.models.model import Model, ModelLike

_FORMS = "timm:NAME, torchvision:NAME, FILE.py:NAME or module:NAME"


def load(model: ModelLike, device: torch.device) -> Model:
    """Models given as text are put on `device`. The caller's own objects stay where they are."""
    if isinstance(model, str):
        model = _from_text(model)
        if isinstance(model.function, nn.Module):
            model.function.to(device)
    elif not isinstance(model, Model):
        if not callable(model):
            raise Refusal(f"a {type(model).__name__} is no model: give a callable, or {_FORMS}")
        model = Model(model)
    function = model.function
    declared = getattr(function, "classes", None)
    usable = isinstance(declared, list | tuple | int)
    return replace(
        model,
        name=model.name or getattr(function, "__name__", type(function).__name__),
        classes=declared if model.classes is None and usable else model.classes,
    )


def _from_text(text: str) -> Model:
    place, _, name = text.rpartition(":")
    if text.startswith(("timm:", "torchvision:")):
        place, _, name = text.partition(":")
    if not place or not name:
        raise Refusal(f"cannot tell what model '{text}' is: write {_FORMS}")
    try:
        if place == "timm":
            return replace(_timm(name), name=text, source=text)
        if place == "torchvision":
            return replace(_torchvision(name), name=text, source=text)
        model = _from_python(place, name)
        return replace(model, name=model.name or text)
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"could not load model '{text}': {describe(error)}") from error


def _timm(name: str) -> Model:
    import timm

    module = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    classes = module.pretrained_cfg.get("label_names") or module.num_classes
    return Model(
        module,
        classes=imagenet().names if classes == 1000 else classes,
        size=(height, width),
        channels=channels,
        mean=config["mean"],
        std=config["std"],
    )


def _torchvision(text: str) -> Model:
    """`resnet18` for its default weights, or `resnet18.IMAGENET1K_V1`."""
    from torchvision import models

    name, _, tag = text.partition(".")
    weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    transform, categories = weights.transforms(), weights.meta["categories"]
    return Model(
        models.get_model(name, weights=weights).eval(),
        classes=imagenet().names if len(categories) == 1000 else categories,
        size=(transform.crop_size[0], transform.crop_size[-1]),
        channels=3,
        mean=transform.mean,
        std=transform.std,
    )


def _from_python(place: str, name: str) -> Model:
    is_file = place.endswith(".py")
    path = Path(place).expanduser().resolve()
    if is_file and not path.is_file():
        raise Refusal(f"model file '{place}' does not exist")
    # As under `python FILE.py` or `python -m module`, neighbouring modules can be imported.
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    namespace = vars(_run_file(path) if is_file else importlib.import_module(place))
    if name not in namespace:
        raise Refusal(
            f"'{place}' defines no '{name}': name a model, or a function that returns one"
        )
    found = namespace[name]
    if not isinstance(found, nn.Module | Model) and _takes_no_arguments(found):
        found = found()
    if not isinstance(found, Model) and not callable(found):
        raise Refusal(f"'{place}:{name}' gave a {type(found).__name__}, which is not a model")
    origin = namespace.get("__file__")
    return replace(
        found if isinstance(found, Model) else Model(found),
        source=f"{path if is_file else place}:{name}",
        code=Path(origin).read_bytes() if origin else b"",
    )


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def _run_file(path: Path) -> ModuleType:
    name = f"feint_model_{fingerprint([path])}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
