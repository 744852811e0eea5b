"""CUDA graphs. On a small batch a GPU mostly waits for Python, and a replay needs none."""

import functools
import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST = 200
"""Graphs to keep. Each holds its inputs and its output."""


@functools.cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copied to the device once, since every such copy waits for it and none can be captured."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


class Graphs:
    """Calls a function, on a GPU by replaying its kernels.

    The function must read only its arguments and constants, and treat each row by itself. Its
    tensors have one row for each image, and the first is the images. Other arguments are hashed.
    """

    def __init__(self) -> None:
        self._graphs: dict[object, _Graph | None] = {}
        self._room = _MOST

    def __call__(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if not tensors[0].is_cuda:
            return function(*arguments)
        rows = _padded(tensors[0])
        kinds = ((v.shape[1:], v.dtype) if isinstance(v, Tensor) else v for v in arguments)
        key = (function, rows, *kinds)
        with torch.cuda.device(tensors[0].device):
            if key not in self._graphs and len(self._graphs) < self._room:
                self._capture(key, function, arguments, rows)
            graph = self._graphs.get(key)
            return graph(tensors) if graph else function(*arguments)

    def _capture(
        self, key: object, function: Callable[..., Tensor], arguments: Sequence[Any], rows: int
    ) -> None:
        earlier = next(filter(None, self._graphs.values()), None)
        try:
            self._graphs[key] = _Graph(function, arguments, rows, earlier)
        except torch.OutOfMemoryError:
            self._graphs, self._room = {}, 0
        except RuntimeError:
            self._graphs[key] = None


class _Graph:
    def __init__(
        self,
        function: Callable[..., Tensor],
        arguments: Sequence[Any],
        rows: int,
        earlier: _Graph | None,
    ) -> None:
        own = [
            v[torch.arange(rows, device=v.device) % len(v)] if isinstance(v, Tensor) else v
            for v in arguments
        ]
        self._inputs = [value for value in own if isinstance(value, Tensor)]
        self.graph = torch.cuda.CUDAGraph()
        stream, collecting = _stream(self._inputs[0].device), gc.isenabled()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
            try:
                expected = _rehearse(function, own).float()
                gc.disable()  # Freeing some older graph would spoil this capture.
                # Outputs are copied out at once, so all graphs can work in the same memory.
                self.graph.capture_begin(earlier.graph.pool() if earlier else None, "thread_local")
                try:
                    self._output = function(*own)
                finally:
                    self.graph.capture_end()
            finally:
                stream.synchronize()
                if collecting:
                    gc.enable()
        # A wrong gradient would only weaken an attack, and so would go unseen.
        if not (self(self._inputs) - expected).norm() <= 0.1 * expected.norm():
            raise RuntimeError("the graph does not give the function's result")

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        count = len(tensors[0])
        for slot, tensor in zip(self._inputs, tensors, strict=True):
            slot[:count] = tensor
        self.graph.replay()
        return self._output[:count].clone()


def _rehearse(function: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
    """Libraries set themselves up in a first call. A second raises if it waits for the GPU."""
    function(*arguments)
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return function(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode(before)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _padded(images: Tensor) -> int:
    """One of a few batch sizes, so that a shrinking cohort keeps its graph for a while."""
    count, few = len(images), min(128, 2_500_000 // images[0].numel())
    step = max(1, few, 2 ** (count - 1).bit_length() // 4)
    return -(-count // step) * step
