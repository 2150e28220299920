"""DomainBed's sweep script, with its flags, on our planner and launchers."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dgproto_algo.cli.main import Parser
from dgproto_algo.cli.options import OneHparams, add_plugin_argument
from dgproto_algo.errors import UserError, exit_code_of
from dgproto_algo.spec.catalog import ALGORITHMS, DATASETS
from dgproto_algo.spec.resolve import parse_overrides
from dgproto_algo.spec.run import RunSpec
from sweeps.cli import absolute
from sweeps.grid import Block
from sweeps.launch import describe, launch
from sweeps.launchers import Options
from sweeps.plan import make_plan, train_flags
from sweeps.status import job_status

_BENCHMARKS = [
    name
    for name in DATASETS
    if DATASETS[name].domains and not name.startswith(("Debug", "RotatedD"))
]
# Its `local` runs one job at a time, and its `multi_gpu` one on each GPU.
_LAUNCHERS: dict[str, dict[str, Any]] = {
    "local": {"jobs": 1},
    "multi_gpu": {"jobs_per_gpu": 1},
    "dummy": {},
    "ray": {"launcher": "ray"},
    "slurm": {"launcher": "slurm"},
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m domainbed.scripts.sweep", description=__doc__)
    add = parser.add_argument
    add("command", choices=("launch", "delete_incomplete"))
    add("--datasets", nargs="+", default=_BENCHMARKS)
    add("--algorithms", nargs="+", default=list(ALGORITHMS))
    add("--output_dir", required=True)
    add("--data_dir", required=True)
    add("--command_launcher", required=True, choices=_LAUNCHERS)
    for name, default in {
        "n_hparams_from": 0,
        "n_hparams": 20,
        "n_trials": 3,
        "steps": None,
    }.items():
        add(f"--{name}", type=int, default=default)
    add("--seed", type=int, help="has no effect, as in DomainBed")
    add("--task", default="domain_generalization")
    add("--hparams", action=OneHparams)
    add("--holdout_fraction", type=float, default=0.2)
    add("--single_test_envs", action="store_true")
    add("--skip_confirmation", action="store_true")
    add_plugin_argument(parser)
    args = parser.parse_args(argv)
    return exit_code_of(lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    names = ("n_hparams_from", "n_hparams", "steps", "task", "holdout_fraction")
    block = Block(
        args.datasets,
        args.algorithms,
        trials=args.n_trials,
        plugins=getattr(args, "plugin", []),
        test_envs="each" if args.single_test_envs else "pairs",
        **{name: getattr(args, name) for name in names},
    )
    base = RunSpec(output_dir=str(absolute(args.output_dir)), data_dir=absolute(args.data_dir))
    plan = make_plan([block], base, parse_overrides(args.hparams))
    print(describe(plan))
    if args.command == "delete_incomplete":
        broken = [j for j in plan.jobs.values() if job_status(j).state in ("cut off", "failed")]
        if _confirmed(args, f"Delete {len(broken)} jobs, which `launch` would resume?"):
            for job in broken:
                shutil.rmtree(job.folder.path)
        return 0
    if not _confirmed(args, "Launch them?"):
        return 0
    if args.command_launcher == "dummy":
        for job in plan.jobs.values():
            print(shlex.join(["dgproto", "train", *train_flags(job.spec)]))
        return 0
    return launch(
        plan, Options(output_dir=Path(base.output_dir), **_LAUNCHERS[args.command_launcher])
    )


def _confirmed(args: argparse.Namespace, question: str) -> bool:
    try:
        return args.skip_confirmation or input(f"{question} (y/n) ").strip().lower()[:1] == "y"
    except EOFError:
        raise UserError("there is no one to confirm; pass --skip_confirmation") from None


if __name__ == "__main__":
    sys.exit(main())
