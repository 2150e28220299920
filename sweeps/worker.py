"""A process for one job, so that a job leaves nothing behind and its crash ends no other."""

import atexit
import contextlib
import functools
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import connection, forkserver
from multiprocessing.process import BaseProcess

from dgproto_algo.errors import exit_code_of

# Starting a process changes the environment, and reads the exit code of any other that has ended.
_lock = threading.Lock()


def start(
    work: Callable[[], object], threads: int, variables: Mapping[str, str], errors: str
) -> BaseProcess:
    """Start ``work`` with these environment variables, and its standard error in that file."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    with _lock, environment(limits):
        # Libraries read the limit as they load, so the server suits only jobs with its own.
        if _start_server() == threads:
            new: Callable[..., BaseProcess] = multiprocessing.get_context("forkserver").Process
        else:
            new = multiprocessing.get_context("spawn").Process
        process = new(target=_main, args=(work, {**os.environ, **variables}, errors))
        process.start()
    return process


def wait(process: BaseProcess) -> int:
    """Return the exit code, which is minus the number of a signal that killed the process."""
    try:
        connection.wait([process.sentinel])
    except BaseException:  # or this process, as it exits, would wait for the whole job
        process.terminate()
        raise
    with _lock:
        process.join()
        return process.exitcode or 0


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the processes that are started within."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@functools.cache
def _start_server() -> int | None:
    """Start the fork server and return its limit of threads, or None if there can be no server."""
    if sys.platform != "linux":  # Windows cannot fork, and macOS's frameworks break if it does
        return None
    forkserver.set_forkserver_preload(["sweeps.preload"])
    try:
        forkserver.ensure_running()
    except OSError:  # as when $TMPDIR is too long for a socket's name
        return None
    return int(os.environ["OMP_NUM_THREADS"])


def _main(work: Callable[[], object], variables: dict[str, str], errors: str) -> None:
    """Do the work, in a process that is otherwise like that of a run by itself."""
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)  # for a plugin's own processes
    threading.Thread(target=_stop_with_the_launcher, daemon=True).start()

    def command() -> None:
        work()

    try:
        sys.exit(exit_code_of(command))
    finally:
        _finish()


def _stop_with_the_launcher() -> None:
    """However the launcher dies, no job is left running unwatched."""
    if launcher := multiprocessing.parent_process():
        launcher.join()
        signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill() would not let the run save


def _finish() -> None:
    """Let plugins' threads, exit handlers and open files finish, which a forked process skips."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for file in gc.get_objects():  # only the job's own, since the server's are frozen
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
