"""Diffusion purification (Nie et al., ICML 2022), on diffusers."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.core.errors import Refusal, describe
from feint.core.files import fingerprint
from feint.defences.base import Defence, need_channels, noise_like
from feint.models.precision import autocast, half_pays

_FILES = [
    "model_index.json",
    *(
        folder + name
        for folder in ("", "unet/", "scheduler/")
        for name in ("config.json", "scheduler_config.json", "diffusion_pytorch_model.safetensors")
    ),
]


class _Diffusion(NamedTuple):
    unet: Any
    scheduler: Any
    size: tuple[int, int]


class DiffPure(Defence):
    """Add noise, and let a diffusion model take it away again (Nie et al., ICML 2022).

    `model` is a hub name or a folder with an unconditional, pixel-space `UNet2DModel` of diffusers
    in safetensors. Images are resized to its size and back. Each costs a U-Net pass for every step
    of the schedule up to `t`, which is 100 passes by default. Fewer `steps` are cheaper, and are
    another defence. It uses DDPM's ancestral sampling, which the authors offer beside their SDE
    solver. Surrogates do not imitate it, as that would cost as much again.
    """

    model: str = "google/ddpm-cifar10-32"
    t: float = Field(0.1, gt=0, le=1)
    """How far to diffuse. The paper has 0.1 for CIFAR-10 and 0.15 for ImageNet."""
    steps: PositiveInt | None = None

    @property
    def random(self) -> bool:
        return True

    @functools.cached_property
    def _diffusion(self) -> _Diffusion:
        try:
            import diffusers
        except ImportError:
            raise Refusal("it needs diffusers: pip install 'feint[diffpure]'") from None
        try:
            with torch.random.fork_rng([]):
                unet, scheduler = _load(diffusers, _folder(self.model))
            size = unet.config.sample_size
            height, width = (size, size) if isinstance(size, int) else size
        except Exception as error:  # The hub and diffusers raise many kinds.
            raise Refusal(
                f"'{self.model}' must be a hub name or a folder with an unconditional, pixel-space "
                f"UNet2DModel in safetensors, and its scheduler ({describe(error)})"
            ) from error
        depth = max(1, round(self.t * scheduler.config.num_train_timesteps))
        count = min(depth, self.steps or depth)
        scheduler.set_timesteps(timesteps=[depth - 1 - i * depth // count for i in range(count)])
        return _Diffusion(unet, scheduler, (height, width))

    def fingerprint(self) -> dict[str, Any]:
        unet, scheduler, _ = self._diffusion
        parts = *unet.parameters(), scheduler.betas, scheduler.config.prediction_type
        return super().fingerprint() | {"model": fingerprint(parts)}

    def check(self, shape: torch.Size) -> None:
        unet, _, size = self._diffusion
        need_channels(shape, unet.config.in_channels)
        if any(side > 2 * room for side, room in zip(shape[1:], size, strict=True)):
            raise Refusal(
                f"it would shrink {shape[1]}×{shape[2]} images to the {size[0]}×{size[1]} of "
                f"{self.model}: name a model for such images with diffpure:model=NAME"
            )

    @torch.no_grad()
    def pixels(self, x: Tensor, generator: torch.Generator) -> Tensor:
        unet, scheduler, size = self._diffusion
        half = half_pays(unet.to(x.device), x.device)
        u = 2 * F.interpolate(x, size, mode="bilinear", antialias=True) - 1
        u = scheduler.add_noise(u, noise_like(u, generator), scheduler.timesteps[:1])
        with autocast(x.device, half):
            for t in scheduler.timesteps:
                # Some models append a predicted variance.
                predicted = unet(u, t).sample[:, : x.shape[1]].float()
                u = scheduler.step(predicted, t, u, generator).prev_sample
        return F.interpolate((u + 1) / 2, x.shape[2:], mode="bilinear", antialias=True).clamp(0, 1)

    def imitated(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return x


def _folder(model: str) -> Path:
    from huggingface_hub import snapshot_download

    local = Path(model).expanduser()
    return local if local.is_dir() else Path(snapshot_download(model, allow_patterns=_FILES))


def _load(diffusers: Any, folder: Path) -> tuple[Any, Any]:
    """The two parts by their classes, since a pipeline's index may name any code to import."""
    index = folder / "model_index.json"
    if index.exists() and {"vae", "vqvae"} & json.loads(index.read_bytes()).keys():
        raise ValueError("it works in a latent space")
    unet_folder, scheduler_folder = (
        folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler")
    )
    unet, report = diffusers.UNet2DModel.from_pretrained(
        unet_folder, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
    )
    if report["missing_keys"] or unet.class_embedding is not None:
        raise ValueError("it is another kind of network")
    # The posterior's own variance is the one that stays right where steps are skipped.
    scheduler = diffusers.DDPMScheduler.from_pretrained(
        scheduler_folder, variance_type="fixed_small"
    )
    return unet.eval(), scheduler
