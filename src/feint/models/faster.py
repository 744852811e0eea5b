"""A faster way to run a victim module, found once a run is long enough to repay it."""

import contextlib
import copy
import functools
import io
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from feint.core.console import note
from feint.core.graphs import Graphs
from feint.models.precision import GPU_ROUNDING
from feint.models.reader import logits_of

Function = Callable[[Tensor], Any]

_SPOT_CHECK = 128
"""One call in so many goes to the module itself, and the copy must agree."""
_TRIALS = 3
"""How many times a new copy is run on a batch, to check and to time it."""
_LARGEST = 400_000_000
"""Parameters. An ONNX graph holds 2 GB."""


class Faster:
    """Calls the module until that has cost about what a copy would, and then tries one.

    The copy runs in ONNX Runtime on a CPU, and as a captured graph on a GPU.
    Trials use the batches that the run sends anyway, and only private copies do extra work.
    """

    def __init__(
        self, module: nn.Module, untouched: Function, laid_out: Function, on_cpu: bool
    ) -> None:
        self._module, self._untouched, self._laid_out = module, untouched, laid_out
        size = sum(parameter.numel() for parameter in module.parameters())
        # Hooks are there to see or change every call, and a trace would run them once.
        hooked = any(m._forward_hooks or m._forward_pre_hooks for m in module.modules())
        # Seconds that a copy takes to make. A process's first one pays for the imports too.
        cost = 0.15 + size * 2e-8 + 0.3 * ("onnx" not in sys.modules) if on_cpu else 0.02
        self._patience = torch.inf if hooked or size > _LARGEST else cost
        self._copy: Function | None = None
        self._shape, self._calls, self._chunk = torch.Size(), 0, 1 << 30

    def __call__(self, inputs: Tensor) -> Any:
        self._calls += 1
        usable = self._copy if inputs.shape[1:] == self._shape else None
        if usable and self._calls % _SPOT_CHECK:
            return _in_chunks(usable, self._chunk, inputs)
        output, seconds = _timed(self._untouched, inputs)
        self._patience -= seconds
        if usable and not _agree(usable(inputs), output):
            self._copy = None
            note("A faster copy of the model came to disagree with it, and is no longer used.")
        elif self._patience + _TRIALS * seconds < 0:
            self._patience = torch.inf
            # Exporters and runtimes fail in many ways, and the module itself is always an answer.
            with contextlib.suppress(Exception):
                self._try_copy(inputs, output, seconds)
        return output

    def _try_copy(self, inputs: Tensor, expected: Any, seconds: float) -> None:
        private = _private(
            self._module, inputs[:1] if inputs.is_cpu else self._laid_out(inputs[:1])
        )
        candidate = (
            _exported(private, inputs[:1]) if inputs.is_cpu else _replayed(private, self._laid_out)
        )
        if not _agree(candidate(inputs), expected):
            return
        doubled = candidate(inputs[:1].expand(2, *inputs.shape[1:]))
        if not _agree(doubled, logits_of(expected, len(inputs))[:1].expand(2, -1)):
            return
        if inputs.is_cuda:
            self._copy, self._shape = candidate, inputs.shape[1:]
            return
        # Smaller batches can stay in the cache.
        chunks = [1 << 30, len(inputs) // 4] if len(inputs) >= 4 else [1 << 30]
        times = [_timed(functools.partial(_in_chunks, candidate, n), inputs)[1] for n in chunks]
        if min(times) < seconds:
            self._copy, self._shape = candidate, inputs.shape[1:]
            self._chunk = chunks[min(times) < 0.93 * times[0]]


class _Logits(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: Tensor) -> Tensor:
        return logits_of(self.module(inputs), inputs.shape[0])


def _private(module: nn.Module, example: Tensor) -> nn.Module:
    """A copy that gives logits. Raises unless a trace can hold all that the module does."""
    private = _Logits(copy.deepcopy(module)).eval().requires_grad_(False)
    before = _state(private)
    with torch.no_grad(), _NoBranches():
        private(example.clone())
    if _state(private) != before:
        raise ValueError("the module keeps state between calls")
    return private


def _replayed(private: nn.Module, laid_out: Function) -> Function:
    return functools.partial(Graphs(), torch.no_grad()(lambda x: private(laid_out(x))))


def _exported(private: nn.Module, example: Tensor) -> Function:
    import onnxruntime

    graph = io.BytesIO()
    # Where an export fails, torch would print the whole graph among the results.
    torch._C._jit_set_onnx_log_enabled(False)
    quiet = mock.patch("torch._C._jit_set_onnx_log_enabled")
    with quiet, warnings.catch_warnings(action="ignore"), torch.no_grad():
        # The tracing exporter takes a tenth of a second, where the newer one takes several.
        torch.onnx.export(
            private,
            (example.clone(),),
            graph,  # type: ignore[arg-type]
            dynamo=False,
            input_names=["inputs"],
            dynamic_axes={"inputs": {0: "batch"}},
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph.getvalue(), options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"inputs": x.contiguous().numpy()})[0])


class _NoBranches(torch.overrides.TorchFunctionMode):
    """Refuses a tensor's values to Python, whose decisions a trace would freeze."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        reads = ("__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist")
        if getattr(function, "__name__", "") in (*reads, "numpy", "equal", "allclose"):
            raise ValueError("the module looks at values")
        return function(*args, **(kwargs or {}))


def _state(module: nn.Module) -> list[object]:
    values = (value for part in module.modules() for value in vars(part).values())
    plain = [
        len(v) if isinstance(v, list) else v for v in values if isinstance(v, int | float | list)
    ]
    return [*plain, *(buffer._version for buffer in module.buffers())]


def _agree(found: Tensor, output: Any) -> bool:
    expected = logits_of(output, len(found))
    if not isinstance(expected, Tensor) or found.shape != expected.shape:
        return False
    slack = 2e-5 if found.is_cpu else GPU_ROUNDING
    return torch.allclose(found, expected, 1e-4, slack * float(expected.abs().max()))


def _in_chunks(function: Function, size: int, inputs: Tensor) -> Tensor:
    if len(inputs) <= size:
        return function(inputs)
    return torch.cat([function(part) for part in inputs.split(size)])


def _timed(function: Function, inputs: Tensor) -> tuple[Any, float]:
    clock = time.perf_counter()
    return function(inputs), time.perf_counter() - clock
