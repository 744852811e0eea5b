"""A surrogate's private copy, rewritten for the gradient of its input alone."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


def fold_norms(network: nn.Module, run: Callable[[], object]) -> None:
    """Fold each batch normalisation into the convolution that feeds it. The caller must check
    the result, since something else may read that convolution too."""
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
        run()
    uses.update(conv for conv, _ in pairs)
    norm: Any
    for conv, norm in pairs:
        if uses[conv] == 2 and uses[norm] == 1 and norm.running_mean is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            # timm's normalisations hold their activation.
            norm.forward = getattr(norm, "act", nn.Identity()).forward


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
