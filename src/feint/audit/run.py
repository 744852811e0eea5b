"""A run folder, read back."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from feint.audit.summary import Figures, Row, Verdict, summarise, verdicts, warnings
from feint.core.errors import Refusal, describe

FORMAT = 2
MANIFEST, RESULTS, SUMMARY = "manifest.json", "results.jsonl", "summary.json"


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["feint_format"] > FORMAT
    except OSError, ValueError, KeyError, TypeError:
        raise Refusal(f"'{folder}' is not a run folder: it has no {MANIFEST} from feint") from None
    if newer:
        raise Refusal(f"'{folder}' was written by a newer feint: upgrade to read it")
    return manifest


def read_rows(folder: Path) -> tuple[list[Row], int]:
    """The rows, and how many bytes they fill. A last line that a kill tore is not among them."""
    path = folder / RESULTS
    content = path.read_bytes() if path.exists() else b""
    whole = content[: content.rfind(b"\n") + 1]
    try:
        return [Row.model_validate_json(line) for line in whole.splitlines()], len(whole)
    except ValidationError as error:
        raise Refusal(f"{path} is damaged; remove the bad line: {describe(error)}") from None


@dataclass(frozen=True, repr=False)
class Run:
    """The result of `attack` or `transfer`. Every figure is computed from the folder's rows."""

    path: Path
    manifest: dict[str, Any]
    rows: list[Row]

    @classmethod
    def open(cls, path: str | Path) -> Self:
        return cls(Path(path), read_manifest(Path(path)), read_rows(Path(path))[0])

    @property
    def complete(self) -> bool:
        return len(self.rows) == self.manifest["expected_rows"]

    @property
    def summary(self) -> list[Figures]:
        """One entry for each attack, victim and radius, and each surrogate of a transfer run."""
        return summarise(self.rows)

    @property
    def verdicts(self) -> list[Verdict]:
        """For each victim and radius, the worst case of each image over the black-box attacks."""
        own = [pair for pair in self.manifest["white_box"] if pair[0] is not None]
        return verdicts(row for row in self.rows if [row.surrogate, row.victim] not in own)

    @property
    def findings(self) -> list[str]:
        """What the preflight noticed."""
        return self.manifest.get("findings", [])

    @property
    def warnings(self) -> list[str]:
        unfinished = ["the run is unfinished: give the same command again to resume it"]
        return unfinished * (not self.complete) + warnings(self.rows) + self.findings

    @property
    def command(self) -> str | None:
        """The command that repeats the run, unless it was given Python objects."""
        words = self.manifest.get("command")
        return words and shlex.join([*words, "--out", self.path.name])

    def class_name(self, victim: str, label: int | str | None) -> str:
        names = self.manifest.get("class_names", {}).get(victim) or []
        return names[label] if isinstance(label, int) and 0 <= label < len(names) else str(label)

    def passes(self, robust_accuracy: float) -> bool:
        """Whether every verdict reaches this, even if all the images with errors were fooled."""
        floors = [verdict.robust_floor for verdict in self.verdicts]
        reached = all(floor is not None and floor >= robust_accuracy for floor in floors)
        return self.complete and bool(floors) and reached

    def overview(self) -> dict[str, Any]:
        """What `summary.json` holds."""
        return {
            "complete": self.complete,
            "warnings": self.warnings,
            "verdicts": [verdict.model_dump(mode="json") for verdict in self.verdicts],
            "results": [figures.model_dump(mode="json") for figures in self.summary],
        }

    def __repr__(self) -> str:
        lines = (
            f"\n  {f.attack} on {f.victim}: fooled {f.fooled} of {f.fooled + f.resisted}"
            for f in self.summary
        )
        return f"Run('{self.path}')" + "".join(lines)

    def _repr_html_(self) -> str:
        from feint.audit.report.api import notebook_table

        return notebook_table(self)
