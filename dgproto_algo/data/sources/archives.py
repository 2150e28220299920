"""Unpack a zip, tar or parquet file of images, without trusting it."""

import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from dgproto_algo.errors import UserError
from dgproto_algo.machine import bytes_text, free_bytes
from dgproto_algo.progress import progress_bar

MAX_UNPACKED_BYTES = 50 * 10**9  # VLCS, the larger benchmark, is under a tenth of that
MAX_MEMBERS = 1_000_000


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    open: Callable[[], Any]


def unpack(archive: Path, target: Path, class_names: tuple[str, ...]) -> None:
    """Check every member first, and only then write plain files below ``target``.

    ``class_names`` are for a parquet file, whose labels are numbers.
    """
    try:
        with archive.open("rb") as file:
            members = _checked(_members(file, archive, class_names), archive, target)
            total = sum(member.size for member in members)
            with progress_bar("Unpacking", total, "B", unit_scale=True) as bar:
                for member in members:
                    path = target.joinpath(*_parts(member.name))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with member.open() as source, path.open("wb") as sink:
                        shutil.copyfileobj(source, sink)  # neither reader goes past the stated size
                    bar.update(member.size)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError) as error:
        raise UserError(f"{archive} is damaged or incomplete: {error}") from error


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(name.replace("\\", "/")).parts


def _checked(members: Iterator[Member], archive: Path, target: Path) -> list[Member]:
    checked, total = [], 0
    for member in members:
        if (
            PureWindowsPath(member.name).anchor
            or ".." in _parts(member.name)
            or "\0" in member.name
        ):
            raise UserError(f"{archive} has a member that would land outside: {member.name!r}")
        checked.append(member)
        total += member.size
        if total > MAX_UNPACKED_BYTES or len(checked) > MAX_MEMBERS:
            raise UserError(
                f"{archive} unpacks to more than the limit of {bytes_text(MAX_UNPACKED_BYTES)} "
                f"or {MAX_MEMBERS:,} files"
            )
    if total > (free := free_bytes(target)):
        raise UserError(f"{archive} unpacks to {bytes_text(total)}; {bytes_text(free)} is free")
    return checked


def _members(file: IO[bytes], archive: Path, class_names: tuple[str, ...]) -> Iterator[Member]:
    start = file.read(1024)
    file.seek(0)
    if start.startswith(b"PK"):
        return _zip_members(zipfile.ZipFile(file), archive)
    if start.startswith(b"PAR1"):
        return _parquet_members(file, archive, class_names)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise UserError(
            f"{archive} is an HTML page, not an archive. Google Drive sends one when a link's "
            "quota is used up; download the file in a browser and pass --archive FILE"
        )
    if not tarfile.is_tarfile(file):
        raise UserError(f"{archive} is not a zip, tar or parquet file")
    file.seek(0)
    return _tar_members(tarfile.TarFile.open(fileobj=file), archive)


def _refuse_link(archive: Path, name: str) -> UserError:
    return UserError(f"{archive} has a link or device, which could lead outside: {name!r}")


def _zip_members(opened: zipfile.ZipFile, archive: Path) -> Iterator[Member]:
    for info in opened.infolist():
        if stat.S_ISLNK(info.external_attr >> 16):
            raise _refuse_link(archive, info.filename)
        if not info.filename.endswith(("/", "\\")):
            yield Member(info.filename, info.file_size, partial(opened.open, info))


def _tar_members(opened: tarfile.TarFile, archive: Path) -> Iterator[Member]:
    for info in opened:
        if info.isfile():
            yield Member(info.name, info.size, partial(opened.extractfile, info))
        elif not info.isdir():
            raise _refuse_link(archive, info.name)


def _parquet_members(file: IO[bytes], archive: Path, classes: tuple[str, ...]) -> Iterator[Member]:
    """Read the layout of Hugging Face's PACS: ``image`` (bytes and path), ``domain``, ``label``."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("reading a parquet file needs `pip install pyarrow`") from None
    try:
        table = pyarrow.parquet.ParquetFile(file)
        for batch in table.iter_batches(256, columns=["image", "domain", "label"]):
            for row in batch.to_pylist():
                content, label = row["image"]["bytes"], row["label"]
                folder = f"{row['domain']}/{classes[label] if isinstance(label, int) else label}"
                name = f"{folder}/{_parts(row['image']['path'])[-1]}"
                yield Member(name, len(content), partial(BytesIO, content))
    except (pyarrow.ArrowException, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{archive} is damaged, or not a table of images: {error!r}") from error
