"""NRP's two purifiers (Naseer et al., CVPR 2020).

Layers have the names that they have in the authors' `NRP.pth` and `NRP_resG.pth`.
"""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from feint.networks.base import Network


class Architecture(BaseModel):
    """The defaults are those of `NRP_resG.pth`, and `network="large"` gives `NRP.pth`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    channels: PositiveInt = 3
    network: Literal["small", "large"] = "small"
    width: PositiveInt = 64
    blocks: PositiveInt = 23

    @classmethod
    def of(cls, state: Mapping[str, Tensor]) -> Architecture:
        """The one that a bare state dictionary was saved from."""
        width, channels = state["conv_first.weight"].shape[:2]
        return cls(
            channels=channels,
            network="large" if "trunk_conv.weight" in state else "small",
            width=width,
            blocks=len({name.split(".")[1] for name in state if "_trunk." in name}),
        )


def _convolution(inputs: int, outputs: int, silent: bool = False) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1)
    for parameter in layer.parameters() if silent else ():
        nn.init.zeros_(parameter)
    return layer


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = _convolution(width, width), _convolution(width, width, silent=True)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.conv2(F.relu(self.conv1(h)))


class _Dense(nn.Module):
    """Five convolutions, each of which reads the input and all earlier outputs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        growth = max(1, width // 2)
        for k in range(4):
            self.add_module(f"conv{k + 1}", _convolution(width + k * growth, growth))
        self.conv5 = _convolution(width + 4 * growth, width, silent=True)

    def forward(self, h: Tensor) -> Tensor:
        *growing, last = self.children()
        seen = h
        for layer in growing:
            seen = torch.cat([seen, F.leaky_relu(layer(seen), 0.2)], 1)
        return h + 0.2 * last(seen)


class _DenseInResidual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.RDB1, self.RDB2, self.RDB3 = _Dense(width), _Dense(width), _Dense(width)

    def forward(self, h: Tensor) -> Tensor:
        return h + 0.2 * self.RDB3(self.RDB2(self.RDB1(h)))


class Purifier(Network):
    """Maps images of any size to cleaner ones. The output is not clipped to [0, 1].

    Neither network has a skip from input to output, and learning one would take most of a short
    training. So a new one starts as the identity: its first channels carry the image through.
    """

    kind = "nrp"
    architecture: Architecture

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        channels, width = architecture.channels, architecture.width
        small = architecture.network == "small"
        block = _Residual if small else _DenseInResidual
        self.conv_first = _convolution(channels, width)
        trunk = nn.Sequential(*(block(width) for _ in range(architecture.blocks)))
        last = _convolution(width, channels, silent=True)
        self.add_module("recon_trunk" if small else "RRDB_trunk", trunk)
        self.add_module("conv_last" if small else "trunk_conv", last)
        with torch.no_grad():
            for parameter in self.conv_first.parameters():
                parameter[:channels] = 0
            self.conv_first.weight[:channels, :, 1, 1] = torch.eye(channels)
            # A silent block of the large network still multiplies its input by 1.2.
            gain = 1 if small else 1.2**architecture.blocks
            last.weight[:, :channels, 1, 1] = torch.eye(channels) / gain

    def forward(self, images: Tensor, half: bool = False) -> Tensor:
        """With `half` the trunk multiplies in bfloat16, and the image stays in float32."""
        first, trunk, last = self.children()
        h = first(images.contiguous(memory_format=torch.channels_last))
        with torch.autocast(images.device.type, torch.bfloat16, half):
            h = trunk(F.leaky_relu(h, 0.1) if self.architecture.network == "small" else h)
        return last(h)
