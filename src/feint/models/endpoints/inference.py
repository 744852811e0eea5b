"""The Open Inference Protocol, version 2, with tensors as JSON or as bytes."""

import base64
import math
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel, ValidationError

from feint.core.answers import Answer
from feint.core.errors import Refusal
from feint.models.endpoints.credentials import Credentials
from feint.models.endpoints.link import Message
from feint.models.endpoints.settings import Settings
from feint.models.endpoints.wire import (
    DTYPES,
    JSON,
    Array,
    Misfit,
    as_label,
    as_scores,
    excerpt,
    parse,
    png,
)

_JSON_LENGTH = "Inference-Header-Content-Length"


class _Parameters(BaseModel):
    binary_data_size: int = 0


class _Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: _Parameters | None = None


class _Tensors(BaseModel):
    """A model's metadata, or its reply."""

    inputs: list[_Tensor] | None = None
    outputs: list[_Tensor] | None = None
    versions: list[str] | None = None


class OpenInference:
    def __init__(self, settings: Settings, fetch: Callable[[str], Any]) -> None:
        """`fetch` gives the JSON at a URL, or None if the server has none there."""
        for key in ("body", "upload", "scores", "labels"):
            if getattr(settings, key):
                raise Refusal(f"open-inference has its own {key}: name tensors by input and output")
        model = re.sub(r"(/infer)?/?$", "", settings.url, count=1)
        self.url, self._scale = f"{model}/infer", settings.scale
        try:
            self.metadata = _Tensors.model_validate(fetch(model))
        except ValidationError:
            self.metadata = _Tensors()  # Servers of Python models often have none.
        inputs, outputs = self.metadata.inputs or [], self.metadata.outputs or []
        if len(inputs) > 1 and not settings.input:
            raise Refusal(f"set input to the one that takes the images: {_names(inputs)}")
        declared = _pick(inputs, settings.input, "input", Refusal) if inputs else None
        self._input = declared.name if declared else settings.input or "input-0"
        self._output = _pick(outputs, settings.output, "output", Refusal).name if outputs else None
        self._output = self._output or settings.output
        self.datatype = settings.datatype or (declared.datatype.lower() if declared else "fp32")
        if self.datatype not in (*DTYPES, "bytes"):
            raise Refusal(f"input '{self._input}' is {self.datatype}, which cannot hold an image")

        shape = declared.shape if declared else []
        self._axes = len(shape) or (1 if self.datatype == "bytes" else 4)
        # Triton declares no batch axis for a model that takes one image.
        self._bare = (
            self.datatype != "bytes"
            and self._axes == 3
            and shape[0] > 0
            and (shape[0] in (1, 3) or shape[2] in (1, 3))
        )
        if shape and not self._bare and shape[0] > 1:
            raise Refusal(f"the model takes only batches of {shape[0]}: serve it for 1, or any")
        self.batches = not shape or shape[0] < 0
        self.shape = [] if self.datatype == "bytes" else [1] * self._bare + shape
        """The declared shape of a batch of pixels, if there is one."""

        self._binary = settings.binary
        if self._binary is None and "/v2/models/" in model:
            server = fetch(model.rpartition("/v2/models/")[0] + "/v2")
            extensions = server.get("extensions") if isinstance(server, dict) else None
            self._binary = isinstance(extensions, list) and "binary_tensor_data" in extensions

    def request(self, images: Array, credentials: Credentials) -> Message:
        files = [png(image) for image in images] if self.datatype == "bytes" else []
        shape = [len(files), *[1] * (self._axes - 1)] if files else images.shape[self._bare :]
        tensor: dict[str, Any] = {
            "name": self._input,
            "shape": shape,
            "datatype": self.datatype.upper(),
        }
        body: dict[str, Any] = {"inputs": [tensor]}
        if self._output:
            body["outputs"] = [{"name": self._output}]
        if not self._binary:
            tensor["data"] = [base64.b64encode(file).decode() for file in files] or images.ravel()
            return Message(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY), JSON)
        raw = b"".join(struct.pack("<I", len(file)) + file for file in files) or images.tobytes()
        tensor["parameters"] = {"binary_data_size": len(raw)}
        head = orjson.dumps(body | {"parameters": {"binary_data_output": True}})
        headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(head))}
        return Message(head + raw, headers)

    def answers(self, reply: Message, count: int) -> list[Answer]:
        start = int(reply.headers.get(_JSON_LENGTH, len(reply.content)))
        document = parse(reply.content[:start])
        try:
            outputs = _Tensors.model_validate(document).outputs
        except ValidationError:
            outputs = None
        if not outputs:
            raise Misfit(f"it has no output tensors: {excerpt(document)}")
        tensor = _pick(outputs, self._output, "output", Misfit)
        sizes = [
            output.parameters.binary_data_size if output.parameters else 0 for output in outputs
        ]
        place = outputs.index(tensor)
        if sizes[place]:
            values = _unpack(reply.content[start + sum(sizes[:place]) :][: sizes[place]], tensor)
        else:
            values = np.array(tensor.data, object)
        if values.size != math.prod(tensor.shape) or (count > 1 and tensor.shape[:1] != [count]):
            raise Misfit(f"it has {values.size} values of shape {tensor.shape} for {count} images")
        rows = values.reshape(count, -1).tolist()
        if tensor.datatype == "BYTES" or (len(rows[0]) == 1 and "FP" not in tensor.datatype):
            return [as_label(row) for row in rows]
        return [as_scores(row) / self._scale for row in rows]


def _pick(tensors: list[_Tensor], name: str | None, role: str, error: type[Exception]) -> _Tensor:
    """The named tensor, the only one, or the only one of real numbers."""
    if name:
        found = [tensor for tensor in tensors if tensor.name == name]
    else:
        found = [tensor for tensor in tensors if "FP" in tensor.datatype or len(tensors) == 1]
    if len(found) != 1:
        raise error(f"set {role} to one of the model's: {_names(tensors)}")
    return found[0]


def _names(tensors: list[_Tensor]) -> str:
    return ", ".join(f"{tensor.name!r} {tensor.shape}" for tensor in tensors)


def _unpack(raw: bytes, tensor: _Tensor) -> Array:
    if number := re.fullmatch(r"(F)P(16|32|64)|([IU])I?NT(8|16|32|64)", tensor.datatype):
        kind, bits = filter(None, number.groups())
        return np.frombuffer(raw, f"<{kind.lower()}{int(bits) // 8}")
    if tensor.datatype != "BYTES":
        raise Misfit(f"output '{tensor.name}' is {tensor.datatype}, neither scores nor labels")
    words, start = [], 0
    while start < len(raw):
        end = start + 4 + int.from_bytes(raw[start : start + 4], "little")
        words.append(raw[start + 4 : end].decode())
        start = end
    return np.array(words, object)
