"""Results as the terminal shows them."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from feint.audit.catalogue import Entry
    from feint.audit.run import Run
    from feint.audit.summary import Figures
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
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    _print(table)


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _short(name: str | None) -> str:
    """A model's or an attack's name without the folders in it."""
    return re.sub(r"[^=:,]*/(?=[^/,]*\.(py|safetensors)\b)", "", str(name))


def show_run(run: Run, each_image: bool = False) -> None:
    settings = run.manifest["settings"]
    eps = (
        f"{settings['eps'] * 255:.3g}/255" if settings["norm"] == "linf" else f"{settings['eps']:g}"
    )
    goal = "targeted" if any(row.target is not None for row in run.rows) else "untargeted"
    _print(f"{settings['images']['count']} images, {goal}, {settings['norm']} within {eps}")
    if data := settings["surrogate_data"]:
        _print(f"The adversary also had {data['count']} labelled images of the model's classes.")
    if each_image:
        _image_table(run)
    if settings["command"] == "transfer":
        _transfer_table(run)
    else:
        _attack_table(run)
    for warning in run.warnings:
        _print(f"Warning: {warning}")
    _print(f"The run is in {run.path}")


def _image_table(run: Run) -> None:
    from feint.core.classes import imagenet

    def title(index: int | None) -> str | None:
        return None if index is None else imagenet().title(index)

    rows = ((r.image, r.status, title(r.label), title(r.prediction), r.queries) for r in run.rows)
    _table(["image", "status", "clean answer", "final answer", "queries"], sorted(rows), names=4)


def _attack_table(run: Run) -> None:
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

    summary = run.summary
    columns = [column(figures) for figures in summary]
    rows = ([name, *(cells[name] for cells in columns)] for name in columns[0])
    _table([_short(summary[0].victim), *(_short(f.attack) for f in summary)], rows)


def _transfer_table(run: Run) -> None:
    """Success rates, with a line for each attack and surrogate and a column for each victim."""
    settings, white_box = run.manifest["settings"], run.manifest["white_box"]
    victims = [victim["name"] for victim in settings["victims"]]
    found = {(f.attack, f.surrogate, f.victim): f for f in run.summary}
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
            lines.append([_short(surrogate), attack, *cells, mean, passes])
    counts = (f.fooled + f.resisted for f in (found[attack, surrogate, v] for v in victims))
    lines.append(["images attacked", "", *map(str, counts), "", ""])
    _table(["surrogate", "attack", *map(_short, victims), "mean", "passes"], lines, names=2)
    if white_box:
        _print("* The victim is a surrogate too, so this is white-box and not in the mean.")


def show_training(record: dict[str, Any], out: Path) -> None:
    _print(
        f"Trained for {record['steps']} steps in {record['seconds'] / 60:.1f} minutes. "
        f"Reconstruction error (L2): {record['reconstruction_error']:.2f}.\n"
        f"Use it with --attack difattack:weights={out}"
    )


def show_verification(result: Verification) -> None:
    for problem in result.problems:
        _print(problem)
    model = "this other model" if result.other_model else "the model"
    _print(f"{result.fooling} of {result.checked} saved examples are within eps and fool {model}.")


def show_attacks(entries: Sequence[Entry]) -> None:
    def settings(entry: Entry) -> str:
        return " ".join(key if v is None else f"{key}={v}" for key, v in entry.settings.items())

    rows = ((e.name, e.kind, e.description.splitlines()[0], settings(e)) for e in entries)
    if len(entries) == 1:
        _print(f"{entries[0].description}\n\nSettings: {settings(entries[0])}")
    else:
        _table(["attack", "kind", "method", "settings"], rows, names=4)
