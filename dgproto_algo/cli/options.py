"""Flags that several commands share."""

import argparse


def add_cache_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--cache_dir",
        help="where decoded images are kept (default: $DGPROTO_CACHE_DIR or ~/.cache/dgproto)",
    )
    parser.add_argument(
        "--no_cache", action="store_true", help="decode images on the fly; slower, needs no disk"
    )


def add_device_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--device", default="auto", help="auto (a GPU if there is one), cpu, cuda, cuda:N or mps"
    )
