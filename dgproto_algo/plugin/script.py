"""What the plugin can learn of the DomainBed script that is running, and how it ends it."""

import argparse
import sys
from pathlib import Path
from types import TracebackType

from dgproto_algo.caveats import record_caveats_in
from dgproto_algo.errors import DgprotoError


def running(script: str) -> bool:
    """Say whether ``domainbed/scripts/<script>.py`` is the main program."""
    file = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    return Path(file).absolute().parts[-3:] == ("domainbed", "scripts", f"{script}.py")


def train_args() -> argparse.Namespace | None:
    """Return the flags of DomainBed's ``train.py``, which keeps them in a global."""
    return getattr(sys.modules["__main__"], "args", None) if running("train") else None


def claim_run(args: argparse.Namespace) -> None:
    """Mark the run as one that uses something of ours.

    The script copies its flags into every record, so the run's revisions and caveats go there.
    """
    args.dgproto = {"format": 1, "revisions": {}, "caveats": []}
    record_caveats_in(args.dgproto["caveats"])
    report_errors_plainly()


def claimed() -> bool:
    return hasattr(train_args(), "dgproto")


def record_revision(part: str, number: int) -> None:
    if added := getattr(train_args(), "dgproto", None):
        added["revisions"][part] = [number]


def report_errors_plainly() -> None:
    """Let our own errors end the script with one line and their exit code."""
    previous = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, DgprotoError):
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.exit_code)
        previous(kind, error, trace)

    sys.excepthook = report
