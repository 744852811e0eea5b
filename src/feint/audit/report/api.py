"""`feint.report`, and the table that a run shows in a notebook."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from feint.audit.report import breakdown, prose, words
from feint.audit.report.export import rows_csv
from feint.audit.report.gallery import exhibits
from feint.audit.report.subject import run_titles, subjects_of
from feint.audit.run import MANIFEST, RESULTS, SUMMARY, Run
from feint.core.errors import Refusal, describe

PAGE = "report.html"
_LONGEST = 600
"""Characters of one name or message. An open vocabulary may hold anything."""

RunLike = Run | str | Path


def report(
    runs: RunLike | Sequence[RunLike],
    out: str | Path | None = None,
    *,
    csv: str | Path | None = None,
) -> Path:
    """Write one HTML page, which needs no network, on a run or on several side by side.

    Without `out` it is report.html, in the run's folder or for several runs in the current one.
    `csv` also writes their rows to a file for spreadsheets.
    """
    given = [runs] if isinstance(runs, Run | str | Path) else runs
    opened = [run if isinstance(run, Run) else Run.open(run) for run in given]
    opened = [*{run.path.resolve(): run for run in opened}.values()]
    if not opened:
        raise Refusal("report needs at least one run folder")
    page = Path(out or (opened[0].path / PAGE if len(opened) == 1 else PAGE))
    files = [(page, _page(opened)), *([(Path(csv), rows_csv(opened))] if csv else [])]
    taken = {(run.path / name).resolve() for run in opened for name in (MANIFEST, RESULTS, SUMMARY)}
    for path, _ in files:
        if path.resolve() in taken:
            raise Refusal(f"'{path}' is part of a run, or is named twice: choose another file")
        taken.add(path.resolve())
    for path, text in files:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode(errors="replace"))
        except OSError as error:
            raise Refusal(f"cannot write '{path}' ({describe(error)}): name a file") from None
    return page


def notebook_table(run: Run) -> str:
    """The verdict and each attack's figures, as a fragment of HTML."""
    subjects = subjects_of([run])
    return _templates().get_template("notebook.html").render(run=run, subjects=subjects)


def _page(runs: Sequence[Run]) -> str:
    subjects = subjects_of(runs)
    limits = [[*prose.untested(subject)] for subject in subjects]
    untested = {
        line: [s.brief for s, own in zip(subjects, limits, strict=True) if line in own]
        for lines in limits
        for line in lines
    }
    template = _templates().get_template("page.html")
    return template.render(
        runs=[*zip(run_titles(runs), runs, strict=True)],
        subjects=subjects,
        untested=untested,
        exhibits=exhibits(subjects),
    )


def _shown(value: Any) -> Any:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return words.printable(value[:_LONGEST]) + "…" * (len(value) > _LONGEST)


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("feint.audit.report"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"words": words, "prose": prose, "breakdown": breakdown}
    return environment
