"""The options that say what a victim takes and returns."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def _model(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="The victim", **more)


Classes = Annotated[
    str | None, _model("Its classes: a file of names, cat,dog,..., a number, or imagenet.")
]
Mean = Annotated[str | None, _model("Subtract this: one number, or one for each channel.")]
Std = Annotated[str | None, _model("Then divide by this.")]
Range = Annotated[
    str | None, _model("Black and white before --mean, such as 0,255 or -1,1.", show_default="0,1")
]
Layout = Annotated[str | None, _model("nchw, nhwc, nhw or flat.", show_default="nchw")]
ChannelOrder = Annotated[str | None, _model("rgb or bgr.", show_default="rgb")]
Outputs = Annotated[
    str | None, _model("logits, probabilities or tags.", show_default="as their values suggest")
]
Numpy = Annotated[
    bool | None, _model("Give a function NumPy arrays.", show_default="if it rejects tensors")
]
Checkpoint = Annotated[Path | None, _model("Your weights for a timm or torchvision architecture.")]
Endpoint = Annotated[list[str] | None, _model("An endpoint's settings, as key=value,...")]

VICTIM = {
    "classes": (Classes, None),
    "mean": (Mean, None),
    "std": (Std, None),
    "range": (Range, None),
    "layout": (Layout, None),
    "channel_order": (ChannelOrder, None),
    "outputs": (Outputs, None),
    "numpy": (Numpy, None),
    "checkpoint": (Checkpoint, None),
    "endpoint": (Endpoint, None),
}
