"""Make tables from the runs below a folder, ours and DomainBed's."""

import argparse
import gzip
import sys
from pathlib import Path

from dgproto_algo.errors import UserError
from dgproto_algo.store.folder import is_gzip

_SUFFIXES = {
    "text": ".txt",
    "csv": ".csv",
    "json": ".json",
    "latex": ".tex",
    "markdown": ".md",
    "html": ".html",
    "runs": ".runs.jsonl",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # fmt: off
    add = parser.add_argument
    add("--input_dir", nargs="+", action="extend", required=True,
        help="searched at any depth; or .runs.jsonl files")
    add("--format", choices=_SUFFIXES, help="default: by the suffix of --output, or else text")
    add("--latex", dest="format", action="store_const", const="latex", help="--format latex")
    add("--output", help="a file to write, instead of printing")
    add("--table", type=int, choices=range(1, 7), help="one of the paper's tables, in its layout")
    add("--paper", action="store_true", help="with --table: show the paper's figures alongside")
    add("--selection", nargs="+",
        help="of iid, leave_one_out, oracle, swad, eoa, last or a callback (default: all but last)")
    add("--metric", nargs="+", default=["ood", "id"],
        help="of ood, id and val (default: the first two), and balanced, worst, by_class and "
             "given, or such as ood_balanced; choose settings by val or val_balanced alone")
    add("--tune", nargs="+", default=(), metavar="KEY",
        help="choose these keys' values by validation, instead of giving each value a row")
    add("--spread", default="domainbed", help="domainbed (default), sem or std")
    add("--digits", type=int, choices=range(7), help="decimals (default: 1; with --table: 2)")
    # fmt: on


def run(args: argparse.Namespace) -> None:
    from dgproto_algo.reporting.report import Report
    from dgproto_algo.reporting.tables import Style

    if args.paper and not args.table:
        raise UserError("--paper needs --table")
    output = Path(args.output).expanduser() if args.output else None
    if output and not output.parent.is_dir():
        raise UserError(f"--output: the folder {output.parent} does not exist")
    name = output.name.lower().removesuffix(".gz") if output else ""
    format = args.format or next((f for f, end in _SUFFIXES.items() if name.endswith(end)), "text")
    style = Style(args.spread, (2 if args.table else 1) if args.digits is None else args.digits)
    report = Report.of(
        args.input_dir,
        args.selection,
        style,
        table=args.table,
        with_paper=args.paper,
        metrics=args.metric,
        tune=args.tune,
    )
    text = report.render(format)
    if output and is_gzip(output):
        output.write_bytes(gzip.compress(text.encode("utf-8", "backslashreplace"), mtime=0))
    elif output:
        output.write_text(text, "utf-8", "backslashreplace")
    else:
        sys.stdout.write(text)
