"""Where bfloat16 is faster than float32. It is used for feint's own networks, never the victim."""

import torch
from torch import nn

_WORTHWHILE = 50_000
"""Below this many parameters, converting costs more than it saves."""


def half_pays(module: nn.Module, device: torch.device) -> bool:
    if sum(parameter.numel() for parameter in module.parameters()) < _WORTHWHILE:
        return False
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # On a CPU the backward pass of a depthwise convolution is slower in bfloat16.
    grouped = any(isinstance(part, nn.Conv2d) and part.groups > 1 for part in module.modules())
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and not grouped


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled)
