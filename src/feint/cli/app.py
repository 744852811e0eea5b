"""The commands. Each is one call of the public function of the same name."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import feint
from feint.cli import options as o
from feint.cli import tables

app = typer.Typer(
    help=feint.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


@contextlib.contextmanager
def _exits() -> Iterator[None]:
    try:
        yield
    except feint.Refusal as refusal:
        typer.echo(f"feint: {refusal}", err=True)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        typer.echo("feint: stopped. The same command goes on from here.", err=True)
        raise typer.Exit(130) from None


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


@app.command()
def demo(out: o.Out = Path("feint-demo"), device: o.Device = None) -> None:
    """Attack a pretrained model on five photographs, with nothing to prepare."""
    with _exits():
        tables.show_run(feint.demo(out, device=device), each_image=True)


@app.command()
def attack(
    model: o.Model,
    images: o.Images,
    out: o.Out,
    attack: o.Attack = None,
    surrogate: o.Surrogate = None,
    eps: o.Eps = "8/255",
    norm: o.Norm = "linf",
    queries: o.Queries = 10_000,
    target: o.Target = None,
    effort: o.Effort = 1.0,
    surrogate_data: o.SurrogateData = None,
    seed: o.Seed = 0,
    labels: o.Labels = None,
    limit: o.Limit = None,
    skip: o.Skip = 0,
    size: o.Size = None,
    channels: o.Channels = None,
    classes: o.Classes = None,
    file_column: o.FileColumn = None,
    label_column: o.LabelColumn = None,
    target_column: o.TargetColumn = None,
    image_folder: o.ImageFolder = None,
    label_base: o.LabelBase = 0,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
) -> None:
    """Attack a model by querying it."""
    arguments = _given(locals())
    with _exits():
        tables.show_run(feint.attack(**arguments))


@app.command()
def transfer(
    images: o.Images,
    out: o.Out,
    victim: Annotated[list[str], typer.Option(help="A model to audit. Repeat it for several.")],
    surrogate: o.Surrogate = None,
    ensemble: Annotated[
        str, typer.Option(help="Use the surrogates together: no, also or only.")
    ] = "no",
    attack: o.Attack = None,
    eps: o.Eps = "8/255",
    norm: o.Norm = "linf",
    queries: Annotated[int, typer.Option(hidden=True)] = 1,
    target: o.Target = None,
    effort: o.Effort = 1.0,
    surrogate_data: o.SurrogateData = None,
    seed: o.Seed = 0,
    labels: o.Labels = None,
    limit: o.Limit = None,
    skip: o.Skip = 0,
    size: o.Size = None,
    channels: o.Channels = None,
    classes: o.Classes = None,
    file_column: o.FileColumn = None,
    label_column: o.LabelColumn = None,
    target_column: o.TargetColumn = None,
    image_folder: o.ImageFolder = None,
    label_base: o.LabelBase = 0,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
) -> None:
    """Craft examples on surrogates, and try each once on every victim."""
    arguments = _given(locals())
    with _exits():
        tables.show_run(feint.transfer(**arguments))


@app.command()
def train(
    what: Annotated[
        str, typer.Argument(help="difattack, or difattack:key=value,... for a recipe.")
    ],
    images: o.Images,
    out: Annotated[Path, typer.Option(help="The weights file. Giving it again resumes.")],
    surrogate: o.Surrogate = None,
    minutes: Annotated[
        float | None, typer.Option(help="Stop after this long.", show_default="5, without --epochs")
    ] = None,
    epochs: Annotated[
        float | None, typer.Option(help="Stop after this many passes over the images.")
    ] = None,
    eps: o.Eps = "8/255",
    norm: o.Norm = "linf",
    seed: o.Seed = 0,
    limit: o.Limit = None,
    skip: o.Skip = 0,
    size: o.Size = None,
    channels: o.Channels = None,
    file_column: o.FileColumn = None,
    label_column: o.LabelColumn = None,
    image_folder: o.ImageFolder = None,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
) -> None:
    """Train DifAttack's autoencoder on surrogates."""
    arguments = _given(locals())
    with _exits():
        tables.show_training(feint.train(**arguments), out)


@app.command()
def verify(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    model: Annotated[str | None, typer.Argument(help="A model other than the run's own.")] = None,
    device: o.Device = None,
) -> None:
    """Check a run's saved files again. Exits 1 if one of its claims does not hold."""
    with _exits():
        result = feint.verify(run, model, device=device)
    tables.show_verification(result)
    raise typer.Exit(0 if result.ok else 1)


@app.command("list")
def list_attacks(
    name: Annotated[str | None, typer.Argument(help="One attack, to describe in full.")] = None,
) -> None:
    """Show the attacks and their settings."""
    with _exits():
        entries = [entry for entry in feint.list() if name in (None, entry.name)]
        if not entries:
            raise feint.Refusal(f"unknown attack '{name}': `feint list` shows them all")
        tables.show_attacks(entries)
