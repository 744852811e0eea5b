"""Results as the terminal shows them."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from feint.audit.report.words import MODES, printable, radius, share, short

if TYPE_CHECKING:
    from feint.audit.bench.api import Bench
    from feint.audit.catalogue import Entry
    from feint.audit.run import Run
    from feint.audit.summary import Figures, Row
    from feint.audit.verify import Verification


def _print(content: Any) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    console.print(content, soft_wrap=isinstance(content, str))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < names else "right", overflow="fold")
    for row in rows:
        table.add_row(*("-" if cell is None else printable(cell) for cell in row))
    _print(table)


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def show_run(run: Run, each_image: bool = False) -> None:
    settings = run.manifest["settings"]
    radii = ", ".join(_radius(run, eps) for eps in settings.get("radii") or [None])
    goal = "targeted" if any(row.target is not None for row in run.rows) else "untargeted"
    if top := settings.get("remove_top"):
        goal = f"removing the top {top}"
    _print(f"{settings['images']['count']} images, {goal}, {settings['norm']} within {radii}")
    if defences := settings.get("defences"):
        names = ", ".join(short(defence["name"]) for defence in defences)
        _print(f"Defended by {names}: {MODES[settings['defence_mode']]}.")
    if data := settings["surrogate_data"]:
        _print(f"The adversary also had {data['count']} labelled images of the model's classes.")
    if each_image:
        _image_table(run)
    for eps in settings.get("radii") or [None]:
        if eps is not None:
            _print(f"\nWithin {_radius(run, eps)}:")
        summary = [figures for figures in run.summary if figures.eps == eps]
        (_transfer_table if settings["command"] == "transfer" else _attack_table)(run, summary)
    for verdict in run.verdicts:
        _print(
            f"{short(verdict.victim)} within {_radius(run, verdict.eps)}, each image at its worst: "
            f"robust accuracy {share(verdict.robust_accuracy, verdict.robust_interval)}"
        )
    for warning in run.warnings:
        _print(f"Warning: {warning}")
    _print(f"The run is in {run.path}, with report.html")


def _radius(run: Run, eps: float | None) -> str:
    settings = run.manifest["settings"]
    return radius(settings["eps"] if eps is None else eps, settings["norm"])


def _image_table(run: Run) -> None:
    def title(row: Row, label: int | str | None) -> str:
        return run.class_name(row.victim, label)

    rows = (
        (r.image, r.status, title(r, r.label), title(r, r.prediction), r.queries) for r in run.rows
    )
    _table(["image", "status", "clean answer", "final answer", "queries"], sorted(rows), names=4)


def _attack_table(run: Run, summary: Sequence[Figures]) -> None:
    def column(f: Figures) -> dict[str, object]:
        low, high = f.success_interval or (None, None)
        return {
            "fooled": f"{f.fooled} of {f.fooled + f.resisted}",
            "success": _shown(f.success_rate, ".1%"),
            "95% interval": None if low is None else f"{low:.1%} to {high:.1%}",
            "clean accuracy": _shown(f.clean_accuracy, ".1%"),
            "robust accuracy": _shown(f.robust_accuracy, ".1%"),
            "mean queries": _shown(f.mean_queries, ".1f"),
            "  of successes": _shown(f.mean_queries_of_successes, ".1f"),
            "  their median": _shown(f.median_queries_of_successes, "g"),
            "mean L2 distortion": _shown(f.mean_l2, ".2f"),
            "surrogate passes an image": _shown(f.mean_surrogate_passes, ".0f"),
            "seconds an image": _shown(f.mean_seconds, ".2f"),
            "wrong, skipped, errors": f"{f.clean_error}, {f.skipped}, {f.error}",
        }

    columns = [column(figures) for figures in summary]
    rows = ([name, *(cells[name] for cells in columns)] for name in columns[0])
    _table([short(summary[0].victim), *(short(f.attack) for f in summary)], rows)


def _transfer_table(run: Run, summary: Sequence[Figures]) -> None:
    """Success rates, with a line for each attack and surrogate and a column for each victim."""
    settings, white_box = run.manifest["settings"], run.manifest["white_box"]
    victims = [victim["name"] for victim in settings["victims"]]
    found = {(f.attack, f.surrogate, f.victim): f for f in summary}
    lines = []
    for surrogate in settings["surrogate_sets"]:
        for attack in settings["attacks"]:
            cells, rates = [], []
            for victim in victims:
                figures, own = found[attack, surrogate, victim], [surrogate, victim] in white_box
                cells.append(_shown(figures.success_rate, ".1%") + "*" * own)
                if figures.success_rate is not None and not own:
                    rates.append(figures.success_rate)
            mean = _shown(statistics.fmean(rates) if rates else None, ".1%")
            passes = _shown(figures.mean_surrogate_passes, ".0f")
            lines.append([short(surrogate), attack, *cells, mean, passes])
    counts = (f.fooled + f.resisted for f in (found[attack, surrogate, v] for v in victims))
    lines.append(["images attacked", "", *map(str, counts), "", ""])
    _table(["surrogate", "attack", *map(short, victims), "mean", "passes"], lines, names=2)
    if white_box:
        _print("* The victim is a surrogate too, so this is white-box and not in the mean.")


def show_training(record: dict[str, Any], out: Path) -> None:
    kind = record["kind"]
    result = {
        "difattack": "Reconstruction error (L2): {reconstruction_error:.2f}.",
        "cg-attack": "One sample fools a surrogate on {surrogate_success:.0%} of the first batch.",
        "nrp": "It leaves {distortion_left:.0%} of the feature distortion.",
    }[kind].format_map(record)
    _print(
        f"Trained for {record['steps']} steps in {record['seconds'] / 60:.1f} minutes. {result}\n"
        f"Use it with --{'defence' if kind == 'nrp' else 'attack'} {kind}:weights={out}"
    )


def show_bench(result: Bench) -> None:
    for sheet in result.sheets:
        _print(f"{sheet.title}\n{sheet.caption}")
        _table(sheet.header, sheet.lines, names=sheet.names)
        _print("\n".join([*sheet.notes, ""]))
    if result.missing:
        _print(f"Warning: {result.missing} cells were not measured.")
    _print(f"The tables are in {result.path}")


def show_verification(result: Verification) -> None:
    for problem in result.problems:
        _print(problem)
    model = "this other model" if result.other_model else "the model"
    _print(f"{result.fooling} of {result.checked} saved examples are within eps and fool {model}.")
    if result.clean_wrong:
        _print(f"It is wrong on the clean file of {result.clean_wrong} of them.")


def show_attacks(entries: Sequence[Entry]) -> None:
    def settings(entry: Entry) -> str:
        return " ".join(key if v is None else f"{key}={v}" for key, v in entry.settings.items())

    rows = ((e.name, e.kind, e.description.splitlines()[0], settings(e)) for e in entries)
    if len(entries) == 1:
        _print(f"{entries[0].description}\n\nSettings: {settings(entries[0])}")
    else:
        _table(["name", "kind", "method", "settings"], rows, names=4)
