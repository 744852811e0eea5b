"""bfloat16 for feint's own networks where it pays, and full float32 for a victim's verdicts."""

import contextlib
from typing import Any

import torch
from torch import nn

GPU_ROUNDING = 4e-3
"""Of the largest logit. A GPU's convolutions round to ten bits, differently for each batch size."""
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


def full_float32() -> contextlib.AbstractContextManager[None]:
    """Turns `GPU_ROUNDING` off, so that a narrow success holds in any batch and on any device."""
    cudnn: Any = torch.backends.cudnn
    if [part.fp32_precision for part in (cudnn, cudnn.conv, cudnn.rnn)] != ["none", "tf32", "tf32"]:
        return contextlib.nullcontext()  # These are not torch's defaults, so the user has chosen.
    return cudnn.flags(None, None, None, None, allow_tf32=False, depthwise_kernel=None)
