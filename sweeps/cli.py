"""The command line of ``python -m sweeps``."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from dgproto_algo.cli.main import Parser
from dgproto_algo.cli.options import (
    SPEED_SWITCHES,
    OneHparams,
    add_cache_arguments,
    add_plugin_argument,
    add_source_arguments,
    add_speed_switches,
    source_flags,
)
from dgproto_algo.errors import UserError, exit_code_of
from dgproto_algo.hparams.spec import integer
from dgproto_algo.machine import cache_home
from dgproto_algo.spec.plugins import load_plugins
from dgproto_algo.spec.resolve import parse_overrides
from sweeps.grid import SHIPPED, Block, load_grid, shipped_grids
from sweeps.launchers import LAUNCHERS, Options

_BLOCK_FLAGS = ("steps", "checkpoint_freq", "trials", "n_hparams", "datasets", "algorithms")
_RUN_FLAGS = ("no_cache", "skip_model_save", "skip_unreadable", "save_interval", "tensorboard")


def _parser() -> argparse.ArgumentParser:
    # fmt: off
    parser = Parser(prog="python -m sweeps", description="Run a grid, or see how it stands.")
    add = parser.add_argument
    add("command", choices=("launch", "status"))
    shipped = f"{', '.join(shipped_grids())} (in {SHIPPED})".replace("%", "%%")
    add("grid", help=f"a file of yours, or one of {shipped}")
    add("--data_dir", help="the folder that holds PACS/, VLCS/, ...")
    add("--output_dir", help="gets one folder for each job")
    add("--dry_run", action="store_true", help="list the jobs and the disk they need")

    add = parser.add_argument_group("changes to the grid (give `status` the same)").add_argument
    add("--steps", type=int)
    add("--checkpoint_freq", type=int)
    add("--trials", "--n_trials", type=int)
    add("--hparams", action=OneHparams,
        help="JSON, over the grid's own; an algorithm's keys go to it alone")
    add("--n_hparams", type=int, help="DomainBed's random search: the defaults and N - 1 draws")
    add("--datasets", nargs="+", help="keep only these")
    add("--algorithms", nargs="+", help="keep only these")

    group = parser.add_argument_group("passed on to each run")
    add_cache_arguments(group)
    add_plugin_argument(group)
    for flag in ("--skip_model_save", "--skip_unreadable", "--tensorboard"):
        group.add_argument(flag, action="store_true")
    group.add_argument("--save_interval", type=float, metavar="SECONDS")

    add = parser.add_argument_group("where jobs run").add_argument
    add("--launcher", choices=LAUNCHERS, help="default: local")
    add("--device", choices=("auto", "cpu", "cuda", "mps"), default="auto")
    add("--jobs", type=int, help="at one time (default: as many as fit)")
    add("--jobs_per_gpu", type=int, help="local and ray (default: 2)")
    add("--cpus_per_job", type=int, help="and so its threads (default: 1)")
    add("--retries", type=int, help="for a job that is killed (default: 2)")
    add("--ray_address", help="a running cluster, such as auto (default: a private instance)")
    add("--time_limit", type=int, metavar="MINUTES", help="slurm: before a requeue (default: 240)")
    add("--slurm_option", action="append", metavar="KEY=VALUE",
        help="slurm: an option of sbatch, such as partition=gpu; may be repeated")
    add("--no_wait", action="store_true", help="slurm: submit and return")
    # fmt: on
    add_source_arguments(parser)
    add_speed_switches(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return exit_code_of(lambda: _run(args))


def absolute(path: str | None) -> str | None:
    """Jobs may start in another working directory, or on another machine."""
    return None if path is None else str(Path(path).expanduser().absolute())


def _blocks(args: argparse.Namespace) -> list[Block]:
    from sweeps.plan import check_keys

    check_keys(blocks := load_grid(args.grid))
    changes = {name: value for name in _BLOCK_FLAGS if (value := getattr(args, name)) is not None}
    for name in ("datasets", "algorithms"):
        wanted = changes.pop(name, None)
        present = list(dict.fromkeys(value for block in blocks for value in getattr(block, name)))
        if absent := [value for value in wanted or () if value not in present]:
            raise UserError(f"--{name}: the grid has {', '.join(present)}, but not {absent[0]}")
        if wanted:
            blocks = [kept for block in blocks if (kept := block.narrowed(name, wanted))]
    return [dataclasses.replace(block, **changes) for block in blocks]


def _run(args: argparse.Namespace) -> int:
    from dgproto_algo.spec.run import RunSpec
    from sweeps.launch import describe, launch, report_status
    from sweeps.plan import make_plan

    if args.output_dir is None and not args.dry_run:
        raise UserError("--output_dir is required")
    for name, least in (
        ("jobs", 1),
        ("jobs_per_gpu", 1),
        ("cpus_per_job", 1),
        ("retries", 0),
        ("time_limit", 1),
    ):
        if getattr(args, name) is not None:
            integer(least).check(f"--{name}", getattr(args, name))
    if args.launcher != "slurm" and (args.no_wait or args.slurm_option):
        raise UserError("--no_wait and --slurm_option need --launcher slurm")
    output_dir = str(absolute(args.output_dir or "sweep_output"))
    args.manifest = list(map(absolute, args.manifest or ()))
    args.fixes = absolute(args.fixes)
    base = RunSpec(
        output_dir=output_dir,
        data_dir=absolute(args.data_dir),
        cache_dir=absolute(str(cache_home(args.cache_dir))),
        device=args.device,
        **source_flags(args),
        plugin=getattr(args, "plugin", ()),
        **{name: getattr(args, name) for name in (*_RUN_FLAGS, *SPEED_SWITCHES)},
    )
    load_plugins(base.plugin)
    plan = make_plan(_blocks(args), base, parse_overrides(args.hparams))
    if args.dry_run or args.command == "status":
        print(describe(plan) if args.dry_run else report_status(plan))
        return 0
    names = [member.name for member in dataclasses.fields(Options)]
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    given["output_dir"] = Path(output_dir)
    return launch(plan, Options(**given))
