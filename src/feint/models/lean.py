"""A surrogate's private copy, rewritten for the gradient of its input alone."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


def fold_norms(network: nn.Module, run: Callable[[], Tensor]) -> Tensor:
    """Fold each batch normalisation into the convolution that feeds it, or else make it affine.

    Returns what `run` gave before. The caller must compare, since something else may read that
    convolution too.
    """
    producers: dict[int, tuple[nn.Conv2d, Tensor]] = {}
    pairs, uses = [], Counter[nn.Module]()

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        uses[module] += 1
        if isinstance(module, nn.Conv2d):
            producers[id(output)] = module, output  # Held, so that the id is not used again.
        elif id(inputs[0]) in producers and not inputs[0]._version:
            pairs.append((producers[id(inputs[0])][0], module))

    with contextlib.ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_hook(record))
        before = run()
    uses.update(conv for conv, _ in pairs)
    feeding = {norm: conv for conv, norm in pairs if uses[conv] == 2 and uses[norm] == 1}
    for norm in uses:
        if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None:
            _fold(norm, feeding.get(norm))
    return before


def _fold(norm: Any, conv: nn.Conv2d | None) -> None:
    act = getattr(norm, "act", nn.Identity()).forward  # timm's normalisations hold theirs.
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    if conv:
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        norm.forward = act
    elif type(norm) is nn.BatchNorm2d or hasattr(norm, "act"):
        # Unlike the normalisation's, this backward pass does not read the input again.
        ones = torch.ones_like(norm.running_mean)[:, None]
        scale, shift = (v.view(-1, 1, 1) for v in fuse_conv_bn_weights(ones, None, *statistics))
        norm.forward = lambda x: act((x * scale.to(x.dtype)).add_(shift))


def streamline(network: nn.Module, half: bool, device: torch.device) -> None:
    """Channels last, in bfloat16 if `half`, and on a CPU without the slowest backward passes."""
    part: Any
    for part in network.modules():
        if half and isinstance(part, nn.Conv2d | nn.Linear):
            part.bfloat16()
        if isinstance(part, nn.Conv2d):
            part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if half and device.type == "cpu" and hasattr(part, "fused_attn"):
            part.fused_attn = False  # timm's switch. The fused backward pass is the slower here.
