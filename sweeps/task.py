"""One job as a child process, the same under every launcher."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from dgproto_algo.runs.files import RunFolder

_POLL_SECONDS = 0.1


@dataclass
class Task:
    """Runs ``dgproto train`` with ``flags``, again if a signal ends it, and records a failure."""

    flags: list[str]
    output_dir: str
    threads: int
    retries: int
    stopping: bool = False
    _child: "subprocess.Popen[bytes] | None" = None

    def run(self, environment: Mapping[str, str] | None = None) -> bool:
        """Return whether the run is done."""
        folder = RunFolder(self.output_dir)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))
        environment = {**os.environ, **threads, **(environment or {})}
        attempts = 0
        while not self.stopping:
            if folder.is_locked():  # by an earlier launch's job, which may yet finish it
                time.sleep(_POLL_SECONDS * 10)
                continue
            if folder.done.exists():
                break
            folder.failure.unlink(missing_ok=True)
            code, cause = self._attempt(environment)
            if self.stopping or folder.done.exists() or folder.is_locked():
                continue
            attempts += 1
            if attempts > self.retries or not (code < 0 or code > 128):
                record_failure(folder, cause)
                break
        return folder.done.exists()

    def stop(self) -> None:
        """Ask the child to save and exit. Safe from another thread or a signal handler."""
        self.stopping = True
        if self._child and self._child.stdin:
            self._child.stdin.close()

    def _attempt(self, environment: dict[str, str]) -> tuple[int, str]:
        # The run keeps its own logs. This one catches what comes before them, or from a crash.
        with tempfile.TemporaryFile() as errors:
            command = [sys.executable, "-m", "sweeps.worker", *self.flags]
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": errors}
            with subprocess.Popen(command, env=environment, **streams) as child:  # type: ignore[call-overload]
                self._child = child
                while child.poll() is None:
                    if self.stopping:
                        self.stop()
                    time.sleep(_POLL_SECONDS)
            self._child = None
            return child.returncode, _cause(child.returncode, errors)


def record_failure(folder: RunFolder, cause: str) -> None:
    with contextlib.suppress(OSError):  # the cause may be a full disk
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.failure.write_text(cause + "\n", "utf-8")


def _cause(code: int, errors: IO[bytes]) -> str:
    if code < 0:
        memory = " (out of memory?)" if -code == signal.SIGKILL else ""
        return f"killed by {signal.Signals(-code).name}{memory}"
    errors.seek(max(errors.seek(0, os.SEEK_END) - 8000, 0))
    lines = errors.read().decode(errors="replace").strip().splitlines()
    named = [line for line in lines if line.startswith("error: ") or "Error: " in line]
    return (named or lines or [f"exit code {code}"])[-1].removeprefix("error: ")
