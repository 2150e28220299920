"""Score an ensemble of finished runs, as EoA does, or average their weights, as DiWA does."""

import argparse

from dgproto_algo.cli.options import add_device_argument
from dgproto_algo.store.folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # fmt: off
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN_DIR", help="runs of one trial seed")
    add("--output_dir", required=True, help="the folder for the result")
    add("--selection", help="each run's model (default: eoa; with --average_weights: iid)")
    group = parser.add_argument_group("DiWA, which needs the runs' data")
    add = group.add_argument
    add("--average_weights", nargs="?", const="uniform", choices=("uniform", "greedy"),
        help="of all runs, or of those that validation accuracy admits")
    add("--data_dir", help="if the data has moved")
    add("--cache_dir")
    # fmt: on
    add_device_argument(group)


def run(args: argparse.Namespace) -> None:
    from dgproto_algo.reporting.closing import closing_table

    members, output = [RunFolder(path) for path in args.runs], RunFolder(args.output_dir)
    if kind := args.average_weights:
        from dgproto_algo.training.devices import choose_device
        from dgproto_algo.workflows.averaging import average_weights

        where = choose_device(args.device or "auto"), args.data_dir, args.cache_dir
        summary = average_weights(members, output, args.selection or "iid", kind, *where)
    else:
        from dgproto_algo.workflows.ensemble import score_ensemble

        summary = score_ensemble(members, output, args.selection or "eoa")
    count = len(summary.get("averaged", members))
    print(f"{summary['args']['algorithm']} of {count} runs\n{closing_table(summary)}")
