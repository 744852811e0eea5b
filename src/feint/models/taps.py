"""Reading a network's inner feature maps, whatever its architecture."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class _Enough(Exception):
    """Ends a forward pass once the wanted maps exist."""


def find_taps(network: nn.Module, run: Callable[[], object]) -> list[nn.Module]:
    """The last layer at each resolution, and a few along a transformer, in the order they run."""
    calls: list[tuple[nn.Module, torch.Size]] = []

    def record(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            calls.append((module, output.shape))

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(record))
        run()
    uses = Counter(module for module, _ in calls)
    once = [(module, shape) for module, shape in calls if uses[module] == 1]
    maps = {shape[2:]: module for module, shape in once if len(shape) == 4 and shape[2] > 1}
    tokens = [module for module, shape in once if len(shape) == 3]
    chosen = {*maps.values(), *tokens[:: -max(1, len(tokens) // 4)][:4]}
    return [module for module, _ in once if module in chosen]


def read_taps(taps: Sequence[nn.Module], run: Callable[[], object]) -> list[Tensor]:
    """Float32 [N, C, H, W] maps. Tokens come as one column, and later layers are not run."""
    maps: list[Tensor] = []

    def record(module: nn.Module, _: object, output: Tensor) -> None:
        output = output.to(torch.float32, copy=True)  # The next layer may work in place.
        maps.append(output if output.dim() == 4 else output.mT[..., None])
        if module is taps[-1]:
            raise _Enough

    with contextlib.ExitStack() as hooks, contextlib.suppress(_Enough):
        for module in taps:
            hooks.enter_context(module.register_forward_hook(record))
        run()
    return maps
