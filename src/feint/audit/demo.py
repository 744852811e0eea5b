"""`feint.demo`."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from feint.audit.api import attack
from feint.audit.run import Run
from feint.data.images import ImageSet, Item

_MODEL = "timm:resnet18.a1_in1k"
_QUERIES = 100
_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


def demo(out: str | Path = "feint-demo", **options: Any) -> Run:
    """Attack a pretrained ResNet-18 on five photographs that scikit-image ships."""
    folder = files("skimage") / "data"
    images = ImageSet(
        [Item(name, (folder / name).read_bytes) for name in _PHOTOGRAPHS], "scikit-image"
    )
    return attack(_MODEL, images, out=out, **{"queries": _QUERIES} | options)
