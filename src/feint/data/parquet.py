"""Images stored in a Parquet file, in the Hugging Face layout."""

import bisect
import functools
import itertools
import json
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

from feint.core.errors import Refusal, describe
from feint.data.columns import Columns, as_label, unlabelled
from feint.data.images import ImageSet, Item, Label, read_file

_IN_MEMORY = 2**25
"""Bytes of encoded images, past which they move to a temporary file."""


class _Pictures:
    """A column of encoded images. Parquet can only be read onward from the start of a row group,
    so a group is unpacked once, piece by piece, to where any of its images can be read."""

    def __init__(self, file: Any, column: str, folder: Path) -> None:
        self._file, self._column, self._folder = file, column, folder
        counts = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
        self._starts = [0, *itertools.accumulate(counts)]
        self._cells: dict[int, list[tuple[int, int] | str | None]] = {}
        """For each group, each image's offset and length, or its path."""
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._lock = threading.Lock()

    def read(self, index: int) -> bytes:
        group = bisect.bisect_right(self._starts, index) - 1
        with self._lock:
            if group not in self._cells:
                self._cells[group] = self._unpack(group)
            cell = self._cells[group][index - self._starts[group]]
            if isinstance(cell, tuple):
                self._spool.seek(cell[0])
                return self._spool.read(cell[1])
        if cell is None:
            raise OSError(f"column '{self._column}' holds no image bytes")
        return read_file(self._folder / cell)

    def _unpack(self, group: int) -> list[tuple[int, int] | str | None]:
        cells: list[tuple[int, int] | str | None] = []
        end = self._spool.seek(0, 2)
        try:
            for batch in self._file.iter_batches(32, [group], [self._column], use_threads=False):
                for cell in batch[0].to_pylist():
                    cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
                    if isinstance(cell, bytes):
                        cells.append((end, len(cell)))
                        end += self._spool.write(cell)
                    else:
                        cells.append(cell if isinstance(cell, str) else None)
        except (OSError, ValueError) as error:
            raise Refusal(f"could not unpack the Parquet file: {describe(error)}") from error
        return cells


def read_parquet(path: Path, columns: Columns) -> ImageSet:
    from pyarrow import parquet

    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    header, count = file.schema_arrow.names, file.metadata.num_rows
    picture = columns.find("file", header, "file", "image", "img")
    label = columns.find("label", header, "label", "labels", "fine_label")
    target = columns.find("target", header)
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names")

    def labels(column: str | None) -> list[Label]:
        cells = file.read([column])[column].to_pylist() if column else [None] * count
        # Hugging Face writes -1 where a split's labels are withheld.
        return [None if names and cell == -1 else as_label(cell) for cell in cells]

    read = _Pictures(file, str(picture), path.parent).read
    pairs = zip(labels(label), labels(target), strict=True)
    items = [Item(f"{i:05d}", functools.partial(read, i), *pair) for i, pair in enumerate(pairs)]
    others = [] if label else [column for column in header if column not in (picture, target)]
    return ImageSet(items, str(path), names, notes=unlabelled(path, others))
