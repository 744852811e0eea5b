"""Images listed in a CSV, as spreadsheets save one."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from feint.core.errors import Refusal
from feint.core.text import read_text
from feint.data.columns import Columns, as_label
from feint.data.folders import Finder
from feint.data.images import ImageSet, Item, read_file

_NAMES = {
    "file": (
        "file",
        "filename",
        "file name",
        "filepath",
        "file path",
        "path",
        "image path",
        "image",
    ),
    "label": ("label", "labels", "class"),
    "target": ("target",),
}
_SEPARATORS = ",;\t|"
_TOP = 50
"""The header is within so many rows."""


def read_csv(path: Path, columns: Columns, folder: Path | None) -> ImageSet:
    """File names are relative to `folder`, or else to the table, and may lack their suffix."""
    header, rows = _read_rows(path, columns)
    file, label, target = (columns.find(role, header, *_NAMES[role]) for role in _NAMES)
    if label is None and set(header) - {file, target, ""}:
        raise Refusal(
            f"{path} has no column 'label' among {', '.join(header)}: name it with "
            "--label-column, or keep only the file column to use the model's own answers"
        )
    wanted = [header.index(column) if column else None for column in (file, label, target)]
    listed = []
    for line, row in rows:
        cells = [row[i] if i is not None and i < len(row) else "" for i in wanted]
        if any(row[len(header) :]):
            raise Refusal(
                f"line {line} of {path} has {len(row)} cells for {len(header)} columns: "
                "put quotation marks around a cell that holds the separator"
            )
        if any("\n" in cell or "\r" in cell for cell in cells):
            raise Refusal(f"a cell runs on to line {line} of {path}: close its quotation mark")
        if not cells[0] and any(cells):
            raise Refusal(f"line {line} of {path} names no file: fill it in, or delete the line")
        if cells[0]:
            listed.append(cells)

    if folder is None or not folder.is_dir():
        folder = path.parent / (folder or "")
    names = [name for name, _, _ in listed]
    places = _locate(names, folder) or _locate(names, path.parent, within=folder)
    if listed and not places:
        raise Refusal(
            f"none of the files in {path}, such as '{names[0]}', is in {folder}: "
            "name their folder with --image-folder"
        )
    seen: dict[Path, str] = {}
    for place, name in places:
        if seen.setdefault(place, name) != name:
            raise Refusal(f"{path} lists one file as '{seen[place]}' and '{name}': keep one row")
    items = [
        Item(name, functools.partial(read_file, place), *map(as_label, cells[1:]))
        for (place, name), cells in zip(places, listed, strict=True)
    ]
    return ImageSet(items, str(path))


def _locate(names: Sequence[str], root: Path, within: Path | None = None) -> list[tuple[Path, str]]:
    """Each name's file and spelling, or nothing if none of them is there."""
    found = list(map(Finder(root), names))
    present = (pair[0] for pair in found if pair)
    if not any(not within or place.resolve().is_relative_to(within.resolve()) for place in present):
        return []
    return [pair or (root / name, name) for pair, name in zip(found, names, strict=True)]


def _read_rows(path: Path, columns: Columns) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, which is the first row with the most known columns, and the rows below it."""
    text = read_text(path)
    declared = re.match(r'"?sep=([^\r\n])', text, re.I)

    def rows(separator: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        for row in itertools.islice(reader, bool(declared), None):
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells

    def merit(row: list[str]) -> tuple[int, int]:
        known = sum(bool(columns.matches(role, row, *names)) for role, names in _NAMES.items())
        return known, sum(map(bool, row))

    candidates = [
        (merit(row), -line, -order, separator, row)
        for order, separator in enumerate(declared[1] if declared else _SEPARATORS)
        for line, row in itertools.islice(rows(separator), _TOP)
    ]
    if not candidates:
        raise Refusal(f"{path} is empty: write the header file,label and a row for each image")
    (known, _), above, _, separator, header = max(candidates)
    if not known and not columns.file:
        raise Refusal(
            f"{path} has no header with a column 'file' (its widest row begins "
            f"{', '.join(header)[:200]}): add the line file,label, or name the columns with "
            "--file-column and --label-column. A list of class names goes with --classes"
        )
    return header, ((line, row) for line, row in rows(separator) if line > -above and row != header)
