"""One job as a child process, the same under every launcher."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass

from dgproto_algo.store.folder import RunFolder
from sweeps import pool

_POLL_SECONDS = 1


@dataclass
class Task:
    """Runs ``dgproto train`` with ``flags``, again if a signal ends it, and records a failure."""

    flags: list[str]
    output_dir: str
    threads: int
    retries: int
    stopping: bool = False
    _child: pool.Worker | None = None
    network: tuple[str, int] | None = None  # the pretrained backbone and its image size

    def run(self, environment: Mapping[str, str] | None = None) -> bool:
        """Return whether the run is done."""
        folder = RunFolder(self.output_dir)
        environment = job_environment(self.threads, environment or {})
        attempts = 0
        while not self.stopping:
            if folder.is_locked():  # by an earlier launch's job, which may yet finish it
                time.sleep(_POLL_SECONDS)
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
        with pool.borrowed(environment) as worker:
            self._child = worker
            if self.stopping:
                self.stop()
            code, errors = worker.run(self.flags, self.network)
            self._child = None
        return code, _cause(code, errors)


def job_environment(threads: int, more: Mapping[str, str]) -> dict[str, str]:
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    return {**os.environ, **limits, **more}


def record_failure(folder: RunFolder, cause: str) -> None:
    with contextlib.suppress(OSError):  # the cause may be a full disk
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.failure.write_text(cause + "\n", "utf-8")


def _cause(code: int, errors: str) -> str:
    if code < 0:
        memory = " (out of memory?)" if -code == signal.SIGKILL else ""
        return f"killed by {signal.Signals(-code).name}{memory}"
    lines = errors.strip().splitlines()
    named = [line for line in lines if line.startswith("error: ") or "Error: " in line]
    return (named or lines or [f"exit code {code}"])[-1].removeprefix("error: ")
