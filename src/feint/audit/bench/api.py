"""`feint.bench`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feint.audit.bench import formats
from feint.audit.bench.cells import Cell, cells_of
from feint.audit.bench.curves import curves
from feint.audit.bench.grid import Trial, trials
from feint.audit.bench.sheets import Sheet, sheets
from feint.audit.bench.suite import Suite, Table, read_suite
from feint.audit.bench.workshop import Workshop
from feint.audit.options import listed, own_torch_state
from feint.audit.report.export import csv_text
from feint.core.console import note
from feint.core.errors import Refusal, describe
from feint.core.files import write_whole

_MARK = ".feint-bench"
_WAITING = "the bench stopped before this run finished; the same command goes on"


@dataclass(frozen=True)
class Bench:
    """What `bench` wrote."""

    path: Path
    sheets: list[Sheet]
    """The tables as text: each has a `title`, `caption`, `header`, `lines` and `notes`."""
    records: dict[str, list[dict[str, Any]]]
    """For each table, the lines of its CSV."""

    @property
    def missing(self) -> int:
        """How many cells have no figure."""
        return sum(not cell["attacked"] for cells in self.records.values() for cell in cells)


@own_torch_state()
def bench(
    suite: str | Path,
    *,
    out: str | Path | None = None,
    scale: str | None = None,
    paths: str | Path | None = None,
    table: str | Sequence[str] | None = None,
    device: Any = None,
    batch_size: int | None = None,
) -> Bench:
    """Fill a suite's tables, and write each as Markdown, CSV and LaTeX, with its curves.

    `suite` is a TOML file, "difattack" or "cdam". `scale` names one of its smaller sizes, `paths`
    is a TOML file with your own data and models, and `table` picks tables by name or pattern.
    Everything is checked before any work. The same call resumes, by default in bench-SUITE.
    """
    chosen = read_suite(suite, scale, paths, listed(table))
    folder = Path(out or "-".join(["bench", Path(suite).stem, *listed(scale)]))
    machine = {
        k: v for k, v in {"device": device, "batch_size": batch_size}.items() if v is not None
    }
    workshop = Workshop(folder, machine)
    grids = _checked(chosen, workshop)
    _claim(folder)
    result = Bench(folder, [], {})
    for name, grid in grids.items():
        found: list[Cell] = []
        try:
            _fill(name, chosen.tables[name], grid, workshop, found)
        finally:
            done = {id(cell.trial) for cell in found}
            found += (c for trial in grid if id(trial) not in done for c in _empty(trial, _WAITING))
            _write(result, name, chosen.tables[name], found)
    return result


def _checked(suite: Suite, workshop: Workshop) -> dict[str, list[Trial]]:
    """The text of every table is checked first, since that needs no model."""
    grids, faults = {}, dict[str, str]()
    for name, table in suite.tables.items():
        try:
            grids[name] = trials(table)
        except Refusal as refusal:
            faults.setdefault(str(refusal), name)
    advice = ""
    if not faults:
        advice = (
            "\nPaths start from the current folder. --paths FILE gives your own data and models, "
            "and --table picks the tables that you have them for"
        )
        for name, grid in grids.items():
            for fault in workshop.faults(suite.tables[name], grid):
                faults.setdefault(fault, name)
    if faults:
        lines = "".join(f"\n  {name}: {fault}" for fault, name in faults.items())
        raise Refusal(f"the suite cannot run, and nothing was started:{lines}{advice}")
    return grids


def _claim(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()) and not (folder / _MARK).exists():
            raise Refusal(f"'{folder}' holds other files than a bench's: choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()
    except OSError as error:
        raise Refusal(f"cannot use '{folder}' for the bench: {describe(error)}") from None


def _empty(trial: Trial, reason: str) -> list[Cell]:
    return [Cell(trial, victim, refusal=reason) for victim in trial.victims]


def _fill(
    name: str, table: Table, grid: Sequence[Trial], workshop: Workshop, found: list[Cell]
) -> None:
    """A refused run costs only its own cells."""
    try:
        images = workshop.images(table)
    except Refusal as refusal:
        found += (cell for trial in grid for cell in _empty(trial, str(refusal)))
        return
    for number, trial in enumerate(grid, 1):
        sides = f"from {trial.source}" if trial.source else f"on {min(trial.victims)}"
        note(f"{name}, run {number} of {len(grid)}: {trial.line} {sides}")
        try:
            run, training = workshop.run(table, trial, images), trial.attack.training
            record = workshop.record(training) if training else {}
            found += cells_of(trial, run, record.get("reconstruction_error"))
        except Refusal as refusal:
            note(f"It could not run: {refusal}")
            found += _empty(trial, str(refusal))


def _write(result: Bench, name: str, table: Table, cells: Sequence[Cell]) -> None:
    folder, title = result.path, ", on ".join(filter(None, [table.title or name, table.dataset]))
    laid_out = sheets(title, table, cells)
    result.sheets.extend(laid_out)
    result.records[name] = [formats.record(table, cell, folder.resolve()) for cell in cells]
    charts = {f"{name}.{n}.svg": chart.svg() for n, chart in enumerate(curves(table, cells), 1)}
    page = [
        f"# {formats.escape_markdown(title)}",
        *map(formats.markdown, laid_out),
        *(f"![curve]({file})" for file in charts),
    ]
    for stale in folder.glob(f"{name}.*.svg"):
        stale.unlink()
    for file, text in {
        f"{name}.md": "\n\n".join(page) + "\n",
        f"{name}.tex": "\n\n".join(map(formats.latex, laid_out)) + "\n",
        f"{name}.csv": csv_text(result.records[name]),
        **charts,
    }.items():
        write_whole(folder / file, text.encode())
