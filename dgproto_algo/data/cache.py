"""Images decoded once into a memory-mapped uint8 file that all runs share.

An entry is ``<slot>-<key>.u8`` with an index, ``<slot>-<key>.json``. The slot stands for the folder
and the settings, and the key for the files as they are now. The index is written last, so an
entry without one, or of the wrong length, is rebuilt.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock, Timeout

from dgproto_algo.data.dataset import Pixels
from dgproto_algo.data.decode import Decoded, FilePixels, decode_files
from dgproto_algo.data.sources.layout import Layout
from dgproto_algo.errors import UserError
from dgproto_algo.machine import bytes_text, free_bytes
from dgproto_algo.progress import progress_bar

_VERSION = 1  # of the decoding and of the files
DECODING = _VERSION, PIL.__version__  # what decides the pixels, beside the files and the settings
KEPT_SECONDS = 14 * 24 * 3600
_WAYS_OUT = "choose another place with --cache_dir, or decode on the fly with --no_cache"


@dataclass
class Survey:
    """What decoding found. ``sizes`` holds the width and height of each readable file in turn."""

    fingerprint: str = ""
    sizes: list[int] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.sizes) // 2


def uncached_pixels(layout: Layout, side: int, as_seen: bool) -> tuple[Pixels, Survey]:
    """Check every file once, and keep only its digest, by which a later change is noticed."""
    digests: list[bytes] = []
    survey = _survey(layout, side, as_seen, lambda image: digests.append(image.digest))
    readable = [path for path in layout.paths if path not in survey.unreadable]
    return FilePixels(layout.base, readable, side, as_seen, digests), survey


def cached_pixels(layout: Layout, side: int, as_seen: bool, home: Path) -> tuple[Pixels, Survey]:
    """Return the readable files' pixels. Of several jobs, one decodes and the others wait."""
    folder = home / "images"
    for inside in (layout.root, layout.base):
        if folder.resolve().is_relative_to(inside.resolve()):
            parts = folder.resolve().relative_to(inside.resolve()).parts
            if not any(part.startswith(".") for part in parts):  # as ~/.cache is, below ~
                raise UserError(f"the cache {home} must lie outside --data_dir {layout.base}")
    slot = _digest(DECODING, str(layout.root.resolve()), side, as_seen)
    entry = folder / f"{slot}-{_files_key(layout)}"
    if found := _open(entry, layout, side, as_seen):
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
            return _open(entry, layout, side, as_seen) or _build(entry, slot, layout, side, as_seen)
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"cannot write the cache {folder}: {error.strerror}; {_WAYS_OUT}"
        ) from error


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _files_key(layout: Layout) -> str:
    """Digest each file's name, size and times. No program can set the change time back."""
    digest = hashlib.sha256(ascii((layout.domains, layout.classes)).encode())
    base = f"{layout.base}{os.sep}"
    for path, env, label in zip(layout.paths, layout.envs, layout.labels, strict=True):
        try:
            status = os.stat(base + path)  # noqa: PTH116 (a Path for each file doubles the time)
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            stamp = (0, 0, 0)
        digest.update(ascii((path, env, label, stamp)).encode())
    return digest.hexdigest()[:16]


def _survey(layout: Layout, side: int, as_seen: bool, keep: Callable[[Decoded], object]) -> Survey:
    survey = Survey()
    digest = hashlib.sha256(ascii((layout.domains, layout.classes)).encode())
    with progress_bar("Decoding images", len(layout.paths), "image") as bar:
        for index, image in enumerate(decode_files(layout.paths, side, as_seen, layout.base)):
            bar.update()
            if image.pixels is None:
                survey.unreadable[layout.paths[index]] = image.fault
                continue
            if image.truncated:
                survey.truncated.append(layout.paths[index])
            survey.sizes += image.size
            digest.update(f"{layout.envs[index]},{layout.labels[index]}".encode() + image.digest)
            keep(image)
    survey.fingerprint = digest.hexdigest()[:16]
    return survey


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


def _open(entry: Path, layout: Layout, side: int, as_seen: bool) -> tuple[Pixels, Survey] | None:
    try:
        survey = Survey(**json.loads(entry.with_suffix(".json").read_bytes()))
        if entry.with_suffix(".u8").stat().st_size != survey.count * side * side * 3:
            return None
        pixels = _map(entry, survey, side)
    except (OSError, ValueError, TypeError):
        return None
    # A file can become readable without changing, as when a decoder is installed.
    retried = decode_files(list(survey.unreadable), side, as_seen, layout.base)
    return (pixels, survey) if all(image.fault for image in retried) else None


def _build(
    entry: Path, slot: str, layout: Layout, side: int, as_seen: bool
) -> tuple[Pixels, Survey]:
    _evict(entry.parent, slot)
    needed, free = len(layout.paths) * side * side * 3, free_bytes(entry.parent)
    if needed > free:
        raise UserError(
            f"the image cache needs {bytes_text(needed)} but {entry.parent} has "
            f"{bytes_text(free)} free; {_WAYS_OUT}"
        )
    partial = entry.with_name(f"{slot}.partial")
    try:
        with partial.open("wb") as sink:
            survey = _survey(
                layout, side, as_seen, lambda i: sink.write(np.asarray(i.pixels).tobytes())
            )
            sink.flush()
            os.fsync(sink.fileno())
        partial.replace(entry.with_suffix(".u8"))
        partial.write_text(json.dumps(dataclasses.asdict(survey)))
        partial.replace(entry.with_suffix(".json"))
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return _map(entry, survey, side), survey
