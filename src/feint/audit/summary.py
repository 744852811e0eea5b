"""A run's rows, and the figures that are computed from them."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Status = Literal["fooled", "resisted", "clean_error", "skipped", "error"]
Key = tuple[str, str, str, str | None, float | None]
Fields = dict[str, Any]
"""A row without its key."""
_WORST_FIRST = ("clean_error", "fooled", "error", "resisted", "skipped")


class Row(BaseModel):
    """One image, attack and victim: a line of `results.jsonl`."""

    model_config = ConfigDict(frozen=True)

    image: str
    attack: str
    victim: str
    surrogate: str | None = None
    eps: float | None = None
    status: Status
    reason: str | None = None
    label: int | str | None = None
    target: int | str | None = None
    prediction: int | str | None = None
    queries: int = 0
    overhead_queries: int = 0
    earlier_queries: int = 0
    surrogate_passes: int = 0
    seconds: float = 0.0
    distance: float | None = None
    l2: float | None = None
    clean_file: str | None = None
    adversarial_file: str | None = None

    @property
    def key(self) -> Key:
        return self.image, self.attack, self.victim, self.surrogate, self.eps

    @property
    def cost(self) -> int:
        """The queries that the verdict took, also where a smaller radius paid for them."""
        return self.queries + self.earlier_queries

    def with_larger(self, radii: Sequence[float] | None) -> list[Row]:
        """This row, and if it is a success, the same at each larger radius for no more queries."""
        larger = [eps for eps in radii or () if self.status == "fooled" and eps > (self.eps or 0)]
        reused = {"queries": 0, "overhead_queries": 0, "earlier_queries": self.cost}
        return [self, *(self.model_copy(update=reused | {"eps": eps}) for eps in larger)]


class Figures(BaseModel):
    """One attack on one victim. A figure with nothing to average over is None, never 0."""

    attack: str
    victim: str
    surrogate: str | None
    eps: float | None
    fooled: int
    resisted: int
    clean_error: int
    skipped: int
    error: int
    success_rate: float | None
    success_interval: tuple[float, float] | None
    clean_accuracy: float | None
    robust_accuracy: float | None
    mean_queries: float | None
    mean_queries_of_successes: float | None
    median_queries_of_successes: float | None
    mean_l2: float | None
    mean_surrogate_passes: float | None
    mean_seconds: float | None
    total_queries: int


class Verdict(BaseModel):
    """One victim at one radius, with each image at its worst over the attacks."""

    victim: str
    eps: float | None
    images: int
    fooled: int
    resisted: int
    errors: int
    clean_accuracy: float | None
    clean_interval: tuple[float, float] | None
    robust_accuracy: float | None
    robust_interval: tuple[float, float] | None
    robust_floor: float | None
    """The robust accuracy if every image with an error were fooled."""
    success_rate: float | None
    success_interval: tuple[float, float] | None


def wilson(successes: int, trials: int) -> tuple[float, float] | None:
    """The 95% score interval of a proportion."""
    if not trials:
        return None
    z = 1.959964
    centre = (successes + z * z / 2) / (trials + z * z)
    half = z * math.sqrt(successes * (1 - successes / trials) + z * z / 4) / (trials + z * z)
    return max(0.0, centre - half), min(1.0, centre + half)


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return statistics.fmean(values) if values else None


def figures(rows: Sequence[Row]) -> Figures:
    count = Counter(row.status for row in rows)
    fooled = [row for row in rows if row.status == "fooled"]
    attacked = [row for row in rows if row.status in ("fooled", "resisted")]
    judged = [row for row in rows if row.status not in ("skipped", "error")]
    return Figures(
        attack=rows[0].attack,
        victim=rows[0].victim,
        surrogate=rows[0].surrogate,
        eps=rows[0].eps,
        fooled=count["fooled"],
        resisted=count["resisted"],
        clean_error=count["clean_error"],
        skipped=count["skipped"],
        error=count["error"],
        success_rate=_mean(row.status == "fooled" for row in attacked),
        success_interval=wilson(len(fooled), len(attacked)),
        clean_accuracy=_mean(row.status != "clean_error" for row in rows if row.status != "error"),
        robust_accuracy=_mean(row.status == "resisted" for row in judged),
        mean_queries=_mean(row.cost for row in attacked),
        mean_queries_of_successes=_mean(row.cost for row in fooled),
        median_queries_of_successes=statistics.median(r.cost for r in fooled) if fooled else None,
        mean_l2=_mean(row.l2 for row in fooled if row.l2 is not None),
        mean_surrogate_passes=_mean(row.surrogate_passes for row in attacked),
        mean_seconds=_mean(row.seconds for row in attacked),
        total_queries=sum(row.queries + row.overhead_queries for row in rows),
    )


def summarise(rows: Iterable[Row]) -> list[Figures]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.key[1:]].append(row)
    order = {key[:3]: place for place, key in reversed([*enumerate(groups)])}
    keys = sorted(groups, key=lambda key: (order[key[:3]], key[3] or 0))
    return [figures(groups[key]) for key in keys]


def worst_rows(rows: Iterable[Row]) -> list[Row]:
    """The deciding row of each image, victim and radius. An error outweighs resisting."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.image, row.victim, row.eps].append(row)
    return [
        min(group, key=lambda row: (_WORST_FIRST.index(row.status), row.cost))
        for group in groups.values()
    ]


def verdicts(rows: Iterable[Row]) -> list[Verdict]:
    groups = defaultdict(list)
    for row in worst_rows(rows):
        groups[row.victim, row.eps].append(row)
    order = {victim: place for place, (victim, _) in enumerate(groups)}
    keys = sorted(groups, key=lambda key: (order[key[0]], key[1] or 0))
    return [_verdict(groups[key]) for key in keys]


def _verdict(rows: Sequence[Row]) -> Verdict:
    found = figures(rows)
    answered = len(rows) - found.error
    return Verdict(
        **found.model_dump(include=set(Verdict.model_fields)),
        images=len(rows),
        errors=found.error,
        clean_interval=wilson(answered - found.clean_error, answered),
        robust_interval=wilson(found.resisted, answered - found.skipped),
        robust_floor=_mean(row.status == "resisted" for row in rows if row.status != "skipped"),
    )


def warnings(rows: Sequence[Row]) -> list[str]:
    """Reasons to doubt the figures."""
    found = []
    if errors := [row for row in rows if row.status == "error"]:
        reason, _ = Counter(row.reason for row in errors).most_common(1)[0]
        found.append(
            f"{len(errors)} of {len(rows)} rows are errors, and are left out of every rate. "
            f"Most often: {reason}"
        )
    for victim in dict.fromkeys(row.victim for row in rows):
        judged = {r.image: r.status for r in rows if r.victim == victim and r.status != "error"}
        wrong = sum(status == "clean_error" for status in judged.values())
        if wrong > 0.7 * len(judged):
            found.append(
                f"{victim} is wrong on {wrong} of {len(judged)} clean images: check the labels' "
                "order, --label-base, and that the model takes pixels in [0, 1]"
            )
    return found
