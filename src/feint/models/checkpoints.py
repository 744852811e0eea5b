"""A user's own weights, out of whatever their training loop saved. No pickled code runs."""

import argparse
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from feint.core.console import note
from feint.core.errors import Refusal
from feint.core.pickles import read_saved

_WRAPPERS = (
    "state_dict_ema",
    "model_ema",
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
)
"""Where training scripts put the weights. Averaged ones come first, as in timm."""
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(
        (np.int64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar")
        for core in ("core", "_core")
    ),
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int64")),
]
"""What scripts save beside the weights: their arguments, and a best score as a NumPy number."""
_ODD_COUNT = 13
"""A class count that no other layer has as its width."""

Weights = dict[str, Tensor]


def restore(path: Path, build: Callable[[int, int], nn.Module]) -> tuple[nn.Module, dict[str, Any]]:
    """The network with the file's weights, and the fields of `Model` that the file shows.

    `build` makes the architecture for a number of classes and of channels.
    """
    blank = build(_ODD_COUNT, 3).state_dict()
    weights, rest = _split(_read(path), blank, path)
    head = [key for key, value in blank.items() if value.shape[:1] == (_ODD_COUNT,)][-1]
    stems = [key for key, value in blank.items() if value.dim() == 4 and value.shape[1] == 3]
    classes, channels = len(weights[head]), weights[stems[0]].shape[1] if stems else 3
    network = build(classes, channels)
    wanted = network.state_dict()
    for key, value in weights.items():
        if key not in wanted or value.shape != wanted[key].shape:
            takes = f"takes {list(wanted[key].shape)}" if key in wanted else "has no such tensor"
            raise Refusal(
                f"{path} has '{key}' of shape {list(value.shape)}, but the architecture {takes}: "
                "name the one that was trained, with its --size, or build it in a FILE.py"
            )
    network.load_state_dict(wanted | weights)

    fields: dict[str, Any] = {"classes": classes, "channels": channels}
    for key in sorted(rest):
        if found := re.search(r"(?:^|\.)(?:new_)?(mean|std)$", key):
            fields[found[1]] = rest.pop(key)
    if unused := [key for key in rest if not key.startswith("module.attacker.")]:
        note(f"{path} holds {len(unused)} tensors outside the network, such as '{unused[0]}'.")
    return network.eval(), fields


def _read(path: Path) -> Weights:
    if not path.is_file():
        raise Refusal(f"checkpoint '{path}' does not exist")
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            found = read_saved(path)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise Refusal(
            f"{path} is not plain weights{f' (it needs {culprit[1]})' if culprit else ''}, and "
            "feint runs no pickled code: save them with torch.save(model.state_dict(), FILE)"
        ) from None
    while isinstance(found, Mapping):
        inner = (found[key] for key in _WRAPPERS if isinstance(found.get(key), Mapping))
        if (wrapped := next(inner, None)) is None:
            tensors = {str(key): v for key, v in found.items() if isinstance(v, Tensor)}
            if len(tensors) > len(found) / 2:
                return {key.replace("_orig_mod.", ""): value for key, value in tensors.items()}
            break
        found = wrapped
    holds = ", ".join(map(str, found)) if isinstance(found, Mapping) else type(found).__name__
    raise Refusal(f"{path} holds {holds[:200]}: save the state dict alone, or as 'state_dict'")


def _split(saved: Weights, blank: Mapping[str, Tensor], path: Path) -> tuple[Weights, Weights]:
    """The tensors under the shortest prefix that has all of the network's, and the others."""
    needed = [key for key in blank if not key.endswith("num_batches_tracked")]
    prefixes = [key.removesuffix(needed[0]) for key in saved if key.endswith(needed[0])] or [""]
    missing = {p: [key for key in needed if p + key not in saved] for p in prefixes}
    prefix = min(prefixes, key=lambda p: (len(missing[p]), len(p)))
    if missing[prefix]:
        raise Refusal(
            f"{path} lacks {len(missing[prefix])} of the architecture's tensors, such as "
            f"'{missing[prefix][0]}' (its own begin with '{next(iter(saved), '')}'): "
            "name the architecture that was trained, or build it in a FILE.py"
        )
    inside = {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)}
    return inside, {key: saved[key] for key in saved if not key.startswith(prefix)}
