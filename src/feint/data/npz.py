"""Arrays of images in `.npz` and `.npy` files, read an image at a time."""

import functools
import math
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from feint.core.errors import Refusal
from feint.data.arrays import from_sequence, with_column
from feint.data.columns import Columns, unlabelled
from feint.data.images import ImageSet, check_pixels


class _Stored:
    """An array in a file. A lasting memory map would keep every page that was ever read."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member, self._lock = path, member, threading.Lock()
        with path.open("rb") if member is None else _open_member(path, member) as stream:
            old = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            self.shape, self._fortran, self.dtype = read(stream)
            self._header = stream.tell()
        self.ndim = len(self.shape)
        if self.dtype.kind not in "buif" or not self.ndim:
            raise Refusal(
                f"{path} holds images as {self.dtype}, which is not loaded: save one array of "
                "numbers, or images of several sizes as files in a folder"
            )
        sides = sorted(self.shape[1:])[-2:]
        check_pixels(math.prod(sides))

    @functools.cached_property
    def _place(self) -> tuple[IO[bytes], int]:
        """A plain file that holds the array, and where it starts there."""
        file: IO[bytes] = self._path.open("rb")
        weakref.finalize(self, file.close)
        if self._member is None:
            return file, self._header
        with zipfile.ZipFile(self._path) as archive:
            entry = archive.getinfo(self._member)
        if entry.compress_type == zipfile.ZIP_STORED:
            # The data follow a header of 30 bytes, which ends with the lengths of two more fields.
            file.seek(entry.header_offset + 26)
            return file, sum(struct.unpack("<2H", file.read(4))) + file.tell() + self._header
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        with _open_member(self._path, self._member) as stream:
            shutil.copyfileobj(stream, file)
        file.flush()
        return file, self._header

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: int) -> np.ndarray:
        try:
            with self._lock:
                file, start = self._place
                if self._fortran:
                    return np.array(np.memmap(file, self.dtype, "r", start, self.shape, "F")[index])
                size = math.prod(self.shape[1:]) * self.dtype.itemsize
                file.seek(start + index * size)
                return np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])
        except Exception as error:  # Each decompressor has its own kind.
            raise Refusal(f"{self._path} is damaged, or could not be unpacked: {error}") from error


def _open_member(path: Path, member: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)  # It keeps the archive's file open.


def read_npy(path: Path) -> ImageSet:
    return from_sequence(_Stored(path), str(path))


def read_npz(path: Path, columns: Columns) -> ImageSet:
    with zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    keys = list(members)
    picture = columns.find("file", keys, "images", "image", "x", "arr_0")
    label = columns.find("label", keys, "labels", "label", "y", "arr_1")
    target = columns.find("target", keys, "targets", "target")

    def column(key: str | None) -> Any:
        if key is None:
            return None
        with _open_member(path, members[key]) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    images = from_sequence(_Stored(path, members[str(picture)]), str(path))
    images = with_column(with_column(images, "label", column(label)), "target", column(target))
    others = [] if label else [key for key in keys if key not in (picture, target)]
    return replace(images, notes=unlabelled(path, others))
