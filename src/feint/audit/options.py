"""The keyword arguments of the public functions, which are also the commands' options."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from feint.audit.victim_options import VictimOptions
from feint.core.errors import Refusal, describe
from feint.data.columns import Columns
from feint.data.images import ImageSet, Size
from feint.data.reading import read_images
from feint.models.loading import load
from feint.models.model import Model, ModelLike
from feint.models.preprocessing import Channels, Sides


def listed(value: Any) -> list[Any]:
    """One thing or several as a list."""
    return [] if value is None else [*value] if isinstance(value, list | tuple) else [value]


class Inputs(BaseModel):
    """How images are read and where the work runs."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    surrogate: Annotated[list[Any], BeforeValidator(listed)] = []
    eps: float | str | None = None
    norm: Annotated[str, AfterValidator(str.lower)] = "linf"
    limit: PositiveInt | None = None
    skip: NonNegativeInt = 0
    seed: int = 0
    batch_size: PositiveInt | None = None
    device: Any = None
    size: Sides = None
    channels: Channels = None
    file_column: str | None = None
    label_column: str | None = None
    target_column: str | None = None
    image_folder: Path | None = None
    label_base: int = 0

    def read(self, images: Any, labels: Any = None) -> ImageSet:
        columns = Columns(self.file_column, self.label_column, self.target_column)
        return read_images(images, labels, columns, self.image_folder, self.label_base)

    def geometry(self, models: list[Model], images: ImageSet) -> tuple[Size | None, int]:
        """The size and channels that images get: as asked, or as the first model declares."""
        size = self.size or next((model.size for model in models if model.size), None)
        channels = self.channels or next((m.channels for m in models if m.channels), None)
        return size, channels or images.channels()


class Options(Inputs, VictimOptions):
    eps: Any = None
    attack: Annotated[list[Any], BeforeValidator(listed)] = ["auto"]
    queries: PositiveInt = 10_000
    target: Any = None
    remove_top: PositiveInt | None = None
    effort: PositiveFloat = 1.0
    surrogate_data: Any = None
    defence: Annotated[list[str], BeforeValidator(listed)] = []
    defence_mode: Literal["through", "afterwards"] = "through"
    any_accuracy: bool = False
    max_total_queries: PositiveInt | None = None
    workers: PositiveInt | None = None
    ray: str | None = None


def choose_device(asked: Any) -> torch.device:
    try:
        return torch.empty(
            0, device=asked or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Refusal(f"device '{asked}' is unavailable ({describe(error)}): try cpu") from None


def load_all(models: list[ModelLike], device: torch.device) -> list[Model]:
    return distinct([load(model, device) for model in models])


def distinct(models: list[Model]) -> list[Model]:
    """The models under names that differ."""
    named: list[Model] = []
    for model in models:
        if any(other.name == model.name for other in named):
            model = replace(model, name=f"{model.name}#{len(named) + 1}")
        named.append(model)
    return named


@contextlib.contextmanager
def own_torch_state() -> Iterator[None]:
    """Building models draws from torch's global generators, and callers may have autograd off."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        yield
