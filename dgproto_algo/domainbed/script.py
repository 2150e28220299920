"""Read the flags and state of the running DomainBed script, and add our part to its records."""

import argparse
import os
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from dgproto_algo.caveats import record_caveats_in
from dgproto_algo.errors import DgprotoError, UserError
from dgproto_algo.spec.code import code_digests, plugin_digests
from dgproto_algo.spec.overrides import refuse_failed_overrides
from dgproto_algo.spec.plugins import load_installed, load_plugins, locate

_INHERITED = "DGPROTO_PLUGINS"


def running(script: str) -> bool:
    """Say whether ``domainbed/scripts/<script>.py`` is the main program."""
    file = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    return Path(file).absolute().parts[-3:] == ("domainbed", "scripts", f"{script}.py")


def train_args() -> argparse.Namespace | None:
    """Return the parsed flags of DomainBed's ``train.py``, or None if that is not running."""
    return getattr(sys.modules["__main__"], "args", None) if running("train") else None


def needs_our_runner(reason: str) -> UserError:
    """Return the error for something that DomainBed's loop cannot do and ours can."""
    return UserError(f"DomainBed's loop {reason}; run `dgproto train` with the same flags")


def flag_values(flag: str) -> tuple[list[str], list[str]]:
    """Return every value of this flag on the command line, and the remaining words."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="values", action="append", default=[])
    parsed, rest = parser.parse_known_args()
    return parsed.values, rest


def take_plugin_flags() -> None:
    """In a DomainBed script, load ``--plugin`` and remove it from ``sys.argv``.

    A sweep's children inherit the plugins through the environment. This also refuses ``--recipe``
    and ``--protocol`` in ``train.py``, and makes our errors print as one line.
    """
    if any(map(running, ("train", "sweep", "collect_results", "list_top_hparams"))):
        given, sys.argv[1:] = flag_values("--plugin")
        _report_errors_plainly()
        for flag in ("--recipe", "--protocol"):
            if running("train") and flag_values(flag)[0]:
                raise needs_our_runner(f"cannot follow {flag}")
        plugins = [*filter(None, os.environ.get(_INHERITED, "").split(os.pathsep)), *given]
        if plugins:
            os.environ[_INHERITED] = os.pathsep.join(map(locate, plugins))
        load_plugins(plugins)
        load_installed()


def run_size() -> tuple[int, int]:
    """Return the numbers of training images and steps in ``train.py``, and record them."""
    main = sys.modules["__main__"]
    sizes = [len(env) for i, (env, _) in enumerate(main.in_splits) if i not in main.args.test_envs]
    steps = main.args.steps or main.dataset.N_STEPS
    vars(main.args).get("dgproto", {}).update(training_images=sum(sizes), steps=steps)
    return sum(sizes), steps


def claim_run(args: argparse.Namespace) -> None:
    """Add ``args.dgproto``, which marks a run that uses dgproto, and record caveats in it.

    The script copies its flags into every record, so the run's revisions and caveats go there.
    """
    revisions = {"algorithm": [1]}  # which stays for DomainBed's own, as in an unmarked run
    args.dgproto = {"format": 1, "revisions": revisions, "caveats": [], "code": {}, "plugins": {}}
    record_caveats_in(args.dgproto["caveats"])


def claimed() -> bool:
    """Say whether DomainBed's ``train.py`` is running and its run is marked as using dgproto."""
    return hasattr(train_args(), "dgproto")


def record_part(name: str, part: Any, revision: int) -> None:
    """Add the revision and code digests of the algorithm or noise to a marked run's record."""
    if added := getattr(train_args(), "dgproto", None):
        refuse_failed_overrides([part])
        added["revisions"][name] = [revision]
        added["code"] |= code_digests({name: part})
        added["plugins"] |= plugin_digests([part])


def _report_errors_plainly() -> None:
    """Install an exception hook that ends the script with one line for dgproto's own errors."""
    previous = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """Print a DgprotoError as one line and exit; pass other errors to the previous hook."""
        if isinstance(error, DgprotoError):
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.exit_code)
        previous(kind, error, trace)

    sys.excepthook = report
