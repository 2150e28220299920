"""Images decoded once into a memory-mapped uint8 file that all runs share.

An entry is ``<slot>-<key>.u8`` with an index, ``<slot>-<key>.json``. The slot stands for the folder
and the settings, and the key for the files as they are now, whatever their labels.
The index is written last, so an entry without one, or of the wrong length, is rebuilt.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from filelock import FileLock, Timeout

from dgproto_algo.data.dataset import Pixels
from dgproto_algo.data.decode import Decoded, Decoding, FilePixels, decode_files
from dgproto_algo.data.table import ImageTable
from dgproto_algo.errors import UserError
from dgproto_algo.machine import bytes_text, free_bytes
from dgproto_algo.progress import progress_bar

_VERSION = 2  # of the decoding and of the files
DECODING = _VERSION, PIL.__version__  # what decides the pixels, beside the files and the settings
KEPT_SECONDS = 14 * 24 * 3600
_WAYS_OUT = "choose another place with --cache_dir, or decode on the fly with --no_cache"


@dataclass
class Survey:
    """What decoding found.

    Attributes:
        sizes: the width and height of each readable file in turn.
        digests: the SHA-256 of each, as 64 hexadecimal digits.
        deep: the :class:`Depth` of those with over 8 bits.
    """

    fingerprint: str = ""
    sizes: list[int] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    digests: str = ""
    deep: dict[str, Any] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.sizes) // 2

    def each_digest(self) -> list[bytes]:
        return [bytes.fromhex(self.digests[at : at + 64]) for at in range(0, len(self.digests), 64)]

    def labelled(self, table: ImageTable) -> "Survey":
        """Return it with the fingerprint of these images under the table's labels and splits."""
        digest = hashlib.sha256(ascii((table.domains, table.classes)).encode())
        kept = [at for at, path in enumerate(table.paths) if path not in self.unreadable]
        for at, content in zip(kept, self.each_digest(), strict=True):
            digest.update(f"{table.envs[at]},{table.labels[at]}".encode() + content)
        if any(given := (table.splits, table.groups, table.true_labels)):
            digest.update(
                ascii([column and [column[at] for at in kept] for column in given]).encode()
            )
        return dataclasses.replace(self, fingerprint=digest.hexdigest()[:16])


def uncached_pixels(table: ImageTable, how: Decoding) -> tuple[Pixels, Survey]:
    """Check every file once, and keep only its digest, by which a later change is noticed."""
    survey = _survey(table, how, lambda image: None)
    readable = [path for path in table.paths if path not in survey.unreadable]
    return FilePixels(table.base, readable, how, survey.each_digest()), survey


def cached_pixels(table: ImageTable, how: Decoding, home: Path) -> tuple[Pixels, Survey]:
    """Return the readable files' pixels. Of several jobs, one decodes and the others wait."""
    folder, searched = home / "images", table.root.is_dir()
    for inside in (table.root, table.base) if searched else ():
        if folder.resolve().is_relative_to(inside.resolve()):
            parts = folder.resolve().relative_to(inside.resolve()).parts
            if not any(part.startswith(".") for part in parts):  # as ~/.cache is, below ~
                raise UserError(f"the cache {home} must lie outside --data_dir {table.base}")
    source = str(table.root.resolve()) if searched else (str(table.base.resolve()), table.paths)
    slot = _digest(DECODING, source, how)
    entry = folder / f"{slot}-{_files_key(table)}"
    if found := _open(entry, table, how):
        return found
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{slot}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print("Waiting for another job that is decoding these images", flush=True)
            lock.acquire()
        try:
            return _open(entry, table, how) or _build(entry, slot, table, how)
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"cannot write the cache {folder}: {error.strerror}; {_WAYS_OUT}"
        ) from error


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _files_key(table: ImageTable) -> str:
    """Digest each file's name, size and times. No program can set the change time back."""
    digest, base = hashlib.sha256(), str(table.base)
    for path in table.paths:
        try:  # a Path for each file would double the time
            status = os.stat(os.path.join(base, path))  # noqa: PTH116, PTH118
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            stamp = (0, 0, 0)
        digest.update(ascii((path, stamp)).encode())
    return digest.hexdigest()[:16]


def surveyed(table: ImageTable, images: Iterable[Decoded]) -> Survey:
    survey, digests = Survey(), []
    for path, image in zip(table.paths, images, strict=True):
        if image.pixels is None:
            survey.unreadable[path] = image.fault
            continue
        if image.truncated:
            survey.truncated.append(path)
        if image.depth:
            survey.deep[path] = image.depth
        survey.sizes += image.size
        digests.append(image.digest.hex())
    survey.digests = "".join(digests)
    return survey.labelled(table)


def _survey(table: ImageTable, how: Decoding, keep: Callable[[Any], object]) -> Survey:
    """Decode every file, and hand each readable one's pixels to ``keep``."""

    def images() -> Iterator[Decoded]:
        with progress_bar("Decoding images", len(table.paths), "image") as bar:
            for image in decode_files(table.paths, how, table.base):
                bar.update()
                if image.pixels is not None:
                    keep(image.pixels)
                yield image

    return surveyed(table, images())


def _map(entry: Path, survey: Survey, side: int) -> Pixels:
    shape = (survey.count, side, side, 3)
    if not survey.count:
        return np.empty(shape, np.uint8)
    with entry.with_suffix(".u8").open("rb") as file:
        with contextlib.suppress(OSError):  # a read-only cache serves as well
            fcntl.flock(file, fcntl.LOCK_SH)  # held for as long as the mapping lives
            os.utime(file.name)
        return np.memmap(file, np.uint8, "r", shape=shape)


def _evict(folder: Path, slot: str) -> None:
    """Delete this slot's outdated entries and any long unused, unless a job has them mapped."""
    for pixels in folder.glob("*.u8"):
        with contextlib.suppress(OSError), pixels.open("rb+") as file:
            if pixels.name.startswith(slot) or time.time() - pixels.stat().st_mtime > KEPT_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                pixels.unlink()
                pixels.with_suffix(".json").unlink()


def _open(entry: Path, table: ImageTable, how: Decoding) -> tuple[Pixels, Survey] | None:
    side = how.side
    try:
        survey = Survey(**json.loads(entry.with_suffix(".json").read_bytes()))
        if entry.with_suffix(".u8").stat().st_size != survey.count * side * side * 3:
            return None
        pixels = _map(entry, survey, side)
    except (OSError, ValueError, TypeError):
        return None
    # A file can become readable without changing, as when a decoder is installed.
    retried = decode_files(list(survey.unreadable), how, table.base)
    return (pixels, survey.labelled(table)) if all(image.fault for image in retried) else None


def _build(entry: Path, slot: str, table: ImageTable, how: Decoding) -> tuple[Pixels, Survey]:
    side = how.side
    _evict(entry.parent, slot)
    needed, free = len(table.paths) * side * side * 3, free_bytes(entry.parent)
    if needed > free:
        raise UserError(
            f"the image cache needs {bytes_text(needed)} but {entry.parent} has "
            f"{bytes_text(free)} free; {_WAYS_OUT}"
        )
    partial = entry.with_name(f"{slot}.partial")
    try:
        with partial.open("wb") as sink:
            survey = _survey(table, how, lambda pixels: sink.write(pixels.tobytes()))
            sink.flush()
            os.fsync(sink.fileno())
        partial.replace(entry.with_suffix(".u8"))
        partial.write_text(json.dumps(dataclasses.asdict(survey)))
        partial.replace(entry.with_suffix(".json"))
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return _map(entry, survey, side), survey
