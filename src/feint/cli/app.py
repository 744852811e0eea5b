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
@o.taking(o.AUDIT)
def attack(model: o.Model, images: o.Images, out: o.Out, **options: Any) -> None:
    """Attack a model by querying it."""
    with _exits():
        tables.show_run(feint.attack(model, images, out=out, **_given(options)))


@app.command()
@o.taking(o.AUDIT)
def transfer(
    images: o.Images,
    out: o.Out,
    victim: Annotated[list[str], typer.Option(help="A model to audit. Repeat it for several.")],
    ensemble: Annotated[
        str, typer.Option(help="Use the surrogates together: no, also or only.")
    ] = "no",
    **options: Any,
) -> None:
    """Craft examples on surrogates, and try each once on every victim."""
    given = _given(options | {"ensemble": ensemble})
    with _exits():
        tables.show_run(feint.transfer(images, victim=victim, out=out, **given))


@app.command()
@o.taking(o.COMMON)
def train(
    what: Annotated[
        str, typer.Argument(help="difattack, or difattack:key=value,... for a recipe.")
    ],
    images: o.Images,
    out: Annotated[Path, typer.Option(help="The weights file. Giving it again resumes.")],
    minutes: Annotated[
        float | None, typer.Option(help="Stop after this long.", show_default="5, without --epochs")
    ] = None,
    epochs: Annotated[
        float | None, typer.Option(help="Stop after this many passes over the images.")
    ] = None,
    **options: Any,
) -> None:
    """Train DifAttack's autoencoder on surrogates."""
    given = _given(options | {"minutes": minutes, "epochs": epochs})
    with _exits():
        tables.show_training(feint.train(what, images, out=out, **given), out)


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
