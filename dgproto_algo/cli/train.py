"""Train one model with the built-in runner."""

import argparse

from dgproto_algo.cli.options import (
    OneHparams,
    add_cache_arguments,
    add_device_argument,
    add_source_arguments,
    add_speed_switches,
)
from dgproto_algo.spec.catalog import ALGORITHMS, DATASETS
from dgproto_algo.spec.run import TASKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # fmt: off
    add = parser.add_argument_group("DomainBed's flags").add_argument
    add("--algorithm",
        help=f"{', '.join(ALGORITHMS)}, a plugin's or a checkout's (default: ERM)")
    add("--dataset", help=f"{', '.join(DATASETS)} (default without --data_dir: RotatedDigits)")
    add("--data_dir", help="the folder that holds PACS/, VLCS/, ... or, for Folders, the domains")
    add("--output_dir", help="the run's folder (default: train_output)")
    add("--test_envs", nargs="+", metavar="DOMAIN",
        help="the held-out domains, by index or name; `none` trains on all (default: 0)")
    add("--hparams", action=OneHparams,
        help="""hyper-parameters as JSON, such as '{"lr": 1e-4, "swad": true}'""")
    add("--hparams_seed", type=int, help="0 for the defaults, or a draw of the random search")
    add("--trial_seed", type=int, help="seeds the splits, the noise and the random search")
    add("--seed", type=int, help="seeds everything else")
    add("--steps", type=int, help="default: 5001 (RotatedDigits: 401)")
    add("--checkpoint_freq", type=int, help="steps between validations (default: the dataset's)")
    add("--holdout_fraction", type=float, help="the share of each domain set aside (default: 0.2)")
    add("--task", choices=TASKS)
    add("--uda_holdout_fraction", type=float, help="the share of a target given without labels")
    add("--skip_model_save", action="store_true", help="write no weights")
    add("--save_model_every_checkpoint", action="store_true")

    ours = parser.add_argument_group("our flags")
    add_device_argument(ours)
    add_cache_arguments(ours)
    add = ours.add_argument
    add("--recipe", metavar="NAME",
        help="robust: for labels that may be wrong. --algorithm and --hparams override it")
    add("--eval_all", action="store_true", help="score every split at every checkpoint")
    add("--skip_unreadable", action="store_true", help="leave out, and record, unreadable images")
    add("--save_interval", type=float, metavar="SECONDS",
        help="between saves for resuming (default: 120, or more to keep saving under 2%%)")
    add("--tensorboard", action="store_true", help="also log the curve for TensorBoard")
    # fmt: on
    add_source_arguments(parser)
    add_speed_switches(parser)


def run(args: argparse.Namespace) -> None:
    from dgproto_algo.api import train

    train(**vars(args))
