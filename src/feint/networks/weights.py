"""Trained weights on disk: one safetensors file, whose header says what made it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from feint.core.errors import Refusal, describe
from feint.core.files import write_whole
from feint.networks.autoencoder import Architecture, Autoencoder

FORMAT = 1


def save(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"feint": json.dumps({"format": FORMAT, **record})}
    write_whole(path, safetensors.torch.save(plain, header))


def read_record(path: Path) -> dict[str, Any]:
    """The architecture, recipe, surrogates and data of a weights file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            record: dict[str, Any] = json.loads((file.metadata() or {})["feint"])
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise Refusal(f"'{path}' is not a file from `feint train` ({describe(error)})") from error
    if record["format"] > FORMAT:
        raise Refusal(f"'{path}' was written by a newer feint: upgrade to read it")
    return record


def load_autoencoder(path: Path) -> Autoencoder:
    record = read_record(path)
    if not record["finished"]:
        raise Refusal(f"'{path}' is half trained: run its `feint train` command again to finish")
    with torch.device("meta"):
        network = Autoencoder(Architecture(**record["architecture"]))
    network.load_state_dict(safetensors.torch.load_file(path), assign=True)
    return network.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
