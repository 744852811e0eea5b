"""Cells laid out as the papers lay them out."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from feint.audit.bench.cells import Cell, mean_success
from feint.audit.bench.suite import Table
from feint.audit.options import Options
from feint.audit.report.words import MODES, number, radius, share
from feint.audit.summary import wilson
from feint.core.threat import Threat

MISSING = "not measured"


@dataclass(frozen=True)
class Sheet:
    title: str
    caption: str
    header: list[str]
    names: int
    """How many columns at the left hold names rather than figures."""
    lines: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def marked(self, text: str, cell: Cell) -> str:
        """With a mark that leads to a note, if the cell has a problem."""
        text += "*" * cell.white_box
        if cell.problem is None:
            return text
        known = [note.partition(" ")[2] for note in self.notes]
        if cell.problem not in known:
            known.append(cell.problem)
            self.notes.append(f"[{len(known)}] {cell.problem}")
        return f"{text} [{known.index(cell.problem) + 1}]"


def grouped[Key: Hashable](
    cells: Iterable[Cell], key: Callable[[Cell], Key]
) -> dict[Key, list[Cell]]:
    groups: dict[Key, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return groups


def goal_of(cell: Cell) -> str:
    goal = cell.trial.goal
    return {"untargeted": "untargeted", "per-image": "per-image targets"}.get(
        str(goal), f"target {goal}"
    )


def column_of(table: Table, cell: Cell) -> str:
    if table.defences == ["none"]:
        return cell.victim
    defence = cell.trial.defence
    return f"{cell.victim}, {'no defence' if defence == 'none' else defence}"


def _budget(table: Table) -> int:
    return Options(**table.options).queries


def _line_of(table: Table, cell: Cell) -> str:
    trial = cell.trial
    line = trial.line if trial.value is None else f"{trial.line}, {min(table.sweep)}={trial.value}"
    budget = trial.options["queries"]
    own = table.command == "attack" and "queries" not in table.sweep and budget != _budget(table)
    return f"{line} (budget {budget:,})" if own else line


def _success(cell: Cell) -> str:
    if not cell.figures:
        return MISSING
    rate = share(cell.figures.success_rate, cell.figures.success_interval)
    return f"{rate} of {len(cell.attacked):,}"


def _queries(cell: Cell) -> str:
    if not cell.figures:
        return "-"
    mean, interval = number(cell.figures.mean_queries), cell.queries_interval
    return f"{mean} ({number(interval[0])}–{number(interval[1])})" if interval else mean


def _caption(table: Table, cells: Sequence[Cell]) -> str:
    options = Options(**table.options)
    parts = [goal_of(cells[0]).capitalize()]
    if "eps" not in table.sweep and "norm" not in table.sweep:
        threat = Threat.parse(table.options.get("eps"), options.norm)
        parts.append(f"{threat.norm} within {radius(threat.eps, threat.norm)}")
    if table.command == "attack" and "queries" not in table.sweep:
        parts.append(f"budget {options.queries:,}")
    if table.defences != ["none"]:
        parts.append(MODES[table.options.get("defence_mode", "through")])
    caption = f"{', '.join(parts)}. Success is of the images attacked; brackets hold 95% intervals."
    if any(cell.white_box for cell in cells):
        caption += " * The victim is a surrogate too, so this is white-box and in no mean."
    return caption


def sheets(title: str, table: Table, cells: Sequence[Cell]) -> list[Sheet]:
    """One for each goal, and in a transfer table for each defence."""
    if table.command == "attack":
        return [_query_sheet(title, table, part) for part in grouped(cells, goal_of).values()]
    parts = grouped(cells, lambda cell: (cell.trial.goal, cell.trial.defence))
    return [_transfer_sheet(title, table, part) for part in parts.values()]


def _query_sheet(title: str, table: Table, cells: Sequence[Cell]) -> Sheet:
    measures: dict[str, Callable[[Cell], str]] = {}
    if any(cell.trial.options["queries"] > 1 for cell in cells):
        measures["mean queries"] = _queries
    if any(contender.train for contender in table.attacks):
        measures["reconstruction error"] = lambda cell: number(cell.reconstruction_error)
    columns = grouped(cells, lambda cell: column_of(table, cell))
    header = [text for column in columns for text in (f"{column}: success", *measures)]
    sheet = Sheet(title, _caption(table, cells), ["attack", *header], 1)
    for line, found in grouped(cells, lambda cell: _line_of(table, cell)).items():
        sheet.lines.append([line])
        for cell in found:
            sheet.lines[-1] += [
                sheet.marked(_success(cell), cell),
                *(measure(cell) for measure in measures.values()),
            ]
    blanks = [""] * len(measures)
    accuracies = [text for column in columns.values() for text in (_accuracy(column), *blanks)]
    sheet.lines.append(["clean accuracy", *accuracies])
    return sheet


def _transfer_sheet(title: str, table: Table, cells: Sequence[Cell]) -> Sheet:
    columns = grouped(cells, lambda cell: column_of(table, cell))
    header = ["surrogate", "attack", *columns, "black-box mean", "passes"]
    sheet = Sheet(title, _caption(table, cells), header, 2)
    for names, found in grouped(cells, lambda c: (str(c.trial.source), _line_of(table, c))).items():
        mean = mean_success(found)
        passes = next((cell.figures.mean_surrogate_passes for cell in found if cell.figures), None)
        rates = [sheet.marked(_success(cell), cell) for cell in found]
        sheet.lines.append([*names, *rates, share(*mean[:2]) if mean else "-", number(passes)])
    if table.defences != ["none"] or not table.all_correct:
        sheet.lines.append(["", "clean accuracy", *map(_accuracy, columns.values()), "", ""])
    return sheet


def _accuracy(column: Sequence[Cell]) -> str:
    """Behind the column's defence, from its first run that has one."""
    for cell in column:
        if judged := [row for row in cell.rows if row.status != "error"]:
            right = sum(row.status != "clean_error" for row in judged)
            return f"{share(right / len(judged), wilson(right, len(judged)))} of {len(judged):,}"
    return "-"
