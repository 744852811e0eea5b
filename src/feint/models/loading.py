"""From what a user names or passes to a `Model`."""

import importlib.util
import json
import os
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from feint.core.errors import Halt, Refusal, describe, validated
from feint.core.files import fingerprint
from feint.core.settings import split_settings
from feint.core.text import read_text
from feint.models.endpoints import is_endpoint
from feint.models.exported import from_onnx, from_pt2
from feint.models.functions import declared, predictor, signature
from feint.models.libraries import from_timm, from_torchvision, from_transformers
from feint.models.model import Model, ModelLike
from feint.models.preprocessing import Sides

_FORMS = (
    "timm:NAME, hf:NAME, torchvision:NAME, FILE.onnx, FILE.pt2, FILE.py:NAME, module:NAME, "
    "a saved model's folder, or an endpoint's URL or TOML file"
)
_ARCHITECTURES = {"timm": from_timm, "torchvision": from_torchvision}
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")


class _Trained(BaseModel):
    """What may follow the name of an architecture."""

    model_config = ConfigDict(extra="forbid")

    checkpoint: Path
    size: Sides = None


def load(model: ModelLike | Path, device: torch.device) -> Model:
    """Models given as text are put on `device`. The caller's own objects stay where they are."""
    if isinstance(model, str | Path):
        model = _from_text(str(model), device)
        if isinstance(model.function, nn.Module):
            model.function.to(device)
    elif not isinstance(model, Model):
        model = Model(model)
    given, function = model.function, predictor(model.function)
    if not callable(function):
        raise Refusal(f"a {type(function).__name__} is no model: give a callable, or {_FORMS}")
    if isinstance(function, type) and issubclass(function, nn.Module):
        raise Refusal(f"{function.__name__} is a class: give an instance of it, with its weights")
    fields = declared(function)
    if isinstance(classes := getattr(function, "classes", None), list | tuple | int):
        fields["classes"] = classes or None
    return replace(
        model,
        function=function,
        name=model.name or getattr(given, "__name__", type(given).__name__),
        **{key: value for key, value in fields.items() if getattr(model, key) is None},
    )


def _from_text(text: str, device: torch.device) -> Model:
    if is_endpoint(text):
        raise Refusal("an endpoint can only be a victim: a surrogate must run here, in torch")
    try:
        model = _find(text, device)
    except Refusal, Halt:
        raise
    except SystemExit as error:
        raise Refusal(
            f"model '{text}' ended the program while it was loaded{_line(error, text)}: put its "
            "script, such as argument parsing, under `if __name__ == '__main__':`"
        ) from None
    except Exception as error:
        place = _line(error, text)
        raise Refusal(f"could not load model '{text}'{place}: {describe(error)}") from error
    return replace(model, name=model.name or text)


def _line(error: BaseException, text: str) -> str:
    """Where in the user's own file an error arose, if it did."""
    path = os.path.realpath(Path(text.rpartition(":")[0]).expanduser())
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == path]
    return f" (line {lines[-1]})" if lines else ""


def _find(text: str, device: torch.device) -> Model:
    library, _, name = text.partition(":")
    if library in ("hf", "timm") and (Path(name).expanduser() / "config.json").is_file():
        return _from_folder(Path(name).expanduser().resolve())
    if library == "hf" and name:
        return replace(from_transformers(name), source=text)
    if library in _ARCHITECTURES and name:
        return _from_library(library, name)
    if found := re.fullmatch(r"(.*\.(?:onnx|pt2))(?::(.+))?", text, re.I):
        path = Path(found[1]).expanduser().absolute()
        if not path.is_file():
            raise Refusal(f"model file '{found[1]}' does not exist")
        onnx = path.suffix.lower() == ".onnx"
        model = from_onnx(path, found[2], device) if onnx else from_pt2(path, device)
        return replace(model, source=f"{path}{text[found.end(1) :]}")
    if (folder := Path(text).expanduser()).is_dir():
        return _from_folder(folder.resolve())
    if text.lower().endswith(_WEIGHTS):
        raise Refusal(
            f"'{text}' is not opened as a model, since that could run pickled code: write "
            f"timm:ARCHITECTURE --checkpoint {text}, or load it in a FILE.py"
        )
    if text.lower().endswith((".h5", ".keras", ".tflite", ".pb", ".pkl", ".joblib")):
        raise Refusal(f"feint does not open '{text}': export it to ONNX, or load it in a FILE.py")
    if text.endswith(".py"):
        raise Refusal(f"name the model in '{text}', or the function that builds it: {text}:NAME")
    place, _, name = text.rpartition(":")
    if not place or not name:
        raise Refusal(f"cannot tell what model '{text}' is: write {_FORMS}")
    return _from_python(place, name)


def _from_library(library: str, text: str) -> Model:
    """`NAME`, or `ARCHITECTURE:checkpoint=FILE[,size=SIDE]`."""
    if "=" not in text:
        return replace(_ARCHITECTURES[library](text), source=f"{library}:{text}")
    name, settings = split_settings(text)
    trained = validated(_Trained, settings, f"{library}:{name}")
    path = trained.checkpoint.expanduser().absolute()
    size = ",size={}x{}".format(*trained.size) if trained.size else ""
    model = _ARCHITECTURES[library](name, path, trained.size)
    return replace(model, source=f"{library}:{name}:checkpoint={path}{size}")


def _from_folder(folder: Path) -> Model:
    if not (folder / "config.json").is_file():
        raise Refusal(
            f"folder '{folder}' has no config.json, so neither timm nor transformers saved it. "
            f"A model is {_FORMS}"
        )
    config = json.loads(read_text(folder / "config.json"))
    of_timm = "architecture" in config and "model_type" not in config
    model = from_timm(f"local-dir:{folder}") if of_timm else from_transformers(str(folder))
    return replace(model, source=str(folder))


def python_namespace(place: str) -> dict[str, Any]:
    """What `FILE.py` or a module defines."""
    is_file = place.endswith(".py")
    path = Path(place).expanduser().resolve()
    if is_file and not path.is_file():
        raise Refusal(f"file '{place}' does not exist")
    # As under `python FILE.py` or `python -m module`, neighbouring modules can be imported.
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    return vars(_run_file(path) if is_file else importlib.import_module(place))


def _from_python(place: str, name: str) -> Model:
    namespace = python_namespace(place)
    if name not in namespace:
        raise Refusal(
            f"'{place}' defines no '{name}': name a model, or a function that returns one"
        )
    found = namespace[name]
    is_model = isinstance(found, nn.Module | Model) or (
        hasattr(found, "predict") and not isinstance(found, type)
    )
    if not is_model and _takes_no_arguments(found):
        found = found()
    if not isinstance(found, Model) and not callable(predictor(found)):
        raise Refusal(f"'{place}:{name}' is of type {type(found).__name__}, which is not a model")
    origin = namespace.get("__file__")
    return replace(
        found if isinstance(found, Model) else Model(found),
        source=f"{origin if place.endswith('.py') else place}:{name}",
        given=None,
        code=Path(origin).read_bytes() if origin else b"",
    )


def _takes_no_arguments(function: Any) -> bool:
    try:
        signature(function).bind()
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
