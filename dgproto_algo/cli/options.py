"""Flags that several commands share."""

import argparse
from typing import Any

from dgproto_algo.spec.flags import COLUMNS, SOURCE_FLAGS
from dgproto_algo.spec.resolve import GIVEN_TWICE


class OneHparams(argparse.Action):
    """Refuses a second ``--hparams``, which would silently replace the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        if namespace.hparams not in (None, values):
            parser.error(f"--hparams {GIVEN_TWICE}")
        namespace.hparams = values


def add_cache_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--cache_dir",
        help="for decoded images and features (default: $DGPROTO_CACHE_DIR or ~/.cache/dgproto)",
    )
    parser.add_argument(
        "--no_cache", action="store_true", help="cache no image or feature; slower, needs no disk"
    )


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("labels and splits of your own").add_argument
    formats = "CSV, TSV, xlsx, Parquet, or `path label` lines"
    add("--manifest", nargs="+", action="extend", metavar="FILE", help=formats)
    for name in COLUMNS:
        text = f"default: {name}" + "; `none` ignores it" * (name not in ("path", "label"))
        add(f"--{name}_column", metavar="NAME", help=text)
    add("--given_splits", action="store_true", help="keep train, val and test folders as they are")
    add("--fixes", metavar="FILE", help="path,label rows that replace labels; an empty one drops")


def source_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in SOURCE_FLAGS if (value := getattr(args, name))}


def add_plugin_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=argparse.SUPPRESS,
        metavar="FILE_OR_MODULE",
        help="code that registers algorithms, noise, datasets or callbacks; may be repeated",
    )


def add_device_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--device", default="auto", help="auto (a GPU if there is one), cpu, cuda, cuda:N or mps"
    )


SPEED_SWITCHES = {
    "data_on_device": "keep all images on the GPU; if they do not fit, prefetch",
    "prefetch": "gather the next batch in a thread, into pinned memory",
    "compile": "torch.compile the losses and the augmentation",
    "cuda_graph": "capture the whole step as a CUDA graph",
}


def add_speed_switches(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for speed on a GPU (off by default, as never tried on one)")
    for name, text in SPEED_SWITCHES.items():
        group.add_argument(f"--{name}", action="store_true", help=text)
