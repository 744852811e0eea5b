"""The benchmark cases. docs/benchmarks.md describes them and the folder that they read."""

import os
from dataclasses import dataclass, field
from pathlib import Path

ASSETS = Path(os.environ.get("FEINT_ASSETS", "assets"))
RUNS = Path(os.environ.get("FEINT_RUNS", "runs"))

CIFAR10 = ("resnet", "vgg", "densenet", "googlenet")
HUB = {
    "resnet18": "resnet18.tv_in1k",
    "resnet18-a1": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "mobilenet": "mobilenetv3_small_100.lamb_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}


def zoo(*names: str, classes: int = 10) -> list[str]:
    return [f"{ASSETS}/zoo/cifar_zoo.py:cifar{classes}_{name}" for name in names]


def hub(*names: str) -> list[str]:
    return [f"timm:{HUB[name]}" for name in names]


def others(victim: str) -> list[str]:
    return zoo(*(name for name in CIFAR10 if name != victim))


@dataclass(frozen=True)
class Data:
    path: Path
    half: int
    """Settings are tuned on the images before this one, and reported on the rest."""
    options: dict = field(default_factory=dict)


C10 = Data(ASSETS / "data/cifar10-test.parquet", 1000)
C100 = Data(ASSETS / "data/cifar100-test.parquet", 1000)
NIPS = Data(
    ASSETS / "data/nips17/images.csv",
    150,
    {
        "file_column": "ImageId",
        "label_column": "TrueLabel",
        "label_base": 1,
        "image_folder": ASSETS / "data/nips17/images",
    },
)


@dataclass(frozen=True)
class Case:
    data: Data
    victims: list[str]
    surrogates: list[str]
    eps: str
    images: int
    """How many images the first victim gets right."""
    target: int | None = None
    weights: str = ""
    """Which DifAttack training serves it."""


SMALL = hub("efficientnet", "mobilenet", "vit")
UNTRAINED = [f"untrained:{name}" for name in CIFAR10[1:]]
OPEN = C100, zoo("googlenet", classes=100), others("googlenet"), "8/255"
QUERY = {
    **{f"C10-U-{v}": Case(C10, zoo(v), others(v), "8/255", 200, None, v) for v in CIFAR10},
    **{f"C10-T-{v}": Case(C10, zoo(v), others(v), "8/255", 100, 0, v) for v in CIFAR10},
    "C10-U-robust": Case(C10, zoo("robust"), others("vgg"), "8/255", 100, None, "vgg"),
    "C10-U-untrained": Case(C10, zoo("resnet"), UNTRAINED, "8/255", 200),
    "C10-T-untrained": Case(C10, zoo("resnet"), UNTRAINED, "8/255", 100, 0),
    "Open-U": Case(*OPEN, 200, None, "resnet"),
    "Open-T": Case(*OPEN, 100, 0, "resnet"),
    "IN-U": Case(NIPS, hub("resnet18"), SMALL, "12/255", 30, None, "imagenet"),
    "IN-T": Case(NIPS, hub("resnet18"), SMALL, "12/255", 30, 864),
    "IN-T-resnet50": Case(NIPS, hub("resnet50"), SMALL, "12/255", 30, 864),
    "IN-T-vit": Case(
        NIPS, hub("vit"), hub("resnet18", "efficientnet", "mobilenet"), "12/255", 30, 864
    ),
}
LARGE = hub("resnet18", "resnet50", "efficientnet", "vit")
TRANSFER = {
    "IN-X-mobilenet": Case(NIPS, LARGE, hub("mobilenet"), "16/255", 30),
    "IN-X-resnet18": Case(NIPS, LARGE, hub("resnet18-a1"), "16/255", 30),
    "IN-XT-mobilenet": Case(NIPS, LARGE, hub("mobilenet"), "16/255", 30, 864),
    "C10-X": Case(C10, zoo("resnet", "googlenet", "robust"), zoo("vgg", "densenet"), "8/255", 100),
    "C10-XT": Case(C10, zoo("resnet", "googlenet"), zoo("vgg", "densenet"), "8/255", 100, 0),
}
TRAINING = {
    **{v: (ASSETS / "data/cifar10-train.parquet", others(v), "8/255", 2) for v in CIFAR10},
    "resnet": (ASSETS / "data/cifar10-train.parquet", others("resnet"), "8/255", 4),
    "imagenet": (ASSETS / "data/imagenet-sample", SMALL, "12/255", 10),
}
