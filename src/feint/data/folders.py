"""Image files on disk: all of a folder's, or those that a table names."""

import functools
import os
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

from feint.core.errors import Refusal, describe
from feint.data.columns import as_label
from feint.data.images import ImageSet, Item, Label, read_file

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
TABLES = (".csv", ".tsv")
_OTHER_IMAGES = (".gif", ".heic", ".heif", ".avif", ".jfif", ".jp2", ".jxl", ".ppm", ".pgm", ".dcm")


def read_folder(root: Path) -> ImageSet:
    """Images directly inside have no label. Those in a sub-folder have its name."""
    items, others = [], defaultdict(list)
    folders: dict[Label, str] = {}
    for place in sorted(_walk(root)):
        suffix = place[place.rfind(".") :].lower()
        # Bytes that are no text could not be written to a run's files.
        name = os.fsencode(place).decode("utf-8", "backslashreplace")
        if suffix not in SUFFIXES:
            others[suffix].append(name)
            continue
        folder, nested, _ = name.partition("/")
        label = as_label(folder) if nested else None
        if nested:
            folders[label] = folder
        items.append(Item(name, functools.partial(read_file, f"{root}/{place}"), label))
    if not items and (stored := [*others[".parquet"], *others[".npz"], *others[".npy"]]):
        raise Refusal(f"{root} holds no image files: name one file, such as {root / stored[0]}")

    notes = []
    if foreign := Counter({key: len(others[key]) for key in _OTHER_IMAGES if key in others}):
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in foreign.items())
        notes.append(f"Files in other formats are left out ({kinds}): convert them to PNG.")
    if tables := [name for suffix in TABLES for name in others[suffix] if "/" not in name]:
        notes.append(f"{tables[0]} is not read: if it holds the labels, give it with --labels.")
    return ImageSet(items, str(root), folders=folders, notes=notes)


def _walk(root: Path, inner: str = "") -> list[str]:
    """Relative paths, without hidden files and feint's own runs. Class folders may be links."""
    try:
        with os.scandir(root / inner) as listing:
            entries = list(listing)
    except OSError as error:
        raise Refusal(f"could not list a folder of images: {describe(error)}") from None
    if any(entry.name == ".feint-lock" for entry in entries):
        return []
    found = []
    for entry in (entry for entry in entries if not entry.name.startswith(".")):
        if not entry.is_dir():
            found.append(inner + entry.name)
        elif not (inner and entry.is_symlink()):
            found += _walk(root, f"{inner}{entry.name}/")
    return found


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _loose(name: str) -> str:
    """Spreadsheets drop a number's leading zeros, and some file systems ignore letter case."""
    return name.lstrip("0") if name.isdecimal() else _nfc(name.casefold())


class Finder:
    """Finds files by names that differ in suffix, letter case or the storing of accents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listing = functools.cache(self._list)

    def __call__(self, name: str) -> tuple[Path, str] | None:
        """The file, and `name` spelled as on disk. An inexact name must fit only one file."""
        written = Path(name.replace("\\", "/"))
        if os.path.isfile(self.root / written):  # noqa: PTH113  Path's raises on a long name.
            return self.root / written, name
        place, spelled = self.root / written.anchor, []
        parts = written.parts[bool(written.anchor) :]
        for depth, part in enumerate(parts, 1):
            found = (
                [(part, part)] if part == ".." else self._entries(place, part, depth == len(parts))
            )
            if not found:
                return None
            if len(found) > 1:
                choices = " or ".join(sorted(entry for entry, _ in found))
                raise Refusal(f"'{name}' could be {choices} in {place}: write its full name")
            place /= found[0][0]
            spelled.append(found[0][1])
        exact = tuple(spelled) == parts
        return place, name if exact else _nfc(Path(written.anchor, *spelled).as_posix())

    def _entries(self, folder: Path, part: str, file: bool) -> list[tuple[str, str]]:
        found = self._listing(folder).get((file, _loose(part)), [])
        return [pair for pair in found if _nfc(pair[1]) == _nfc(part)] or found

    @staticmethod
    def _list(folder: Path) -> dict[tuple[bool, str], list[tuple[str, str]]]:
        """Each entry with a name that it goes by, under whether it is a file and the loose name."""
        index = defaultdict(list)
        _, folders, files = next(os.walk(folder), ("", [], []))
        for name in folders:
            index[False, _loose(name)].append((name, name))
        for name in files:
            index[True, _loose(name)].append((name, name))
            stem, dot, suffix = name.rpartition(".")
            if dot + suffix.lower() in SUFFIXES:
                index[True, _loose(stem)].append((name, stem))
        return index
