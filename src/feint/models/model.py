"""A classifier together with its preprocessing."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.classes import Classes, class_list
from feint.core.errors import Refusal, validated
from feint.core.files import fingerprint
from feint.core.graphs import constant
from feint.models import contents
from feint.models.preprocessing import ChannelOrder, Layout, Outputs, Preprocessing

_LUMA = (0.299, 0.587, 0.114)
"""The weights with which Pillow turns colour into grey."""


@dataclass(frozen=True)
class Model:
    """A classifier of float [N, C, H, W] pixels in [0, 1], and what is known about it.

    A bare module or function is enough. Wrap it in this class to say more.
    """

    function: Callable[[Tensor], Any]
    name: str = ""
    classes: Sequence[str] | int | None = None
    """Class names in index order, or their number. By default the function's `classes`."""
    size: tuple[int, int] | None = None
    """(height, width) that the function takes. Other sizes are resized to it."""
    channels: int | None = None
    mean: Sequence[float] | None = None
    """In the function's own range and channel order, as is `std`."""
    std: Sequence[float] | None = None
    source: str | None = field(default=None, repr=False)
    """The text from which `load` gets this model again in another process."""
    code: bytes = field(default=b"", repr=False)
    """The file that defines the model, whose preprocessing shows nowhere else."""
    outputs: Outputs | None = None
    """What the scores are; by default their values tell. Tags are independent, from 0 to 1."""
    identity: str | None = field(default=None, repr=False)
    """Stands for the function's contents in the fingerprint, where they cannot be looked into."""
    range: Sequence[float] | None = None
    """The values of black and white before `mean` and `std` apply, if not 0 and 1."""
    layout: Layout | None = None
    """How the function's input is laid out, if not [N, C, H, W]. "flat" is NHWC in rows."""
    channel_order: ChannelOrder | None = None
    numpy: bool | None = None
    """Whether the function takes NumPy arrays. By default it gets them if it rejects tensors."""
    given: Mapping[str, Any] | None = field(default=None, repr=False)
    """The options with which `source` gives this model again."""

    def __post_init__(self) -> None:
        fields = {name: getattr(self, name) for name in Preprocessing.model_fields}
        checked = validated(Preprocessing, fields, self.name or "the model")
        for name, value in (checked.given() | {"classes": class_list(self.classes)}).items():
            object.__setattr__(self, name, value)
        high, mean = self.range[1] if self.range else 1, max(self.mean or [0])
        if mean > 2 * high:
            raise Refusal(f"a mean of {mean:g} is for pixels from 0 to 255: add --range 0,255")
        if high >= 255 and 0 < mean < 1 and max(self.std or [1]) < 1:
            raise Refusal(
                f"a mean of {mean:g} is for pixels from 0 to 1: leave out --range, which is what "
                "the model takes before normalising, not what the files hold"
            )

    @property
    def names(self) -> Classes | None:
        if self.classes is None or isinstance(self.classes, int):
            return None
        return Classes(tuple(map(str, self.classes)))

    def preprocess(self, pixels: Tensor) -> Tensor:
        """Differentiable, so that a surrogate's gradient is for the pixels themselves."""
        if self.size and pixels.shape[-2:] != tuple(self.size):
            pixels = F.interpolate(pixels, tuple(self.size), mode="bilinear", antialias=True)
        if self.channels == 3 and pixels.shape[1] == 1:
            pixels = pixels.expand(-1, 3, -1, -1)
        if self.channels == 1 and pixels.shape[1] == 3:
            pixels = (pixels * _by_channel(_LUMA, pixels)).sum(1, keepdim=True)
        if self.channel_order == "bgr":
            pixels = pixels.flip(1)
        if self.range is not None:
            pixels = pixels * (self.range[1] - self.range[0]) + self.range[0]
        if self.mean is not None:
            pixels = pixels - _by_channel(self.mean, pixels)
        if self.std is not None:
            pixels = pixels / _by_channel(self.std, pixels)
        if self.layout in (None, "nchw"):
            return pixels
        pixels = pixels.permute(0, 2, 3, 1).contiguous()
        if self.layout == "nhw":
            return pixels.squeeze(3)
        return pixels.flatten(1) if self.layout == "flat" else pixels

    def modules(self) -> list[nn.Module]:
        """Every sub-module of the model, or of the modules that a function refers to."""
        found = (*contents.parts(self.function), *contents.held(self.function))
        roots = dict.fromkeys(part for part in found if isinstance(part, nn.Module))
        return [module for root in roots for module in root.modules()]

    def home(self, default: torch.device) -> torch.device:
        """Where its weights are, and so where its inputs must go."""
        weights = (w for m in self.modules() for w in (*m.parameters(False), *m.buffers(False)))
        return next((weight.device for weight in weights), default)

    def same_weights(self, other: Model) -> bool:
        """Whether both have the same parameters, under whatever name or wrapper."""
        ours, theirs = (
            [p.detach().cpu() for module in model.modules() for p in module.parameters(False)]
            for model in (self, other)
        )
        return len(ours) == len(theirs) > 0 and all(map(Tensor.equal, ours, theirs, strict=True))

    def record(self) -> dict[str, Any]:
        """What a manifest keeps. Two models with the same record give the same answers."""
        own, held = [], []
        if self.identity is None:
            own, held = contents.parts(self.function), contents.held(self.function)
        return {
            "name": self.name,
            "source": self.source,
            "fingerprint": fingerprint(
                [self.code, *contents.of(own), *filter(None, [self.identity])]
            ),
            "held": fingerprint(contents.of(held)) if held else None,
            "classes": self.names and fingerprint(self.names.names),
            "preprocessing": {
                key: getattr(self, key) for key in Preprocessing.model_fields if key != "outputs"
            },
            "outputs": self.outputs,
            "given": self.given,
        }


ModelLike = str | Model | Callable[[Tensor], Any]


def _by_channel(values: Sequence[float], like: Tensor) -> Tensor:
    return constant(tuple(values), like.device).view(-1, 1, 1)


@contextlib.contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Evaluation mode for a while, and then each module's own mode again."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def are_probabilities(scores: Tensor) -> Tensor:
    """[N]: which rows look like a softmax's output, possibly rounded, rather than logits."""
    return (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < 0.02)
