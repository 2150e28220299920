"""``dgproto train`` as a launcher's child: when its standard input closes, it saves and stops.

The system closes that pipe however the launcher dies, so no job is ever left running unwatched.

With ``--serve`` it loads the libraries and the pretrained weights once, and then forks a process
for each request on that pipe. So a job leaves nothing behind, and its crash ends no other.
"""

import atexit
import contextlib
import gc
import io
import json
import os
import signal
import sys
import threading
from importlib import import_module
from typing import NoReturn

from dgproto_algo.cli.main import main
from dgproto_algo.errors import exit_code_of

# None of these may start CUDA or OpenMP's threads, which do not survive a fork.
_SHARED = (
    "dgproto_algo.api",
    "dgproto_algo.workflows.train",
    "dgproto_algo.backbones.timm_models",
    "torch._dynamo",  # which every optimiser imports
    "wcwidth",
)
_CAN_FORK = sys.platform == "linux"  # macOS's frameworks break in a forked process


def _stop_with_the_launcher() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _train(flags: list[str]) -> int:
    from dgproto_algo.training.devices import refuse_unusable_gpu

    threading.Thread(target=_stop_with_the_launcher, daemon=True).start()
    refused = "--device=auto" in flags and exit_code_of(refuse_unusable_gpu)
    return refused or main(["train", *flags])


def _serve() -> NoReturn:
    """Answer each line of JSON, ``[flags, network]``, with a line that has the exit code."""
    replies = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the job, which saves
    for module in _SHARED if _CAN_FORK else ():
        import_module(module)
    gc.freeze()  # or each job's collector would copy all those objects' pages
    for line in sys.stdin:
        flags, network = json.loads(line)
        if network and _CAN_FORK:
            with contextlib.suppress(Exception):  # the job meets it again, and reports it
                import_module("dgproto_algo.backbones.timm_models").preload(*network)
        if not (job := os.fork()):
            os.close(replies)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if not _CAN_FORK:
                os.execv(sys.executable, [sys.executable, "-m", "sweeps.worker", *flags])
            _exit_quickly(_train(flags))
        os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
    os._exit(0)  # it has nothing to save


def _exit_quickly(code: int) -> NoReturn:
    """Let plugins' threads and handlers finish, but skip the unloading of the libraries."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for file in gc.get_objects():  # only the job's own, since the others are frozen
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    sys.exit(_serve() if sys.argv[1:] == ["--serve"] else _train(sys.argv[1:]))
