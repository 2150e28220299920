"""What this machine offers: cores, memory, disk, and a place for caches."""

import ctypes
import os
import platform
import shutil
from pathlib import Path

import psutil
from platformdirs.unix import Unix


def usable_cores() -> int:
    """Return the cores this process may use: its affinity, within ``OMP_NUM_THREADS``."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
    cores = len(affinity()) if affinity else psutil.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


def memory_bytes() -> int:
    return psutil.virtual_memory().total


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks, for the rest of the process, rather than unmap them.

    Otherwise every activation on the CPU is mapped afresh at every step, and the kernel zeroes it
    page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def cache_home(override: str | None = None) -> Path:
    if chosen := override or os.environ.get("DGPROTO_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Unix("dgproto").user_cache_path  # on macOS too, beside PyTorch's and Hugging Face's


def free_bytes(path: Path) -> int:
    """Return the free space where ``path`` is, or would be made."""
    path = path.absolute()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def bytes_text(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"
