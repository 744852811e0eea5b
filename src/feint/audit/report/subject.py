"""One victim of one run: what a report compares."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feint.audit.report.words import MODES, counted, radius, short
from feint.audit.run import Run
from feint.audit.summary import Figures, Row, Verdict, worst_rows


@dataclass(frozen=True, eq=False)
class Subject:
    run: Run
    victim: str
    title: str
    brief: str
    """Only what tells it from the others."""
    verdicts: Sequence[Verdict]
    """One for each radius, the largest last."""
    summary: Sequence[Figures]

    @property
    def settings(self) -> dict[str, Any]:
        return self.run.manifest["settings"]

    @property
    def transfer(self) -> bool:
        return self.settings["command"] == "transfer"

    @property
    def labelled(self) -> bool:
        """Released run folders do not say, and are taken to be."""
        return self.run.manifest.get("labelled", True)

    def at_largest(self, eps: float | None) -> bool:
        return eps in (None, self.settings["eps"])

    @property
    def verdict(self) -> Verdict | None:
        return next((one for one in self.verdicts if self.at_largest(one.eps)), None)

    @cached_property
    def rows(self) -> list[Row]:
        """At the largest radius."""
        return [r for r in self.run.rows if r.victim == self.victim and self.at_largest(r.eps)]

    @cached_property
    def deciding(self) -> list[Row]:
        """The worst row of each image, as in the verdict."""
        return worst_rows(
            r for r in self.rows if not (self.transfer and self.white_box(r.surrogate))
        )

    def white_box(self, surrogate: str | None) -> bool:
        return [surrogate, self.victim] in self.run.manifest["white_box"]

    @cached_property
    def targeted(self) -> bool:
        return self.settings["target"] is not None or any(r.target is not None for r in self.rows)

    def radius(self, eps: float | None = None) -> str:
        return radius(self.settings["eps"] if eps is None else eps, self.settings["norm"])

    def name(self, label: int | str | None) -> str:
        return "no class" if label is None else self.run.class_name(self.victim, label)[:100]

    @property
    def defences(self) -> str:
        return " + ".join(short(one["name"]) for one in self.settings.get("defences") or ())

    @property
    def afterwards(self) -> bool:
        return bool(self.defences) and self.settings["defence_mode"] == "afterwards"

    @property
    def goal(self) -> str:
        if count := self.settings.get("remove_top"):
            return f"remove the top {counted(count, 'tag')}"
        if not self.targeted:
            return "untargeted"
        target = self.settings["target"]
        if target is None:
            return "a target for each image"
        aims = {row.target for row in self.rows if row.target is not None}
        fixed = len(aims) == 1 and target not in ("runner-up", "random")
        return f"target: {self.name(aims.pop()) if fixed else target}"

    @property
    def conditions(self) -> list[str]:
        """The threat that the figures hold for."""
        settings = self.settings
        norm = {"linf": "L∞", "l2": "L2"}[settings["norm"]]
        budget = f"budget {counted(settings['queries'], 'query', 'queries')}"
        found = [
            counted(settings["images"]["count"], "image"),
            f"{norm} within {self.radius()}",
            self.goal,
            "transfer, one try an example" if self.transfer else budget,
            counted(held, "surrogate") if (held := len(settings["surrogates"])) else "no surrogate",
        ]
        if self.white_box(None):
            found.append("white-box: a surrogate has the victim's weights")
        if data := settings["surrogate_data"]:
            found.append(f"the adversary had {counted(data['count'], 'labelled image')}")
        if self.defences:
            found.append(f"{self.defences}: {MODES[settings['defence_mode']]}")
        return found


def run_titles(runs: Sequence[Run]) -> list[str]:
    """Folder names, or the whole paths where those are alike."""
    names = Counter(run.path.resolve().name for run in runs)
    return [
        name if names[name := run.path.resolve().name] == 1 else run.path.as_posix() for run in runs
    ]


def subjects_of(runs: Sequence[Run]) -> list[Subject]:
    found = []
    every = {model["name"] for run in runs for model in run.manifest["settings"]["victims"]}
    for run, folder in zip(runs, run_titles(runs), strict=True):
        victims = [record["name"] for record in run.manifest["settings"]["victims"]]
        verdicts, summary = sorted(run.verdicts, key=lambda one: one.eps or 0), run.summary
        shortened = Counter(map(short, victims))
        for victim in victims:
            title = short(victim) if shortened[short(victim)] == 1 else victim
            title = title if len(runs) == 1 else f"{folder} ({title})"
            found.append(
                Subject(
                    run,
                    victim,
                    title,
                    folder if len(every) == 1 < len(runs) else title,
                    [verdict for verdict in verdicts if verdict.victim == victim],
                    [figures for figures in summary if figures.victim == victim],
                )
            )
    return found
