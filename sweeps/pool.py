"""This process's workers, each of which runs one job after another."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path


class Worker:
    """A ``sweeps.worker --serve``. Closing ``stdin`` has its job save, and ends it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.place = dict(environment), Path.cwd()
        # A run keeps its own logs. This one catches what comes before them, or from a crash.
        self._errors = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "sweeps.worker", "--serve"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
        )
        self.stdin, self._replies = self._process.stdin, self._process.stdout

    @property
    def usable(self) -> bool:
        return bool(self.stdin and not self.stdin.closed and self._process.poll() is None)

    def run(self, flags: list[str], network: tuple[str, int] | None) -> tuple[int, str]:
        """Return the job's exit code, and the end of its standard error."""
        assert self.stdin and self._replies
        with contextlib.suppress(BrokenPipeError, ValueError):  # it has ended, or was closed
            self.stdin.write(json.dumps([flags, network]).encode() + b"\n")
        reply = self._replies.readline()
        code = int(reply) if reply else self._process.wait()
        self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 8000, 0))
        said = self._errors.read().decode(errors="replace")
        self._errors.truncate(self._errors.seek(0))
        return code, said

    def close(self) -> None:
        assert self.stdin and self._replies
        self.stdin.close()
        self._process.kill()  # it may still be importing; any job goes on until it has saved
        self._process.wait()
        self._replies.close()
        self._errors.close()


_idle: list[Worker] = []
_lock = threading.Lock()


def start(environment: Mapping[str, str]) -> None:
    """Have a worker do its imports now, ahead of its first job."""
    _idle.append(Worker(environment))


@contextlib.contextmanager
def borrowed(environment: Mapping[str, str]) -> Iterator[Worker]:
    """Yield an idle worker that has this environment, or a new one."""
    with _lock:
        suited = [w for w in _idle if w.usable and w.place == (environment, Path.cwd())]
        worker = suited[0] if suited else Worker(environment)
        if suited:
            _idle.remove(worker)
    kept = False
    try:
        yield worker
        kept = worker.usable
    finally:
        if kept:
            _idle.append(worker)
        else:
            worker.close()


def close_idle() -> None:
    while _idle:
        _idle.pop().close()
