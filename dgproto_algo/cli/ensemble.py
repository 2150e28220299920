"""Score an ensemble of finished runs, as EoA does."""

import argparse

from dgproto_algo.runs.files import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="runs of one trial seed")
    parser.add_argument("--output_dir", required=True, help="the folder for the ensemble's result")
    parser.add_argument("--selection", default="eoa", help="each run's model (default: eoa)")


def run(args: argparse.Namespace) -> None:
    from dgproto_algo.results.ensemble import score_ensemble
    from dgproto_algo.runs.closing import closing_table

    members = [RunFolder(path) for path in args.runs]
    summary = score_ensemble(members, RunFolder(args.output_dir), args.selection)
    print(f"{summary['args']['algorithm']} of {len(members)} runs\n{closing_table(summary)}")
