"""Images listed in a CSV, or stored in a Parquet file."""

import bisect
import csv
import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from feint.core.errors import Refusal
from feint.data.arrays import as_label
from feint.data.images import ImageSet, Item, Label

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True)
class Columns:
    """Column names, where they are not the usual ones."""

    file: str | None = None
    label: str | None = None
    target: str | None = None

    def find(self, role: str, header: Sequence[str], *usual: str) -> str | None:
        """The header's column for a role. It is an error only if the user named one."""
        named = getattr(self, role)
        present = {column.strip().casefold(): column for column in header}
        for name in [named] if named else [role, *usual]:
            if name.casefold() in present:
                return present[name.casefold()]
        if named or role == "file":
            raise Refusal(
                f"no column '{named or role}' among {', '.join(header)}: "
                f"name the right one with --{role}-column"
            )
        return None


def read_csv(path: Path, columns: Columns, folder: Path | None) -> ImageSet:
    """File names are relative to `folder`, or else to the table, and may lack their suffix."""
    with path.open(newline="", encoding="utf-8-sig") as stream:
        reader = csv.DictReader(stream, restkey="", restval="")
        header = reader.fieldnames or []
        rows = [row for row in reader if any(row[column].strip() for column in header)]
    file, label, target = (columns.find(role, header) for role in ("file", "label", "target"))
    if label is None and set(header) - {file, target}:
        raise Refusal(
            f"{path} has no column 'label' among {', '.join(header)}: name it with "
            "--label-column, or keep only the file column to use the model's own answers"
        )
    if folder is None or not folder.is_dir():
        folder = path.parent / (folder or "")
    listing = functools.cache(_by_stem)
    items, found = [], 0
    for row in rows:
        name = row[file].strip()
        place = folder / name.replace("\\", "/")
        if not place.is_file():
            place = listing(place.parent).get(place.name, place)
        found += place.is_file()
        cells = (as_label(row[column]) if column else None for column in (label, target))
        items.append(Item(name, place.read_bytes, *cells))
    if items and not found:
        raise Refusal(
            f"none of the files in {path}, such as '{items[0].name}', is in {folder}: "
            "name their folder with --image-folder"
        )
    return ImageSet(items, str(path))


def _by_stem(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*")) if path.suffix.lower() in SUFFIXES}


def read_parquet(path: Path, columns: Columns) -> ImageSet:
    """The Hugging Face layout. One row group of images is in memory at a time."""
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    header = file.schema_arrow.names
    picture = columns.find("file", header, "image", "img")
    label = columns.find("label", header, "labels", "fine_label")
    counts = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    starts = [0, *itertools.accumulate(counts)]

    @functools.lru_cache(maxsize=1)
    def pictures(group: int) -> list[bytes | dict[str, bytes]]:
        return file.read_row_group(group, [picture])[picture].to_pylist()

    def read(index: int) -> bytes:
        group = bisect.bisect_right(starts, index) - 1
        cell = pictures(group)[index - starts[group]]
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise OSError(f"column '{picture}' holds no image bytes")
        return content

    def labels(column: str | None) -> list[Label]:
        cells = file.read([column])[column].to_pylist() if column else [None] * starts[-1]
        return [as_label(cell) for cell in cells]

    pairs = zip(labels(label), labels(columns.find("target", header)), strict=True)
    items = [Item(f"{i:05d}", functools.partial(read, i), *pair) for i, pair in enumerate(pairs)]
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names")
    return ImageSet(items, str(path), names)
