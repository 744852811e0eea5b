"""The four kinds of move, each of which gives a new latent perturbation: see `confined`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.attacks.base import Task
from feint.attacks.score.square import patch_side, patched
from feint.attacks.transfer.transforms import warped
from feint.attacks.transfer.warp import confined, denoised, evened, logit_gradient, tilted
from feint.core.draws import Draws
from feint.core.rows import is_large, per_row, unit
from feint.models.surrogate import Surrogate

_LAYERS = 3
"""How many of a surrogate's taps feature moves use. The shallow ones suit any victim's classes."""
_PATCHES = 4


@dataclass(frozen=True)
class Proposal:
    task: Task
    t: int
    latent: Tensor
    lean: Tensor
    """The victim's learned gradient, already weighted."""
    share: Tensor
    """[N]: the step, as a share of the radius."""
    overshoot: float

    def by_classes(self, weights: Sequence[Tensor], passes: int) -> Tensor:
        """Several momentum steps on the surrogates in turn, with one random tilt of the weights."""
        task, draws = self.task, self.task.draws.at(self.t, "class")
        latent, velocity = self.latent, torch.zeros_like(self.latent)
        for index in range(passes):
            which = (self.t * passes + index) % len(weights)
            own = tilted(weights[which], draws.at("tilt"))
            at = task.threat.clip(task.clean + latent, task.clean)
            gradient = logit_gradient(task, task.surrogates[which], at, own, draws.at(index))
            velocity = 0.8 * velocity + gradient
            latent = self._stepped(latent, velocity, 0.7 * self.lean, self.share / passes**0.5)
        return latent

    def by_features(self) -> Tensor:
        """A step that raises a random mix of one layer's channels, everywhere or by region."""
        task, draws = self.task, self.task.draws.at(self.t, "features")
        rounds, which = divmod(self.t, len(task.surrogates))
        surrogate = task.surrogates[which]
        rounds, layer = divmod(rounds, max(1, min(len(surrogate.taps), _LAYERS)))
        given = surrogate, layer, 4 if rounds % 2 else 1, draws.keys
        at = task.project(task.clean + self.latent)
        direction = denoised(task.gradient(_mixed_features, at, given=given))
        return self._stepped(self.latent, direction, self.lean, self.share)

    def by_wave(self) -> Tensor:
        """A step along smooth noise, whose grain changes from step to step."""
        channels, *size = self.latent.shape[1:]
        cells = (12 if is_large(self.latent) else 4) * 2 ** (self.t % 3)
        noise = self.task.draws.at(self.t, "wave").normal(channels, cells, cells)
        direction = F.interpolate(noise, size, mode="bilinear")
        return self._stepped(self.latent, direction, self.lean, self.share)

    def by_patch(self) -> Tensor:
        """Of a few of Square's patches, the one that the learned gradient likes best."""
        task, draws = self.task, self.task.draws.at(self.t, "patch")
        x, side = task.project(task.clean + self.latent), patch_side(task, self.t)
        options = torch.stack([patched(x, task, side, draws.at(i)) for i in range(_PATCHES)], 1)
        promise = ((options - x[:, None]) * self.lean[:, None]).flatten(2).sum(2)
        best = options[torch.arange(len(x)), promise.argmax(1)]
        if task.threat.norm == "l2":
            return best - task.clean
        return torch.where(best == x, self.latent, self.overshoot * (best - task.clean))

    def _stepped(self, latent: Tensor, direction: Tensor, lean: Tensor, share: Tensor) -> Tensor:
        threat = self.task.threat
        # A step much below one grey level would round to no change at all.
        size = per_row(threat.per_value(latent) * share, latent).clamp(min=0.3 / 255)
        step = size * unit(evened(direction, threat) + lean)
        return confined(latent + step, threat, self.overshoot)


def _mixed_features(
    pixels: Tensor, surrogate: Surrogate, layer: int, regions: int, keys: Tensor
) -> Tensor:
    (maps,) = surrogate.features(warped(pixels, Draws(keys)), slice(layer, layer + 1))
    mix = Draws(keys).at("mix").normal(maps.shape[1], regions, regions)
    return (maps * F.interpolate(mix, maps.shape[2:], mode="bilinear")).sum((1, 2, 3))
