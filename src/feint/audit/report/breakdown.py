"""The figures by radius, by queries, by class and by surrogate."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from feint.audit.report.charts import Axis, Chart, Point, Series, success_against_queries
from feint.audit.report.subject import Subject
from feint.audit.report.words import short
from feint.audit.summary import Figures, Row, figures

_MOST_CLASSES = 2000
"""Lines of all class tables together, which keeps the page small."""


def robustness_curves(subjects: Sequence[Subject]) -> list[Chart]:
    """One for each norm in which a run has several radii."""
    by_norm = defaultdict(list)
    for subject in subjects:
        if subject.settings.get("radii"):
            by_norm[subject.settings["norm"]].append(subject)
    charts = []
    for group in by_norm.values():
        ticks = {eps: s.radius(eps) for s in group for eps in s.settings["radii"]} | {0: "0"}
        series = [Series(subject.brief, _accuracies(subject)) for subject in group]
        title = "Accuracy under attack, by radius"
        charts.append(Chart(title, Axis("radius", ticks=ticks), Axis("accuracy", "share"), series))
    return charts


def _accuracies(subject: Subject) -> list[Point]:
    judged = [verdict for verdict in subject.verdicts if verdict.fooled + verdict.resisted]
    return [
        *(Point(0, one.clean_accuracy or 0, one.clean_interval) for one in judged[:1]),
        *(Point(one.eps or 0, one.robust_accuracy or 0, one.robust_interval) for one in judged),
    ]


def query_curves(subjects: Sequence[Subject]) -> list[Chart]:
    charts = []
    for subject in subjects:
        if not subject.transfer:
            lines: dict[str, tuple[list[Row], int]] = {
                attack: ([], subject.settings["queries"]) for attack in subject.settings["attacks"]
            }
            for row in subject.rows:
                lines[row.attack][0].append(row)
            named = {short(attack): line for attack, line in lines.items()}
            charts.append(
                success_against_queries(subject.brief, named if len(named) == len(lines) else lines)
            )
    return [chart for chart in charts if chart.series]


def within_budgets(subject: Subject) -> dict[int, list[float | None]]:
    """Each attack's success within 1, 10, 100 and so on queries, up to the run's budget."""
    most = subject.settings["queries"]
    budgets = dict.fromkeys([*(10**power for power in range(len(str(most)))), most])
    attacked = [
        [row for row in subject.rows if row.attack == name and row.status in ("fooled", "resisted")]
        for name in subject.settings["attacks"]
    ]

    def success(rows: list[Row], budget: int) -> float | None:
        fooled = sum(row.status == "fooled" and row.cost <= budget for row in rows)
        return fooled / len(rows) if rows else None

    return {budget: [success(rows, budget) for rows in attacked] for budget in budgets}


@dataclass(frozen=True)
class ClassLine:
    name: str
    images: int
    figures: Figures
    becomes: str
    """The answer that fooled images got most often."""


@dataclass(frozen=True)
class ClassTable:
    title: str
    lines: list[ClassLine]
    left_out: int


def class_tables(subjects: Sequence[Subject]) -> list[ClassTable]:
    """The weakest classes come first, and those in which nothing was attacked last."""
    tables = []
    for subject in subjects:
        groups = defaultdict(list)
        for row in subject.deciding:
            groups[row.label].append(row)
        groups.pop(None, None)
        ranked = sorted(groups.values(), key=_weakness)[: max(1, _MOST_CLASSES // len(subjects))]
        lines = [
            ClassLine(
                subject.name(rows[0].label), len(rows), figures(rows), _becomes(subject, rows)
            )
            for rows in ranked
        ]
        tables.append(ClassTable(subject.brief, lines, len(groups) - len(lines)))
    return [table for table in tables if table.lines]


def _weakness(rows: Sequence[Row]) -> tuple[float, int, str]:
    fooled, resisted = (sum(row.status == kind for row in rows) for kind in ("fooled", "resisted"))
    return resisted / (fooled + resisted) if fooled + resisted else 2, -fooled, str(rows[0].label)


def _becomes(subject: Subject, rows: Sequence[Row]) -> str:
    answers = Counter(subject.name(row.prediction) for row in rows if row.status == "fooled")
    return min(answers, key=lambda name: (-answers[name], name), default="-")


@dataclass(frozen=True)
class Matrix:
    """Success from each surrogate and attack on each victim of a transfer run."""

    victims: Sequence[Subject]
    lines: dict[tuple[str, str], list[Figures | None]]


def matrices(subjects: Sequence[Subject]) -> list[Matrix]:
    by_run = defaultdict(list)
    for subject in subjects:
        if subject.transfer:
            by_run[id(subject.run)].append(subject)
    found = []
    for victims in by_run.values():
        settings = victims[0].settings
        known = [
            {(f.surrogate, f.attack): f for f in victim.summary if victim.at_largest(f.eps)}
            for victim in victims
        ]
        keys = [(s, attack) for s in settings["surrogate_sets"] for attack in settings["attacks"]]
        found.append(Matrix(victims, {key: [one.get(key) for one in known] for key in keys}))
    return found
