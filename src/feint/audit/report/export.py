"""Results as CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from feint.audit.run import Run
from feint.audit.summary import Row


def _inert(value: Any) -> Any:
    """Spreadsheets run a field that starts like a formula, unless an apostrophe comes first."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def csv_text(records: Sequence[Mapping[str, Any]], header: Sequence[str] = ()) -> str:
    stream = io.StringIO()
    writer = csv.DictWriter(stream, header or [*records[0]])
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in one.items()} for one in records)
    return stream.getvalue()


def rows_csv(runs: Sequence[Run]) -> str:
    """Every row, with its run folder, its radius and the names of its classes."""
    roles = ("label", "target", "prediction")
    records = [
        row.model_dump()
        | {"run": run.path.as_posix()}
        | {"eps": run.manifest["settings"]["eps"] if row.eps is None else row.eps}
        | {
            f"{role}_name": run.class_name(row.victim, label)
            for role in roles
            if (label := getattr(row, role)) is not None
        }
        for run in runs
        for row in run.rows
    ]
    return csv_text(records, ["run", *Row.model_fields, *(f"{role}_name" for role in roles)])
