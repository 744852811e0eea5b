"""The one writer of a run folder."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from feint.audit.run import MANIFEST, RESULTS, SUMMARY, Run, read_manifest, read_rows
from feint.audit.summary import Row
from feint.core.errors import Refusal, describe
from feint.core.files import differences, file_name, scratch_path, write_whole
from feint.data.images import to_png

_LOCK = ".feint-lock"


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        rows, size = read_rows(folder)
        self.done = {row.key for row in rows}
        with (folder / RESULTS).open("ab") as results:
            results.truncate(size)

    def add(self, row: Row, clean: Tensor | None = None, adversarial: Tensor | None = None) -> None:
        """The images are in place before the line that names them is written."""
        if clean is not None and adversarial is not None:
            place = f"images/{file_name(row.image)}"
            files = {
                "clean_file": f"{place}/clean.png",
                "adversarial_file": f"{place}/{file_name(*row.key[1:])}.png",
            }
            for name, pixels in zip(files.values(), (clean, adversarial), strict=True):
                write_whole(self.folder / name, to_png(pixels))
            row = row.model_copy(update=files)
        with (self.folder / RESULTS).open("ab") as results:
            results.write(row.model_dump_json().encode() + b"\n")
        self.done.add(row.key)


@contextlib.contextmanager
def open_store(folder: Path, manifest: dict[str, Any]) -> Iterator[Store]:
    """Start a run in an empty folder, or resume the same run. Anything else is left untouched."""
    manifest = json.loads(json.dumps(manifest))
    existed = folder.exists()
    try:
        _check(folder, manifest)
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK, timeout=0)
        lock.acquire()
    except filelock.Timeout:
        raise Refusal(f"another feint is writing to '{folder}': wait, or stop it") from None
    except OSError as error:
        raise Refusal(f"cannot use '{folder}' as the run folder: {describe(error)}") from None
    try:
        _check(folder, manifest)  # Another writer may have come and gone since the first check.
        if not (folder / MANIFEST).exists():
            write_whole(folder / MANIFEST, json.dumps(manifest, indent=2).encode())
        store = Store(folder)
        try:
            yield store
        except Refusal:
            # A refused start must not claim the folder for settings that the user will now change.
            for name in () if store.done else (MANIFEST, RESULTS):
                (folder / name).unlink()
            raise
        finally:
            if store.done:
                _write_summary(Run.open(folder))
    finally:
        lock.release()
        if not (folder / MANIFEST).exists():
            (folder / _LOCK).unlink(missing_ok=True)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def _check(folder: Path, manifest: dict[str, Any]) -> None:
    if not folder.exists():
        return
    if not {path.name for path in folder.iterdir()} - {_LOCK, scratch_path(Path(MANIFEST)).name}:
        return
    try:
        stored = read_manifest(folder)
    except Refusal as refusal:
        raise Refusal(f"{refusal}. It holds other files, so choose another --out") from None
    if changed := differences(stored["settings"], manifest["settings"]):
        raise Refusal(
            f"'{folder}' holds another run ({'; '.join(changed)}): "
            "repeat its settings to resume it, or choose another --out"
        )


def _write_summary(run: Run) -> None:
    summary = {
        "complete": run.complete,
        "warnings": run.warnings,
        "results": [figures.model_dump() for figures in run.summary],
    }
    write_whole(run.path / SUMMARY, json.dumps(summary, indent=2).encode())
