"""The one writer of a run folder."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import filelock
from rich.progress import Progress, TaskID

from feint.audit.report.api import report
from feint.audit.run import MANIFEST, RESULTS, SUMMARY, Run, read_manifest, read_rows
from feint.audit.summary import Key, Row
from feint.core.errors import Halt, Refusal, describe
from feint.core.files import differences, file_name, scratch_path, write_whole

_LOCK, UNBILLED = ".feint-lock", "unbilled.json"


class Sink(Protocol):
    """Where a runner's results go."""

    done: set[Key]

    def add(self, row: Row, *images: bytes) -> None:
        """`images` are the clean and the adversarial PNG of a success."""

    def owe(self, victim: str, image: str | None, queries: int) -> None:
        """Overhead for the next row of this image, or of any image."""

    def tell(self, activity: str) -> None: ...


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        rows, size = read_rows(folder)
        self.done = {row.key for row in rows}
        self.begun = bool(rows)
        self._owed: Counter[tuple[str, str | None]] = Counter()
        if (folder / UNBILLED).exists():
            unbilled = json.loads((folder / UNBILLED).read_bytes())
            # Rows written since, by a run that was then killed, have taken their part.
            later = rows[unbilled["rows"] :]
            taken = {(row.victim, image) for row in later for image in (row.image, None)}
            self._owed.update({(v, i): n for v, i, n in unbilled["queries"] if (v, i) not in taken})
        self.spent = self._owed.total() + sum(row.queries + row.overhead_queries for row in rows)
        """Before this process began."""
        self._bar: tuple[Progress, TaskID] | None = None
        self._results = (folder / RESULTS).open("ab", buffering=0)
        self._results.truncate(size)

    def begin(self, **found: Any) -> None:
        """Add what the preflight found to the manifest. From here on a halt keeps the folder."""
        self.manifest |= found
        self.begun = True
        write_whole(self.folder / MANIFEST, json.dumps(self.manifest, indent=2).encode())

    def show(self, bar: Progress, total: int) -> None:
        self._bar = bar, bar.add_task("starting", total=total, completed=len(self.done))

    def tell(self, activity: str) -> None:
        if self._bar:
            self._bar[0].update(self._bar[1], description=activity, completed=len(self.done))

    def owe(self, victim: str, image: str | None, queries: int) -> None:
        self._owed[victim, image] += queries

    def add(self, row: Row, *images: bytes) -> None:
        """The images are in place before the line that names them is written."""
        owed = sum(self._owed.pop((row.victim, image), 0) for image in (row.image, None))
        changes: dict[str, Any] = {"overhead_queries": row.overhead_queries + owed}
        if images:
            place = f"images/{file_name(row.image)}"
            names = f"{place}/clean.png", f"{place}/{file_name(*row.key[1:])}.png"
            for name, content in zip(names, images, strict=True):
                write_whole(self.folder / name, content)
            changes |= {"clean_file": names[0], "adversarial_file": names[1]}
        rows = row.model_copy(update=changes).with_larger(self.manifest["settings"].get("radii"))
        rows = [row for row in rows if row.key not in self.done]
        self._results.write(b"".join(row.model_dump_json().encode() + b"\n" for row in rows))
        self.done.update(row.key for row in rows)

    def close(self) -> None:
        self._results.close()
        queries = [[*key, count] for key, count in self._owed.items() if count]
        if queries and self.begun:
            content = json.dumps({"rows": len(self.done), "queries": queries})
            write_whole(self.folder / UNBILLED, content.encode())
        else:
            (self.folder / UNBILLED).unlink(missing_ok=True)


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
            with contextlib.closing(store):
                yield store
        except (Refusal, Halt) as error:
            # A refused start must not claim the folder for settings that the user will now change.
            if not (store.begun if isinstance(error, Halt) else store.done):
                for name in (MANIFEST, RESULTS, UNBILLED):
                    (folder / name).unlink(missing_ok=True)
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
    write_whole(run.path / SUMMARY, json.dumps(run.overview(), indent=2).encode())
    report(run)
