"""What a trial found on one victim."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from feint.audit.bench.grid import Trial
from feint.audit.run import Run
from feint.audit.summary import Figures, Row, figures, wilson

Interval = tuple[float, float]
_RESAMPLES = 2000


@dataclass(frozen=True)
class Cell:
    trial: Trial
    victim: str
    rows: Sequence[Row] = ()
    run: Path | None = None
    white_box: bool = False
    refusal: str | None = None
    reconstruction_error: float | None = None

    @functools.cached_property
    def attacked(self) -> list[Row]:
        return [row for row in self.rows if row.status in ("fooled", "resisted")]

    @functools.cached_property
    def figures(self) -> Figures | None:
        """None unless an image was attacked. `problem` then says why."""
        return figures(self.rows) if self.attacked else None

    @property
    def problem(self) -> str | None:
        """Why there is no figure, or which images it leaves out."""
        if self.refusal:
            return f"could not run: {self.refusal}"
        if errors := Counter(row.reason for row in self.rows if row.status == "error"):
            return (
                f"{errors.total()} of {len(self.rows)} images are errors, and are left out. "
                f"Most often: {errors.most_common(1)[0][0]}"
            )
        if not self.attacked:
            return "no image was attacked: each was wrong already, or of the target class"
        return None

    @functools.cached_property
    def queries_interval(self) -> Interval | None:
        """Of the mean, by the percentile bootstrap, since a few hard images skew it."""
        if len(self.attacked) < 2:
            return None
        queries = np.sort([row.queries for row in self.attacked])
        generator = np.random.default_rng(0)
        means = [generator.choice(queries, len(queries)).mean() for _ in range(_RESAMPLES)]
        low, high = np.quantile(means, [0.025, 0.975])
        return float(low), float(high)


def cells_of(trial: Trial, run: Run, reconstruction_error: float | None) -> list[Cell]:
    white_box = {victim for _, victim in run.manifest["white_box"]}
    return [
        Cell(
            trial,
            name,
            [row for row in run.rows if row.victim == record["name"]],
            run.path,
            record["name"] in white_box,
            reconstruction_error=reconstruction_error,
        )
        for name, record in zip(trial.victims, run.manifest["settings"]["victims"], strict=True)
    ]


def mean_success(cells: Sequence[Cell]) -> tuple[float, Interval, int] | None:
    """Over a transfer run's black-box victims, and only if each of them has a figure.

    The victims share their images, so the interval counts each image once.
    """
    cells = [cell for cell in cells if not cell.white_box]
    rates = [c.figures.fooled / len(c.attacked) for c in cells if c.figures]
    if not rates or len(rates) < len(cells):
        return None
    mean, images = sum(rates) / len(rates), min(len(cell.attacked) for cell in cells)
    interval = wilson(mean * images, images)  # type: ignore[arg-type]
    assert interval
    return mean, interval, images
