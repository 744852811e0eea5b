"""From what a user names or passes to an `ImageSet`."""

import collections
import csv
import functools
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from feint.core.errors import Refusal, describe
from feint.data.arrays import from_sequence
from feint.data.arrays import with_column as with_column
from feint.data.columns import Columns
from feint.data.folders import SUFFIXES, TABLES, read_folder
from feint.data.images import ImageSet, Item, Label, read_file
from feint.data.npz import read_npy, read_npz
from feint.data.parquet import read_parquet
from feint.data.tables import read_csv

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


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
        if not isinstance(images, str | Path) or not Path(images).expanduser().is_dir():
            raise Refusal("--labels FILE lists the files of a folder: give that folder as IMAGES")
        if Path(labels).suffix.lower() not in (*TABLES, ".txt", *_WORKBOOKS):
            raise Refusal(f"--labels takes a CSV with the columns file,label, not '{labels}'")
        images, folder, labels = labels, folder or Path(images).expanduser(), None
    if isinstance(images, Image.Image):
        images = [images]
    if isinstance(images, tuple) and len(images) == 2 and getattr(images[0], "ndim", 0) == 4:
        raise Refusal("give the images and their labels as two arguments, not as a pair")
    if isinstance(images, ImageSet):
        found = images
    elif isinstance(images, str | Path):
        found = _read_path(Path(images).expanduser(), columns, folder)
    elif hasattr(images, "__getitem__") and hasattr(images, "__len__") and not _keyed(images):
        found = from_sequence(images, type(images).__name__, columns)
    else:
        hint = "its .dataset" if hasattr(images, "dataset") else "a path, batch or dataset"
        raise Refusal(f"a {type(images).__name__} cannot be read image by image: give {hint}")
    if not found.items:
        raise Refusal(
            " ".join([f"{found.source} holds no images ({', '.join(SUFFIXES)}).", *found.notes])
        )
    name, count = collections.Counter(item.name for item in found.items).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{found.source} lists '{name}' {count} times: keep one row for each image")

    given = with_column(found, "label", labels)
    if any(
        own.label not in (None, item.label)
        for own, item in zip(found.items, given.items, strict=True)
    ):
        # Other labels than the source's own do not count through its names.
        given = replace(given, class_names=None, folders={})
    if not label_base:
        return given

    def from_zero(label: Label) -> Label:
        return label - label_base if isinstance(label, int) else label

    items = [replace(i, label=from_zero(i.label), target=from_zero(i.target)) for i in given.items]
    return replace(given, items=items, folders={})


def _keyed(images: Any) -> bool:
    return isinstance(images, Mapping) or hasattr(images, "iloc")


def _read_path(path: Path, columns: Columns, folder: Path | None) -> ImageSet:
    if not path.exists():
        raise Refusal(f"'{path}' does not exist")
    if path.is_dir():
        if columns == Columns():
            return read_folder(path)
        tables = [one for one in path.glob("[!.]*") if one.suffix.lower() in TABLES]
        if len(tables) != 1:
            raise Refusal(
                f"columns are named, but '{path}' is a folder: give its CSV with --labels"
            )
        path = tables[0]
    suffix = path.suffix.lower()
    try:
        if suffix in (*TABLES, ".txt"):
            return read_csv(path, columns, folder)
        if suffix == ".parquet":
            return read_parquet(path, columns)
        if suffix == ".npz":
            return read_npz(path, columns)
        if suffix == ".npy":
            return read_npy(path)
    except Refusal:
        raise
    except (OSError, ValueError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(f"could not read {path}: {describe(error)}") from error
    if suffix in SUFFIXES:
        return ImageSet([Item(path.name, functools.partial(read_file, path))], str(path))
    if suffix in _WORKBOOKS:
        raise Refusal(f"'{path}' is a workbook: save its sheet as 'CSV UTF-8'")
    raise Refusal(f"cannot read images from '{path}': give a folder, .csv, .parquet, .npz or .npy")
