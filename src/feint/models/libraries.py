"""Models of timm, torchvision and transformers, with their preprocessing and class names."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from feint.core.classes import class_list, imagenet
from feint.core.errors import Refusal
from feint.models.checkpoints import restore
from feint.models.model import Model

Size = tuple[int, int]


def from_timm(name: str, checkpoint: Path | None = None, size: Size | None = None) -> Model:
    import timm

    def build(classes: int, channels: int) -> nn.Module:
        fixed = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        sized = {"img_size": size} if size and fixed else {}
        return timm.create_model(name, num_classes=classes, in_chans=channels, **sized)

    module: Any
    if checkpoint:
        module, saved = restore(checkpoint, build)
    else:
        module = timm.create_model(name, pretrained=True).eval()
        saved = {"classes": module.pretrained_cfg.get("label_names") or module.num_classes}
    config = timm.data.resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    usual = {"size": size or (height, width), "channels": channels}
    return _model(module, usual | {"mean": config["mean"], "std": config["std"]} | saved)


def from_torchvision(text: str, checkpoint: Path | None = None, size: Size | None = None) -> Model:
    """`resnet18` for its default weights, or `resnet18.IMAGENET1K_V1`."""
    from torchvision import models

    name, _, tag = text.partition(".")
    weights = models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    transform, categories = weights.transforms(), weights.meta["categories"]
    saved: dict[str, Any]
    if checkpoint:
        module, saved = restore(checkpoint, lambda n, _: models.get_model(name, num_classes=n))
    else:
        module = models.get_model(name, weights=weights).eval()
        saved = {"classes": 1000 if len(categories) == 1000 else categories}
    usual = {"size": size or (transform.crop_size[0], transform.crop_size[-1]), "channels": 3}
    return _model(module, usual | {"mean": transform.mean, "std": transform.std} | saved)


def _model(module: nn.Module, fields: dict[str, Any]) -> Model:
    if fields["classes"] == 1000:
        fields["classes"] = imagenet().names
    if fields["channels"] == 1:
        fields |= {key: np.mean(np.asarray(fields[key])) for key in ("mean", "std")}
    return Model(module, **fields)


def from_transformers(name: str) -> Model:
    if importlib.util.find_spec("transformers") is None:
        raise Refusal("transformers is not installed: install feint with its extra, feint[hf]")
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    module, report = AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(key for key in report["missing_keys"] if "num_batches" not in key):
        raise Refusal(
            f"'{name}' has no weights for {missing[0]}, which would be left random: "
            "name a model that was trained to classify images"
        )
    config = module.config
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return Model(
        module.eval(),
        classes=_label_names(config.id2label),
        outputs="logits",
        **_measure(processor, grey=getattr(config, "num_channels", 3) == 1),
    )


def _label_names(id2label: dict[int, str]) -> tuple[str, ...] | int:
    """ImageNet's names gain their WordNet ids, also after a first class for the background."""
    names = class_list(id2label)
    assert isinstance(names, tuple)
    if len(names) == 1:
        return 2
    if names == tuple(f"LABEL_{index}" for index in range(len(names))):
        return len(names)
    if len(names) in (1000, 1001):
        positions = imagenet().positions(names[-1000:])
        if positions == list(range(1000)):
            return (*names[:-1000], *imagenet().names)
    return names


def _measure(processor: Any, grey: bool) -> dict[str, Any]:
    """What a processor does to black, white and red. Each family has its own settings for it."""
    side = 97
    pictures = [Image.new("RGB", (side, side), colour) for colour in ("black", "white", "red")]
    pictures = [picture.convert("L") if grey else picture for picture in pictures]
    values = processor(pictures, return_tensors="pt")["pixel_values"].double()
    _, channels, height, width = values.shape
    black, white, red = values[:, :, height // 2, width // 2]
    return {
        "size": None if height == width == side else (height, width),
        "channels": channels,
        "mean": (-black / (white - black)).round(decimals=6),
        "std": (1 / (white - black)).round(decimals=7),
        "channel_order": "bgr" if (red - black).argmax() == 2 else None,
    }
