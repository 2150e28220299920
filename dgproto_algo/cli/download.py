"""Download PACS or VLCS, or unpack a copy obtained by hand."""

import argparse
from pathlib import Path

DOWNLOADS = ("PACS", "VLCS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", choices=DOWNLOADS, type=str.upper)
    add("--data_dir", required=True, help="gets a folder of the dataset's name")
    add("--archive", metavar="FILE", help="a zip, tar or parquet file to use instead")
    add("--allow_incomplete", action="store_true", help="accept other than the official counts")


def run(args: argparse.Namespace) -> None:
    from dgproto_algo.data.sources.download import download

    archive = Path(args.archive).expanduser() if args.archive else None
    download(args.dataset, Path(args.data_dir).expanduser(), archive, args.allow_incomplete)
