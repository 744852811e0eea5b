"""The commands. Each is one call of the public function of the same name."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import feint
from feint.cli import options as o
from feint.cli import tables
from feint.cli.victim_options import VICTIM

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
    except feint.Halt as halt:
        typer.echo(f"feint: stopped: {halt}. The same command goes on from here.", err=True)
        raise typer.Exit(3) from None
    except KeyboardInterrupt:
        typer.echo("feint: stopped. The same command goes on from here.", err=True)
        raise typer.Exit(130) from None


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _conclude(run: feint.Run, as_json: bool, fail_under: float | None) -> None:
    passed = fail_under is None or run.passes(fail_under)
    if as_json:
        gate = None if fail_under is None else {"fail_under": fail_under, "passed": passed}
        typer.echo(json.dumps({"path": str(run.path), "gate": gate} | run.overview()))
    else:
        tables.show_run(run)
    if not passed:
        typer.echo(f"feint: a robust accuracy of {fail_under:.1%} was not shown.", err=True)
        raise typer.Exit(4)


@app.command()
def demo(out: o.Out = Path("feint-demo"), device: o.Device = None) -> None:
    """Attack a pretrained model on five photographs, with nothing to prepare."""
    with _exits():
        tables.show_run(feint.demo(out, device=device), each_image=True)


@app.command()
@o.taking(o.AUDIT | VICTIM)
def attack(
    model: o.Model,
    images: o.Images,
    out: o.Out,
    as_json: o.Json = False,
    fail_under: o.FailUnder = None,
    **options: Any,
) -> None:
    """Attack a model by querying it."""
    with _exits():
        _conclude(feint.attack(model, images, out=out, **_given(options)), as_json, fail_under)


@app.command()
@o.taking(o.AUDIT | VICTIM)
def transfer(
    images: o.Images,
    out: o.Out,
    victim: Annotated[list[str], typer.Option(help="A model to audit. Repeat it for several.")],
    ensemble: Annotated[
        str, typer.Option(help="Use the surrogates together: no, also or only.")
    ] = "no",
    as_json: o.Json = False,
    fail_under: o.FailUnder = None,
    **options: Any,
) -> None:
    """Craft examples on surrogates, and try each once on every victim."""
    given = _given(options | {"ensemble": ensemble})
    with _exits():
        _conclude(feint.transfer(images, victim=victim, out=out, **given), as_json, fail_under)


@app.command()
@o.taking(o.COMMON)
def train(
    what: Annotated[
        str, typer.Argument(help="difattack, cg-attack or nrp, with any :key=value,... after it.")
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
    """Train DifAttack's autoencoder, CG-Attack's flow or the NRP purifier, on surrogates."""
    given = _given(options | {"minutes": minutes, "epochs": epochs})
    with _exits():
        tables.show_training(feint.train(what, images, out=out, **given), out)


@app.command()
@o.taking(VICTIM)
def verify(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    model: Annotated[str | None, typer.Argument(help="A model other than the run's own.")] = None,
    device: o.Device = None,
    as_json: o.Json = False,
    fail_under: o.ResistsUnder = None,
    **options: Any,
) -> None:
    """Check a run's saved files again. Exits 1 if one of its claims does not hold."""
    with _exits():
        result = feint.verify(run, model, device=device, **_given(options))
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result)))
    else:
        tables.show_verification(result)
    if not result.ok:
        raise typer.Exit(1)
    if fail_under is not None and not result.passes(fail_under):
        typer.echo(f"feint: the model does not resist {fail_under:.1%} of the examples.", err=True)
        raise typer.Exit(4)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders.")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="The page.", show_default="report.html, in the folder or for several here"
        ),
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write every row to this file.")] = None,
) -> None:
    """Write one HTML page on a run, or on several side by side."""
    with _exits():
        typer.echo(f"The report is {feint.report(runs, out, csv=csv)}")


@app.command()
def bench(
    suite: Annotated[str, typer.Argument(help="A TOML file, or difattack or cdam.")],
    out: Annotated[
        Path | None,
        typer.Option(help="The folder. Giving it again resumes.", show_default="bench-SUITE"),
    ] = None,
    scale: Annotated[str | None, typer.Option(help="A smaller size, such as small.")] = None,
    paths: Annotated[
        Path | None,
        typer.Option(help="A TOML file with your data and models, laid over the suite."),
    ] = None,
    table: Annotated[
        list[str] | None, typer.Option(help="Only this table, or a pattern such as 'table-1-*'.")
    ] = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    show: Annotated[
        bool, typer.Option("--print", help="Print the suite's TOML, and stop.")
    ] = False,
) -> None:
    """Fill a suite's tables, and write them as Markdown, CSV and LaTeX, with curves."""
    with _exits():
        if show:
            from feint.audit.bench.suite import suite_text

            typer.echo(suite_text(suite), nl=False)
            return
        chosen = {"out": out, "scale": scale, "paths": paths, "table": table}
        tables.show_bench(
            feint.bench(suite, device=device, batch_size=batch_size, **_given(chosen))
        )


@app.command("list")
def list_attacks(
    name: Annotated[str | None, typer.Argument(help="One of them, to describe in full.")] = None,
) -> None:
    """Show the attacks and defences, with their settings."""
    with _exits():
        every = (*feint.list(), *feint.list("defences"))
        entries = [entry for entry in every if name in (None, entry.name)]
        if not entries:
            raise feint.Refusal(f"unknown attack or defence '{name}': `feint list` shows them all")
        tables.show_attacks(entries)
