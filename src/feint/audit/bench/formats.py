"""Sheets as Markdown and LaTeX, and cells as CSV records. Names stay text in each."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from feint.audit.bench.cells import Cell
from feint.audit.bench.sheets import Sheet
from feint.audit.bench.suite import Table
from feint.audit.report.words import printable

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # Else they extend a \\ before.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "–": "--",
    }
)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", printable(text))


def markdown(sheet: Sheet) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(escape_markdown, cells))} |"

    rule = "|" + "---|" * sheet.names + "--:|" * (len(sheet.header) - sheet.names)
    body = "\n".join([line(sheet.header), rule, *map(line, sheet.lines)])
    return "\n\n".join([escape_markdown(sheet.caption), body, *map(escape_markdown, sheet.notes)])


def latex(sheet: Sheet) -> str:
    """A float, for a document that loads booktabs and adjustbox."""

    def text(words: str) -> str:
        return printable(words).translate(_LATEX)

    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(text, cells)) + r" \\"

    columns = "l" * sheet.names + "r" * (len(sheet.header) - sheet.names)
    return "\n".join(
        [
            r"\begin{table*}",
            rf"\caption{{{text(f'{sheet.title}. {sheet.caption}')}}}",
            r"\centering",
            r"\begin{adjustbox}{max width=\textwidth}",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            line(sheet.header),
            r"\midrule",
            *map(line, sheet.lines),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{adjustbox}",
            *(rf"\par{{\footnotesize {text(note)}}}" for note in sheet.notes),
            r"\end{table*}",
        ]
    )


def record(table: Table, cell: Cell, folder: Path) -> dict[str, Any]:
    """A cell that has no figure has empty fields, and a `problem`."""
    trial, found = cell.trial, cell.figures.model_dump() if cell.figures else {}
    success = found.get("success_interval") or (None, None)
    queries = cell.queries_interval or (None, None)
    return {
        "attack": trial.line,
        "setting": None if trial.value is None else min(table.sweep),
        "value": trial.value,
        "victim": cell.victim,
        "surrogate": trial.source,
        "white_box": cell.white_box,
        "goal": trial.goal,
        "defence": trial.defence,
        "budget": 1 if table.command == "transfer" else trial.options["queries"],
        "attacked": len(cell.attacked),
        "fooled": found.get("fooled"),
        "errors": sum(row.status == "error" for row in cell.rows),
        "success_rate": found.get("success_rate"),
        "success_low": success[0],
        "success_high": success[1],
        "mean_queries": found.get("mean_queries"),
        "mean_queries_low": queries[0],
        "mean_queries_high": queries[1],
        **{
            key: found.get(key)
            for key in (
                "mean_queries_of_successes",
                "median_queries_of_successes",
                "mean_l2",
                "mean_surrogate_passes",
                "clean_accuracy",
            )
        },
        "reconstruction_error": cell.reconstruction_error,
        "problem": cell.problem,
        "run": cell.run and cell.run.relative_to(folder).as_posix(),
    }
