"""From what a user names or passes to an `ImageSet`."""

import collections
import csv
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from feint.core.errors import Refusal, describe
from feint.data.arrays import as_label, from_sequence, read_npz
from feint.data.images import ImageSet, Item, Label
from feint.data.tables import SUFFIXES, Columns, read_csv, read_parquet


def read_images(
    images: Any,
    labels: Any = None,
    columns: Columns | None = None,
    folder: Path | None = None,
    label_base: int = 0,
) -> ImageSet:
    """Every image of the source, in a stable order, with class indices counted from 0.

    `labels` is one label for each image, or a CSV that lists the images of a folder.
    """
    columns = columns or Columns()
    if isinstance(labels, str | Path):
        if not isinstance(images, str | Path) or not Path(images).is_dir():
            raise Refusal("--labels FILE lists the files of a folder: give that folder as IMAGES")
        images, folder, labels = labels, folder or Path(images), None
    if isinstance(images, ImageSet):
        found = images
    elif isinstance(images, str | Path):
        found = _read_path(Path(images), columns, folder)
    elif hasattr(images, "__getitem__") and hasattr(images, "__len__"):
        found = from_sequence(images, type(images).__name__)
    else:
        raise Refusal(f"a {type(images).__name__} holds no images: give a path, batch or dataset")
    if not found.items:
        raise Refusal(f"{found.source} holds no images (image files end in {', '.join(SUFFIXES)})")
    name, count = collections.Counter(item.name for item in found.items).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{found.source} lists '{name}' {count} times: keep one row for each image")

    def from_zero(label: Label) -> Label:
        return label - label_base if isinstance(label, int) else label

    items = [
        replace(item, label=from_zero(item.label), target=from_zero(item.target))
        for item in with_column(found, "label", labels).items
    ]
    return replace(found, items=items)


def with_column(images: ImageSet, role: str, values: Any) -> ImageSet:
    """Set each image's `label` or `target`."""
    if values is None:
        return images
    if len(values) != len(images.items):
        raise Refusal(f"{len(values)} {role}s for {len(images.items)} images: give one for each")
    changes: list[dict[str, Any]] = [{role: as_label(value)} for value in values]
    items = [replace(item, **change) for item, change in zip(images.items, changes, strict=True)]
    return replace(images, items=items)


def _read_path(path: Path, columns: Columns, folder: Path | None) -> ImageSet:
    if not path.exists():
        raise Refusal(f"'{path}' does not exist")
    if path.is_dir():
        if columns == Columns():
            return _read_folder(path)
        tables = sorted(path.glob("*.csv"))
        if len(tables) != 1:
            raise Refusal(
                f"columns are named, but '{path}' is a folder: give its CSV with --labels"
            )
        path = tables[0]
    suffix = path.suffix.lower()
    try:
        if suffix == ".csv":
            return read_csv(path, columns, folder)
        if suffix == ".parquet":
            return read_parquet(path, columns)
        if suffix == ".npz":
            images, extras = read_npz(path)
            for role, values in extras.items():
                images = with_column(images, role, values)
            return images
    except Refusal:
        raise
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
    except (OSError, ValueError, EOFError, csv.Error, zipfile.BadZipFile) as error:
        raise Refusal(f"could not read {path}: {describe(error)}") from error
    if suffix in SUFFIXES:
        return ImageSet([Item(path.name, path.read_bytes)], str(path))
    raise Refusal(f"cannot read images from '{path}': give a folder, .csv, .parquet or .npz")


def _read_folder(root: Path) -> ImageSet:
    """Images directly inside have no label. Those in a sub-folder have its name."""
    runs = {lock.parent for lock in root.rglob(".feint-lock")}
    # The second pattern follows class folders that are symbolic links.
    paths = {*root.glob("*"), *root.glob("*/**/*")}
    items = []
    for path in sorted(paths, key=Path.as_posix):
        parts = path.relative_to(root).parts
        hidden = any(part.startswith(".") for part in parts) or runs.intersection(path.parents)
        if path.suffix.lower() in SUFFIXES and not hidden and not path.is_dir():
            label = as_label(parts[0]) if len(parts) > 1 else None
            items.append(Item("/".join(parts), path.read_bytes, label))
    return ImageSet(items, str(root))
