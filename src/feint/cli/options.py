"""The commands' arguments and options."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

Command = Callable[..., None]


def _images(text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="Images and labels", **more)


def _machine(text: str) -> Any:
    return Option(help=text, rich_help_panel="Machine")


def _share(text: str) -> float:
    share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share <= 1:
        raise BadParameter(f"give a share from 0 to 1, or a percentage such as {share:g}%")
    return share


def _gate(text: str) -> Any:
    return Option("--fail-under", help=text, parser=_share, metavar="SHARE", rich_help_panel="CI")


Model = Annotated[
    str,
    Argument(
        help="timm:NAME, hf:NAME, torchvision:NAME, FILE.py:NAME, module:NAME, FILE.onnx, "
        "FILE.pt2, a model's folder, or an endpoint's URL or TOML file."
    ),
]
Images = Annotated[Path, Argument(help="A folder, a CSV of files and labels, .parquet or .npz.")]
Out = Annotated[Path, Option(help="The run folder. Giving it again resumes the run.")]
Attack = Annotated[
    list[str] | None,
    Option(
        help="NAME or FILE.py:Class, with any :key=value,... Repeat it to compare.",
        show_default="auto",
    ),
]
Surrogate = Annotated[
    list[str] | None,
    Option(help="A model that the adversary holds. Repeat it for several, or give `none`."),
]
Eps = Annotated[
    str | None, Option(help="The radius, for pixels from 0 to 1.", show_default="8/255 for linf")
]
Radii = Annotated[
    str | None,
    Option(
        help="The radius, for pixels from 0 to 1. Several, as 2/255,4/255, give a curve.",
        show_default="8/255 for linf",
    ),
]
Defence = Annotated[
    list[str] | None,
    Option(help="NAME or NAME:key=value,... Repeat it to chain; see `feint list`."),
]
DefenceMode = Annotated[
    str, Option(help="Query `through` the defence, or apply it `afterwards` to finished examples.")
]
RemoveTop = Annotated[
    int | None, Option(help="The goal that none of the clean top K tags stays in the top K.")
]
MaxTotal = Annotated[int | None, Option(help="Stop, resumably, at this many queries in all.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.", rich_help_panel="CI")]
FailUnder = Annotated[float | None, _gate("Exit 4 unless the robust accuracy is at least this.")]
ResistsUnder = Annotated[float | None, _gate("Exit 4 unless this share of the examples fails.")]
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
AnyAccuracy = Annotated[bool, _images("Go on at chance-level accuracy.", "--any-accuracy")]
FileColumn = Annotated[str | None, _images("The column of images.", show_default="file")]
LabelColumn = Annotated[str | None, _images("The column of labels.", show_default="label")]
TargetColumn = Annotated[str | None, _images("The column of targets.", show_default="target")]
ImageFolder = Annotated[Path | None, _images("Where a CSV's files are.", show_default="beside it")]
LabelBase = Annotated[int, _images("The index that the labels give the first class.")]

BatchSize = Annotated[int | None, _machine("Images to work on at once.")]
Device = Annotated[str | None, _machine("cpu, cuda, cuda:1 and so on. A GPU if there is one.")]
Workers = Annotated[int | None, _machine("Work in this many processes, with Ray.")]
Ray = Annotated[str | None, _machine("The address of a Ray cluster to work on.")]

COMMON = {
    "surrogate": (Surrogate, None),
    "eps": (Eps, None),
    "norm": (Norm, "linf"),
    "seed": (Seed, 0),
    "limit": (Limit, None),
    "skip": (Skip, 0),
    "size": (Size, None),
    "channels": (Channels, None),
    "file_column": (FileColumn, None),
    "label_column": (LabelColumn, None),
    "image_folder": (ImageFolder, None),
    "batch_size": (BatchSize, None),
    "device": (Device, None),
}
AUDIT = {
    "attack": (Attack, None),
    **COMMON,
    "eps": (Radii, None),
    "queries": (Queries, 10_000),
    "max_total_queries": (MaxTotal, None),
    "target": (Target, None),
    "remove_top": (RemoveTop, None),
    "defence": (Defence, None),
    "defence_mode": (DefenceMode, "through"),
    "effort": (Effort, 1.0),
    "surrogate_data": (SurrogateData, None),
    "labels": (Labels, None),
    "target_column": (TargetColumn, None),
    "label_base": (LabelBase, 0),
    "any_accuracy": (AnyAccuracy, False),
    "workers": (Workers, None),
    "ray": (Ray, None),
}


def taking(group: dict[str, Any]) -> Callable[[Command], Command]:
    """Show typer a group of shared options in place of a command's `**options`."""

    def declare(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        shared = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
            )
            for name, (kind, default) in group.items()
        ]
        command.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
        command.__annotations__ = {option.name: option.annotation for option in own + shared}
        return command

    return declare
