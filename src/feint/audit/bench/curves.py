"""A table's charts: success against queries, or both against the swept setting."""

from collections.abc import Callable, Iterator, Sequence

from feint.audit.bench.cells import Cell, Interval, mean_success
from feint.audit.bench.sheets import column_of, goal_of, grouped
from feint.audit.bench.suite import Table
from feint.audit.report.charts import Axis, Chart, Point, Series, success_against_queries

Measure = Callable[[Sequence[Cell]], tuple[float, Interval | None] | None]


def _success(cells: Sequence[Cell]) -> tuple[float, Interval | None] | None:
    if len(cells) > 1:
        return mean[:2] if (mean := mean_success(cells)) else None
    found = cells[0].figures
    return (found.success_rate or 0, found.success_interval) if found else None


def _queries(cells: Sequence[Cell]) -> tuple[float, Interval | None] | None:
    found = cells[0].figures
    return (found.mean_queries or 0, cells[0].queries_interval) if found else None


def curves(table: Table, cells: Sequence[Cell]) -> Iterator[Chart]:
    """Cells without a figure are left out, never drawn at zero."""
    for title, part in _panels(table, cells).items():
        searched = table.command == "attack" and any(c.trial.options["queries"] > 1 for c in part)
        if not any(cell.figures for cell in part):
            continue
        if table.sweep:
            yield _against_sweep(title, table, part, Axis("success", "share"), _success)
            if searched:
                yield _against_sweep(title, table, part, Axis("mean queries"), _queries)
        elif searched:
            lines = {c.trial.line: (c.attacked, c.trial.options["queries"]) for c in part}
            yield success_against_queries(title, lines)


def _panels(table: Table, cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    def source(cell: Cell) -> str:
        return f" from {cell.trial.source}" if cell.trial.source else ""

    def pooled(cell: Cell) -> str:
        defence = "" if cell.trial.defence == "none" else f", {cell.trial.defence}"
        return f"Black-box mean{source(cell)}{defence}, {goal_of(cell)}"

    panels = grouped(cells, lambda c: f"{column_of(table, c)}{source(c)}, {goal_of(c)}")
    if table.command == "attack":
        return panels
    black_box = {title: part for title, part in panels.items() if not part[0].white_box}
    return (grouped(cells, pooled) if len(black_box) > 1 else {}) | black_box


def _against_sweep(
    title: str, table: Table, cells: Sequence[Cell], y: Axis, measure: Measure
) -> Chart:
    ((key, values),) = table.sweep.items()
    numeric = all(isinstance(value, int | float) for value in values)
    places = {value: float(value) if numeric else i for i, value in enumerate(values)}
    series = []
    for line, part in grouped(cells, lambda cell: cell.trial.line).items():
        points = [
            Point(x, *found)
            for value, same in grouped(part, lambda cell: cell.trial.value).items()
            if (found := measure(same))
            for x in (places.values() if value is None else [places[value]])
        ]
        style = "level" if part[0].trial.value is None else "points"
        series.append(Series(line, sorted(points, key=lambda point: point.x), style))  # type: ignore[arg-type]
    ticks = {x: str(value) for value, x in places.items()}
    return Chart(title, Axis(key, ticks=ticks), y, series)
