"""Decode a table's files once: into the cache, or only to check them."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dgproto_algo.data.cache import Entry, cache_key
from dgproto_algo.data.dataset import Pixels
from dgproto_algo.data.decode import DECODING, Decoded, Decoding, FilePixels, decode_files
from dgproto_algo.data.table import ImageTable
from dgproto_algo.errors import UserError
from dgproto_algo.progress import progress_bar


@dataclass
class Survey:
    """What decoding found, whatever the labels.

    Attributes:
        sizes: the width and height of each readable file in turn.
        digests: the SHA-256 of each.
        deep: the :class:`Depth` of those with over 8 bits.
    """

    sizes: list[int] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    deep: dict[str, Any] = field(default_factory=dict)
    truncated: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)

    def add(self, path: str, image: Decoded) -> None:
        if image.fault:
            self.unreadable[path] = image.fault
            return
        if image.truncated:
            self.truncated.append(path)
        if image.depth:
            self.deep[path] = image.depth
        self.sizes += image.size
        self.digests.append(image.digest)

    @property
    def content(self) -> str:
        """A digest of all the images."""
        return hashlib.sha256("".join(self.digests).encode()).hexdigest()[:16]


def file_pixels(table: ImageTable, how: Decoding, cache: Path | None) -> tuple[Pixels, Survey]:
    """Return the readable files' pixels. Without a ``cache``, they are decoded when needed."""
    if cache is None:
        survey = _survey(table, how, keep=lambda pixels: None)
        readable = [path for path in table.paths if path not in survey.unreadable]
        return FilePixels(table.base, readable, how, survey.digests), survey

    def still_unreadable(notes: Any) -> bool:
        """A file can become readable without changing, as when a decoder is installed."""
        return all(each.fault for each in decode_files([*notes["unreadable"]], how, table.base))

    folder = cache / "images" / _entry_name(table, how)
    _refuse_cache_in_data(cache, table)
    entry = Entry(folder, (how.side, how.side, 3), np.uint8, is_current=still_unreadable)
    if not (piece := entry.read("pixels")):
        try:
            ((_, piece),) = entry.fill(
                {"pixels": len(table.paths)}, lambda _, keep: vars(_survey(table, how, keep))
            )
        except OSError as error:
            raise UserError(
                f"cannot write the cache {folder.parent}: {error.strerror or error}; choose "
                "another place with --cache_dir, or decode on the fly with --no_cache"
            ) from error
    return piece.rows, Survey(**piece.notes)


def _survey(table: ImageTable, how: Decoding, keep: Callable[[Any], object]) -> Survey:
    """Decode every file, and hand each readable one's pixels to ``keep``."""
    survey = Survey()
    with progress_bar("Decoding images", len(table.paths), "image") as bar:
        for path, image in zip(
            table.paths, decode_files(table.paths, how, table.base), strict=True
        ):
            survey.add(path, image)
            if not image.fault:
                keep(image.pixels)
            bar.update()
    return survey


def _refuse_cache_in_data(cache: Path, table: ImageTable) -> None:
    folder = (cache / "images").resolve()
    for searched in (table.root.resolve(), table.base.resolve()) if table.root.is_dir() else ():
        if folder.is_relative_to(searched):
            parts = folder.relative_to(searched).parts
            if not any(part.startswith(".") for part in parts):  # as ~/.cache is, below ~
                raise UserError(f"the cache {cache} must lie outside --data_dir {table.base}")


def _entry_name(table: ImageTable, how: Decoding) -> str:
    """Digest which files these are, and their state. No program can set a change time back."""
    state, base = hashlib.sha256(), str(table.base)
    for path in table.paths:
        try:  # a Path for each file would double the time
            status = os.stat(os.path.join(base, path))  # noqa: PTH116, PTH118
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            stamp = (0, 0, 0)
        state.update(ascii((path, stamp)).encode())
    source = table.root.resolve() if table.root.is_dir() else (table.base.resolve(), table.paths)
    return f"{cache_key(DECODING, source, how)}-{state.hexdigest()[:16]}"
