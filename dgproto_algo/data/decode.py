"""From an image file to a square of RGB bytes."""

import contextlib
import hashlib
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from dgproto_algo.errors import UserError
from dgproto_algo.machine import usable_cores

MAX_PIXELS = 300_000_000  # the largest phone cameras give 200 million
_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Decoded:
    """One file's pixels ``[S, S, 3]``, upright ``(width, height)`` and digest, or its fault."""

    pixels: NDArray[np.uint8] | None = None
    size: tuple[int, int] = (0, 0)
    digest: bytes = b""
    truncated: bool = False
    fault: str = ""


def to_square(image: Image.Image, side: int, as_seen: bool) -> NDArray[np.uint8]:
    """Resize as DomainBed does for evaluation.

    With ``as_seen``, first show the image as a viewer would: upright, on white where it is
    transparent, and with deep pixels scaled to 8 bits rather than clipped.
    """
    if as_seen:
        image = _eight_bit(ImageOps.exif_transpose(image), image.format)
        if image.has_transparency_data:
            ground = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(ground, image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR))


def _eight_bit(image: Image.Image, file_format: str | None) -> Image.Image:
    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    high = float(values.max())
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PPM", "PNG")):
        full = 65535.0
    else:  # 32-bit pixels declare no range: take the smallest usual one, allowing some overshoot
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        full = next((top for top in usual if high <= 2 * top), high)
    return Image.fromarray(np.rint(values.clip(0, full) * (255 / full)).astype(np.uint8))


def _formats() -> list[str]:
    """Return Pillow's readers, without those that start another program or are only stubs."""
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in Image.ID if name not in ("EPS", "WMF", "MPEG", "HDF5", "GRIB", "BUFR")]


_FORMATS = _formats()


@contextlib.contextmanager
def _pillow_set(tolerant: bool) -> Iterator[None]:
    """Set Pillow's global switches for a while: DomainBed, for one, changes them on import."""
    before = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = tolerant, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = before


def looks_like_image(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with _pillow_set(tolerant=False), Image.open(path, formats=_FORMATS):
            return True
    except Exception:  # a reader may raise anything on a file that is not its own
        return False


def _decode(path: Path, side: int, as_seen: bool, truncated: bool = False) -> Decoded:
    try:
        if not path.is_file():
            return Decoded(fault="not a file, or a broken link")
        content = path.read_bytes()
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                return Decoded(fault=f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels")
            if as_seen:
                image.draft(None, (2 * side, 2 * side))  # a large JPEG decodes at a fraction
            pixels = to_square(image, side, as_seen)
            if as_seen and image.getexif().get(0x0112, 1) in (5, 6, 7, 8):
                width, height = height, width
        return Decoded(pixels, (width, height), hashlib.sha256(content).digest(), truncated)
    except UnidentifiedImageError:
        if path.suffix.lower() in (".heic", ".heif") and "HEIF" not in _FORMATS:
            return Decoded(fault="HEIC needs `pip install pillow-heif`")
        return Decoded(fault="not an image in a known format" if content else "empty file")
    except Exception as error:  # a decoder may raise anything on a damaged file
        return Decoded(fault=getattr(error, "strerror", None) or str(error) or repr(error))


def decode_files(
    paths: Sequence[str | os.PathLike[str]], side: int, as_seen: bool, base: Path = Path()
) -> Iterator[Decoded]:
    """Decode files on all cores, in order, holding only a few at a time.

    Of a truncated file, what is there is read. Pillow's switch for that is global, so such files
    get their second try between chunks, when no other thread is decoding.
    """
    workers = min(usable_cores(), 16)
    chunk = max(min(_CHUNK_BYTES // (3 * side * side), 256), workers)

    def decode_all(files: list[Path]) -> list[Decoded]:
        return [_decode(file, side, as_seen) for file in files]

    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(paths), chunk):
            files = [base / path for path in paths[start : start + chunk]]
            share = -(-len(files) // workers)
            shares = [files[i : i + share] for i in range(0, len(files), share)]
            with _pillow_set(tolerant=False):
                results = [result for part in pool.map(decode_all, shares) for result in part]
            for file, result in zip(files, results, strict=True):
                if "truncated" in result.fault.lower():
                    with _pillow_set(tolerant=True):
                        result = _decode(file, side, as_seen, truncated=True)
                yield result


@dataclass(frozen=True)
class FilePixels:
    """The pixels of a list of files, decoded anew whenever they are asked for.

    A file that no longer has its entry in ``digests`` is an error: the run's fingerprint would lie.
    """

    base: Path
    paths: list[str]
    side: int
    as_seen: bool
    digests: Sequence[bytes] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), self.side, self.side, 3

    def __getitem__(self, indices: Any) -> NDArray[np.uint8]:
        paths = [self.paths[index] for index in indices]
        images = []
        decoded = decode_files(paths, self.side, self.as_seen, self.base)
        for index, path, image in zip(indices, paths, decoded, strict=True):
            if image.pixels is None:
                raise OSError(f"{self.base / path} can no longer be read: {image.fault}")
            if self.digests is not None and image.digest != self.digests[index]:
                raise UserError(
                    f"{self.base / path} has changed since the run began; put it back to resume, "
                    "or choose another --output_dir"
                )
            images.append(image.pixels)
        return np.stack(images)
