"""Files from `torch.save`, read without running any code in them."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_saved(path: Path) -> Any:
    """torch will not read its format from before 1.6 safely, and published weights come in it."""
    if zipfile.is_zipfile(path):
        return torch.load(path, map_location="cpu", weights_only=True)
    try:
        return _read_old(io.BytesIO(path.read_bytes()))
    except Exception as error:  # Another sort of file can go wrong in any way.
        raise pickle.UnpicklingError(f"not a whole file from torch.save: {error}") from error


def _read_old(file: io.BytesIO) -> Any:
    """Five pickles, then each storage's length and values."""
    dtypes: dict[str, torch.dtype] = {}
    if _Reader(file, dtypes).load() != _MAGIC:
        raise ValueError("it begins differently")
    _version, _system, content, keys = (_Reader(file, dtypes).load() for _ in range(4))
    storages = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        values = bytearray(file.read(size))
        storages[key] = torch.frombuffer(values, dtype=dtypes[key]) if size else torch.empty(0)
    return _with_tensors(content, storages)


class _View(NamedTuple):
    key: str
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Reader(pickle.Unpickler):
    """Imports nothing and makes no tensor. Objects other than plain data become placeholders."""

    def __init__(self, file: io.BytesIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin-1")
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *fields: _View(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _DTYPES:
                return name
        return type(name, (), dict.fromkeys(("__init__", "__setstate__"), lambda *_: None))

    def persistent_load(self, saved: Any) -> str:
        _, kind, key, *_ = saved
        self._dtypes[key] = _DTYPES[kind]
        return key


def _with_tensors(value: Any, storages: dict[str, Tensor]) -> Any:
    if isinstance(value, _View):
        return storages[value.key].as_strided(value.size, value.stride, value.offset)
    if isinstance(value, dict):
        return {key: _with_tensors(item, storages) for key, item in value.items()}
    return value
