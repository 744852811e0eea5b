"""The commands' arguments and options."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _images(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="Images and labels", **more)


def _machine(text: str) -> Any:
    return Option(help=text, rich_help_panel="Machine")


Model = Annotated[str, Argument(help="timm:NAME, torchvision:NAME, FILE.py:NAME or module:NAME.")]
Images = Annotated[Path, Argument(help="A folder, a CSV of files and labels, .parquet or .npz.")]
Out = Annotated[Path, Option(help="The run folder. Giving it again resumes the run.")]
Attack = Annotated[
    list[str] | None,
    Option(
        help="NAME or NAME:key=value,... Repeat it to compare; see `feint list`.",
        show_default="auto",
    ),
]
Surrogate = Annotated[
    list[str] | None,
    Option(help="A model that the adversary holds. Repeat it for several, or give `none`."),
]
Eps = Annotated[str, Option(help="The radius, for pixels from 0 to 1.")]
Norm = Annotated[str, Option(help="linf or l2.")]
Queries = Annotated[int, Option(help="The most queries for each image.")]
Target = Annotated[
    str | None,
    Option(help="A class index or name, runner-up, or random.", show_default="untargeted"),
]
Effort = Annotated[float, Option(help="Scales auto's surrogate work. More spends fewer queries.")]
SurrogateData = Annotated[
    Path | None, Option(help="Labelled images on which to teach the surrogates your classes.")
]
Seed = Annotated[int, Option(help="Decides every random draw.")]

Labels = Annotated[Path | None, _images("A CSV that lists and labels a folder's files.")]
Limit = Annotated[int | None, _images("Use at most this many images.")]
Skip = Annotated[int, _images("Leave out this many images first.")]
Size = Annotated[str | None, _images("Resize to SIDE or HEIGHTxWIDTH.", show_default="the model's")]
Channels = Annotated[int | None, _images("1 for grey, 3 for colour.")]
Classes = Annotated[str | None, _images("The model's classes: a number, or a file of names.")]
FileColumn = Annotated[str | None, _images("The column of images.", show_default="file")]
LabelColumn = Annotated[str | None, _images("The column of labels.", show_default="label")]
TargetColumn = Annotated[str | None, _images("The column of targets.", show_default="target")]
ImageFolder = Annotated[Path | None, _images("Where a CSV's files are.", show_default="beside it")]
LabelBase = Annotated[int, _images("The index that the labels give the first class.")]

BatchSize = Annotated[int | None, _machine("Images to work on at once.")]
Device = Annotated[str | None, _machine("cpu, cuda, cuda:1 and so on. A GPU if there is one.")]
