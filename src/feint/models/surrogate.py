"""A model that the adversary holds, and so can differentiate."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.classes import Classes
from feint.core.errors import Refusal, describe
from feint.models.lean import fold_norms, streamline
from feint.models.model import Model, are_probabilities, evaluating
from feint.models.precision import autocast, full_float32, half_pays
from feint.models.reader import logits_of
from feint.models.taps import find_taps, read_taps

_ABSENT = -1e4
"""The logit of a victim's class that the surrogate does not have."""


class Surrogate:
    """Works on a private copy of a module, in the fastest form that agrees with the original."""

    def __init__(self, model: Model, shape: torch.Size, device: torch.device) -> None:
        self.model, self.name = model, model.name
        self.function: Callable[[Tensor], Any] = model.function
        self.positions: Tensor | None = None
        """[victim's classes]: the index of each here, or -1. Set by `facing`."""
        self._softmax = False
        self.head: nn.Linear | None = None
        self._half, self._layout = False, torch.contiguous_format
        self._borrowed, self._device = model.modules(), model.home(device)
        if isinstance(model.function, nn.Module):
            self._copy(device)
            self._borrowed, self._device = [], device
        generator = torch.Generator().manual_seed(0)
        probe = F.interpolate(torch.rand(2, shape[0], 8, 8, generator=generator), shape[1:]).to(
            device
        )
        try:
            logits = self._probe(probe)
        except Exception as error:
            raise Refusal(
                f"surrogate {self.name} must map {list(shape)} images to [N, classes] logits that "
                f"torch can differentiate, but: {describe(error)}"
            ) from error
        self.count = logits.shape[1]
        lone = not logits[:, 0].any() and bool(((logits >= 0) & (logits <= 1)).all())
        guessed = lone or bool(are_probabilities(logits).all())
        self._softmax = guessed if model.outputs is None else model.outputs != "logits"
        self.taps: list[nn.Module] = []
        """Inner layers whose feature maps can be read, shallowest first."""
        if isinstance(self.function, nn.Module):
            self._speed_up(self.function, probe)
            with torch.enable_grad():
                self.taps = find_taps(self.function, lambda: self(probe.requires_grad_()))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Float32 logits over the surrogate's own classes."""
        return self._forward(pixels) if self.head is None else self.head(self.pooled(pixels))

    def pooled(self, pixels: Tensor) -> Tensor:
        """[N, F] features for a head: the two deepest maps, averaged over the image."""
        return torch.cat([maps.mean((2, 3)) for maps in self.features(pixels, slice(-2, None))], 1)

    def with_head(self, head: nn.Linear) -> Self:
        """This backbone, with the head's classes in place of its own."""
        headed = copy.copy(self)
        headed.head, headed.count = head, head.out_features
        headed.model = replace(self.model, classes=headed.count)
        return headed

    def features(self, pixels: Tensor, layers: slice = slice(None)) -> list[Tensor]:
        """[N, C, H, W] maps from the taps. A model without any gives its logits."""
        if not self.taps:
            return [self._forward(pixels)[..., None, None]]
        return read_taps(self.taps[layers], lambda: self._forward(pixels))

    def check(self, shape: torch.Size, device: torch.device) -> None:
        """Raise if it cannot take images of another shape than the first."""
        self._probe(torch.full((1, *shape), 0.5, device=device))

    def _forward(self, pixels: Tensor) -> Tensor:
        inputs = self.model.preprocess(pixels.to(self._device))
        inputs = inputs.clone(memory_format=self._layout if inputs.dim() == 4 else None)
        with autocast(pixels.device, self._half), evaluating(self._borrowed):
            output = self.function(inputs)
        scores = logits_of(output, len(pixels)).to(pixels.device).float().reshape(len(pixels), -1)
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if self._softmax else 0 * scores, scores], 1)
        return scores.clamp(min=1e-30).log() if self._softmax else scores

    def facing(
        self, names: Classes | None, count: int, device: torch.device, by_name: bool = False
    ) -> Self:
        """This surrogate, matched to a victim's classes: by name, or else by equal counts."""
        if names and (own := self.model.names):
            positions = own.positions(names.names) + [-1] * (count - len(names))
        else:
            positions = list(range(count)) if count == self.count and not by_name else [-1] * count
        matched = copy.copy(self)
        matched.positions = torch.tensor(positions, device=device, dtype=torch.long)
        return matched

    def widened(self, count: int) -> Self:
        """Facing a victim whose replies have room for more classes."""
        assert self.positions is not None
        self.positions = F.pad(self.positions, (0, max(0, count - len(self.positions))), value=-1)
        return self

    @property
    def shared(self) -> int:
        """How many of the victim's classes it has."""
        return 0 if self.positions is None else int((self.positions >= 0).sum())

    @property
    def has_all_classes(self) -> bool:
        return self.positions is None or 0 < self.shared == len(self.positions)

    def position_of(self, classes: Tensor) -> Tensor:
        """The index here of each of the victim's classes, or -1."""
        assert self.positions is not None
        known = len(self.positions)
        return F.pad(self.positions, (0, 1), value=-1)[classes.clamp(max=known)]

    def translate(self, weights: Tensor) -> Tensor:
        """[N, victim's classes] weights as [N, own classes]. Those of absent classes are lost."""
        assert self.positions is not None
        shared = self.positions >= 0
        blank = weights.new_zeros(len(weights), self.count)
        return blank.index_add(1, self.positions[shared], weights[:, shared])

    def aligned(self, pixels: Tensor) -> Tensor:
        """Logits in the victim's class order."""
        assert self.positions is not None
        return self(pixels)[:, self.positions].masked_fill(self.positions < 0, _ABSENT)

    @torch.enable_grad()
    def _probe(self, probe: Tensor) -> Tensor:
        pixels = probe.clone().requires_grad_()
        logits = self(pixels)
        (gradient,) = torch.autograd.grad(logits[:, 1].sum(), pixels)
        if logits.dim() != 2 or not (logits.isfinite().all() and gradient.isfinite().all()):
            raise ValueError(f"its output has shape {list(logits.shape)}, or is not finite")
        return logits.detach()

    def _copy(self, device: torch.device) -> nn.Module:
        assert isinstance(self.model.function, nn.Module)
        self.function = copy.deepcopy(self.model.function).to(device).eval().requires_grad_(False)
        return self.function

    def _speed_up(self, network: nn.Module, probe: Tensor) -> None:
        """A change that moves the answer is undone, by taking a new copy."""
        with torch.no_grad(), full_float32():
            expected = fold_norms(network, lambda: self(probe))
            if (self(probe) - expected).norm() > 1e-4 * expected.norm():
                network = self._copy(probe.device)
        with contextlib.suppress(RuntimeError, TypeError):
            self._half, self._layout = half_pays(network, probe.device), torch.channels_last
            streamline(network, self._half, probe.device)
            if (self._probe(probe) - expected).norm() <= 0.1 * expected.norm():
                return
        self._half, self._layout = False, torch.contiguous_format
        self._copy(probe.device)
