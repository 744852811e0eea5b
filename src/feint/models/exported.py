"""Models exported as a graph: ONNX files, and the `.pt2` files of torch.export."""

import copy
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from feint.core.errors import Refusal
from feint.core.files import fingerprint
from feint.models.model import Model
from feint.models.preprocessing import from_shape

_ONNX_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
Origin = tuple[Any, ...]
"""A loader, and its arguments."""
_TRAINING = "was exported in training mode: call model.eval() before exporting it"


class Feeder:
    """Cuts inputs into batches of the size and type that a graph was exported for."""

    def __init__(self, dtype: torch.dtype, fewest: int, most: int | None) -> None:
        self.dtype, self._fewest, self._most = dtype, fewest, most

    def __call__(self, inputs: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Each batch, and how many of its rows count.

        A short batch is filled with copies of its last image, whose answers are dropped unread,
        so they are no queries. Blank images would shift a range that is quantised per batch.
        """
        inputs = inputs.round().clamp(0, 255) if self.dtype == torch.uint8 else inputs
        for part in inputs.to(self.dtype).split(self._most or len(inputs)):
            copies = [part[-1:]] * (self._fewest - len(part))
            yield (torch.cat([part, *copies]) if copies else part).contiguous(), len(part)


def _input_fields(path: Path, shape: Sequence[object], dtype: torch.dtype) -> dict[str, Any]:
    fields = from_shape(shape)
    unbatched = len(shape) == 3 and 3 in (shape[0], shape[2])
    if unbatched or not (fields or (len(shape) == 4 and not isinstance(shape[1], int))):
        raise Refusal(
            f"{path} takes shape {list(shape)}: export it for a batch of images with 1 or 3 "
            "channels, such as [N, 3, H, W] or [N, H, W, 3]"
        )
    return fields | ({"range": (0, 255)} if dtype == torch.uint8 else {})


class OnnxFunction:
    def __init__(self, session: Any, outputs: list[str], feeder: Feeder, origin: Origin) -> None:
        self._session, self._outputs, self.feeder = session, outputs, feeder
        self._input, self._origin = session.get_inputs()[0].name, origin

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, self._origin

    def __call__(self, inputs: Tensor) -> Any:
        parts = []
        for batch, count in self.feeder(inputs.cpu()):
            results = self._session.run(self._outputs, {self._input: batch.numpy()})
            parts.append([result[:count] for result in results])
        values, *indices = (np.concatenate(column) for column in zip(*parts, strict=True))
        if indices:
            pairs = zip(indices[0].tolist(), values.tolist(), strict=True)
            return [dict(zip(*pair, strict=True)) for pair in pairs]
        if values.dtype == object:
            return values.flatten().tolist()
        return torch.from_numpy(values).flatten(1) if values.ndim > 2 else torch.from_numpy(values)


def _reopen(loader: Callable[..., Model], *arguments: Any) -> Any:
    """Neither a session nor a program can be pickled for a worker, which opens the file again."""
    return loader(*arguments).function


def from_onnx(path: Path, output: str | None, device: torch.device) -> Model:
    import onnx
    import onnxruntime

    graph = onnx.load(path).graph  # With any external data, which the fingerprint must cover.
    if any(a.name == "training_mode" and a.i for node in graph.node for a in node.attribute):
        raise Refusal(f"{path} {_TRAINING}")
    digest = fingerprint(part.SerializeToString() for part in (*graph.node, *graph.initializer))
    del graph

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.log_severity_level = 4  # Errors are raised, and need not be printed as well.
    # Between calls the cores belong to the attack.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    session = onnxruntime.InferenceSession(path, settings, providers)

    first, *others = session.get_inputs()
    if others or first.type not in _ONNX_TYPES:
        takes = ", ".join(f"{one.name} ({one.type})" for one in session.get_inputs())
        raise Refusal(f"{path} takes {takes}: export it with one input, of floats or uint8")
    shape, dtype = first.shape or [None] * 4, _ONNX_TYPES[first.type]
    batch = shape[0] if isinstance(shape[0], int) else None
    chosen = _choose_outputs(path, session.get_outputs(), output)
    names = [one.name for one in chosen]
    return Model(
        OnnxFunction(
            session, names, Feeder(dtype, batch or 1, batch), (from_onnx, path, output, device)
        ),
        classes=_width(chosen[0].shape) if len(chosen) == 1 else None,
        identity=fingerprint([digest, names]),
        **_input_fields(path, shape, dtype),
    )


def _width(shape: Sequence[object]) -> int | None:
    """The class count that a shape of scores shows."""
    return shape[1] if len(shape) == 2 and isinstance(shape[1], int) and shape[1] > 1 else None


def _choose_outputs(path: Path, outputs: Sequence[Any], name: str | None) -> list[Any]:
    """The scores rather than a label or a feature map, with their indices if they are a top k."""
    scores = [one for one in outputs if re.search("float|double", one.type) and len(one.shape) < 3]
    telling = [one for one in scores if re.search("logit|prob|score", one.name.lower())]
    if name:
        chosen = [one for one in outputs if one.name == name]
    else:
        chosen = telling or scores or list(outputs)
    if len(chosen) != 1:
        raise Refusal(
            f"{path} has the outputs {', '.join(one.name for one in outputs)}: "
            f"name the one with the scores, as in {path.name}:{(chosen or outputs)[0].name}"
        )
    (main,) = chosen
    if main not in scores or len(main.shape) != 2 or main.shape[1] == 1:
        return chosen
    whole = [one for one in outputs if one.type.startswith("tensor(int") and len(one.shape) == 2]
    return [main, *(one for one in whole if one.shape[1] != 1)][:2]


class Program(nn.Module):
    """An exported program that behaves as a module does, at any batch size."""

    def __init__(self, graph: nn.Module, feeder: Feeder, origin: Origin) -> None:
        super().__init__()
        self.graph, self.feeder, self._origin = graph, feeder, origin

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, self._origin

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return Program(copy.deepcopy(self.graph, memo), self.feeder, self._origin)

    def train(self, mode: bool = True) -> Self:
        return self  # The mode was fixed by the export, and the graph raises if asked to change.

    def forward(self, inputs: Tensor) -> Any:
        parts = []
        for batch, count in self.feeder(inputs):
            output = self.graph(batch)
            output = output.get("logits", output) if isinstance(output, dict) else output
            parts.append([leaf[:count] for leaf in pytree.tree_leaves(output)])
        leaves = [torch.cat(column) for column in zip(*parts, strict=True)]
        top_k = len(leaves) == 2 and not leaves[1].is_floating_point()
        top_k = top_k and leaves[0].shape == leaves[1].shape
        return torch.return_types.topk(leaves) if top_k else leaves[0]  # type: ignore


def from_pt2(path: Path, device: torch.device) -> Model:
    archive = _without_pickles(path, device)
    program = torch.export.load(archive)
    nodes = {node.name: node for node in program.graph.nodes}
    for node in nodes.values():
        if "aten.batch_norm" in str(node.target) and node.args[5] and node.args[3] is not None:
            raise Refusal(f"{path} {_TRAINING}")
    first, *others = program.graph_signature.user_inputs
    if others:
        raise Refusal(f"{path} takes {len(others) + 1} inputs: export it with the images alone")
    example = nodes[first].meta["val"]
    fewest = most = example.shape[0]
    if not isinstance(most, int):
        limits = program.range_constraints[most.node.expr]
        # Export reports 2 as the least of any free dimension, but 1 works.
        fewest = int(limits.lower) if limits.lower > 2 else 1
        most = int(limits.upper) if limits.upper.is_Integer else None
    feeder = Feeder(example.dtype, fewest, most)
    module = Program(program.module(check_guards=False), feeder, (from_pt2, path, device))
    return Model(
        module,
        identity=fingerprint(
            [program.graph_module.code, *program.state_dict.values(), *program.constants.values()]
        ),
        **_input_fields(path, example.shape, example.dtype),
    )


def _without_pickles(path: Path, device: torch.device) -> io.BytesIO:
    """A copy of the archive with only its graph and raw tensors, all placed on `device`.

    torch.export.load would unpickle example inputs and custom objects, and load compiled code.
    """
    unsafe = Refusal(
        f"{path} holds pickled objects or compiled code, which feint does not run: save a model "
        "of plain tensors with torch.export.save, from a current torch, or export it to ONNX"
    )

    def checked(entry: dict[str, Any]) -> dict[str, Any]:
        payload = str(entry.get("path_name", "weight_"))
        if entry.get("use_pickle") or not payload.startswith(("weight_", "tensor_")):
            raise unsafe
        if entry.keys() == {"type", "index"}:
            return {"type": device.type, "index": device.index}
        return entry

    archive = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(archive, "w") as target:
        members = {name.partition("/")[2]: name for name in source.namelist()}
        described = [
            "models/model.json",
            "data/weights/model_weights_config.json",
            "data/constants/model_constants_config.json",
        ]
        if not set(described) <= set(members):
            raise unsafe
        raw = r"archive_\w+|byteorder|\.data/version|data/(weights/weight|constants/tensor)_\d+"
        for name, member in members.items():
            if name in described:
                content = json.dumps(json.loads(source.read(member), object_hook=checked))
                target.writestr(f"model/{name}", content)
            elif re.fullmatch(raw, name):
                target.writestr(f"model/{name}", source.read(member))
        target.writestr("model/data/sample_inputs/model.pt", b"")
    archive.seek(0)
    return archive
