"""A float32 array with a row for each image, computed once in pieces that several jobs share.

Each piece is one ``.npy`` file that appears only when it is whole. Jobs that start together
divide the pieces between them, and a job that is killed loses at most one.
"""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from dgproto_algo.data.cache import KEPT_SECONDS
from dgproto_algo.data.dataset import Indices
from dgproto_algo.machine import bytes_text, free_bytes
from dgproto_algo.progress import progress_bar

Rows = NDArray[np.float32]

_MARKER = "dgproto-cache"  # no folder without this file is ever deleted
_LEAST_ROWS = 128
_MOST_PIECES = 128  # each mapped piece holds a file open
_DISK_SHARE = 0.8  # of the free space; runs need room too


@dataclass(frozen=True)
class Shards:
    pieces: list[Rows]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.pieces)), *self.pieces[0].shape[1:]

    def __getitem__(self, indices: Indices) -> Rows:
        size = len(self.pieces[0])
        return np.stack([self.pieces[index // size][index % size] for index in indices.tolist()])


def shared_rows(folder: Path, shape: tuple[int, ...], compute: Callable[[Indices], Rows]) -> Shards:
    """Return the array of this ``shape`` that ``folder`` holds, computing what it lacks.

    Raises:
        OSError: the folder cannot be written, or has no room.
    """
    count, row = shape[0], shape[1:]
    size = max(_LEAST_ROWS, math.ceil(count / _MOST_PIECES))
    spans = {
        folder / f"{start}.npy": np.arange(start, min(start + size, count))
        for start in range(0, count, size)
    }
    with contextlib.suppress(OSError):  # a read-only cache serves as well
        os.utime(folder)
    found = {file: _open(file, (len(span), *row)) for file, span in spans.items()}
    if missing := [file for file, piece in found.items() if piece is None]:
        rows = sum(len(spans[file]) for file in missing)
        _make_room(folder, 4 * rows * math.prod(row))
        with progress_bar("Computing features", rows, "image") as bar:
            for patience in (0, -1):  # first the pieces that nobody is at, then the others
                for file in (file for file in missing if found[file] is None):
                    with contextlib.suppress(Timeout), FileLock(f"{file}.lock", timeout=patience):
                        wanted = len(spans[file]), *row
                        if _open(file, wanted) is None:
                            _write(file, compute(spans[file]))
                        found[file] = np.asarray(np.load(file, mmap_mode="r"))
                        bar.update(wanted[0])
    return Shards([piece for piece in found.values() if piece is not None])


def _open(file: Path, shape: tuple[int, ...]) -> Rows | None:
    try:
        piece = np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return None
    return np.asarray(piece) if (piece.shape, piece.dtype) == (shape, np.float32) else None


def _write(file: Path, rows: Rows) -> None:
    partial = file.with_suffix(".partial")
    try:
        with partial.open("wb") as sink:
            np.save(sink, rows)
            sink.flush()
            os.fsync(sink.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _make_room(folder: Path, needed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    for marker in list(folder.parent.glob(f"*/{_MARKER}")):
        with contextlib.suppress(OSError):
            if time.time() - marker.parent.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(marker.parent)
    if needed > _DISK_SHARE * (free := free_bytes(folder)):
        raise OSError(f"they need {bytes_text(needed)}, and {bytes_text(free)} are free")
