"""Trained weights on disk: one safetensors file, whose header says what made it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from feint.core.errors import Refusal, describe
from feint.core.files import write_whole
from feint.networks.autoencoder import Architecture, Autoencoder
from feint.networks.base import Network

FORMAT = 1


def save(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"feint": json.dumps({"format": FORMAT, **record})}
    write_whole(path, safetensors.torch.save(plain, header))


def read_record(path: Path) -> dict[str, Any]:
    """The kind, architecture, recipe, surrogates and data of a weights file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            record: dict[str, Any] = json.loads((file.metadata() or {})["feint"])
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise Refusal(f"'{path}' is not a file from `feint train` ({describe(error)})") from error
    if record["format"] > FORMAT:
        raise Refusal(f"'{path}' was written by a newer feint: upgrade to read it")
    return {"kind": "difattack"} | record


def is_trained_here(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "feint" in (file.metadata() or {})
    except OSError, safetensors.SafetensorError:
        return False


def load[N: Network](path: Path, kind: type[N], architecture: type[BaseModel]) -> N:
    """A finished network from `feint train`."""
    record = read_record(path)
    if record["kind"] != kind.kind:
        raise Refusal(
            f"'{path}' holds weights for {record['kind']}: run `feint train {kind.kind}` instead"
        )
    if not record["finished"]:
        raise Refusal(f"'{path}' is half trained: run its `feint train` command again to finish")
    return rebuilt(kind, architecture(**record["architecture"]), safetensors.torch.load_file(path))


def rebuilt[N: Network](kind: type[N], architecture: BaseModel, state: Mapping[str, Tensor]) -> N:
    """A network around stored tensors, made without drawing from the global generator."""
    with torch.device("meta"):
        network = kind(architecture)
    network.load_state_dict(state, assign=True)
    return network.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_autoencoder(path: Path) -> Autoencoder:
    return load(path, Autoencoder, Architecture)
