"""Time a command, and find the peak memory of it and all its children."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import psutil

_CENSUS_SECONDS = 15


def measure(
    words: Sequence[object], cwd: Path | None = None, environment: Mapping[str, str] | None = None
) -> tuple[float, float]:
    """Run Python with ``words``, and return its seconds and its peak bytes.

    Memory is the proportional set size, which counts a shared page once. Reading it for scores of
    loader processes takes a core's time, so that census is rare; in between, the main process's
    resident size is followed.
    """
    with tempfile.TemporaryFile() as log:
        started = census = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, *map(str, words)],
            cwd=cwd,
            env={**os.environ, **(environment or {})},
            stdout=log,
            stderr=log,
        )
        peak = beyond_resident = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                if time.perf_counter() - census > _CENSUS_SECONDS:
                    census = time.perf_counter()
                    own = process.memory_full_info()
                    others = sum(c.memory_full_info().pss for c in process.children(recursive=True))
                    beyond_resident = own.pss - own.rss + others
                peak = max(peak, process.memory_info().rss + beyond_resident)
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{words} failed:\n{log.read().decode(errors='replace')[-3000:]}")
        return time.perf_counter() - started, peak


def start_up_seconds(repeats: int = 9) -> tuple[float, float]:
    """Return the median time of ``--help``, and of importing the hook when Python starts."""
    helps, hooks = [], []
    for _ in range(repeats):
        started = time.perf_counter()
        command = [sys.executable, "-m", "dgproto_algo", "train", "--help"]
        subprocess.run(command, capture_output=True, check=True)
        helps.append(time.perf_counter() - started)
        command = [sys.executable, "-X", "importtime", "-c", "pass"]
        report = subprocess.run(command, capture_output=True, check=True, text=True).stderr
        hooks.append(max(map(int, re.findall(r"(\d+) \| +dgproto_algo", report))) / 1e6)
    return median(helps), median(hooks)
