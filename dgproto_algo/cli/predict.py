"""Print path,label,confidence as CSV for image files or folders."""

import argparse
import sys
from collections.abc import Iterator

from dgproto_algo.cli.options import add_flags
from dgproto_algo.errors import UserError, warn
from dgproto_algo.text import printable, write_csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN_DIR", help="a finished run, or a model.pkl")
    add("paths", nargs="+", metavar="PATH", help="images, or folders searched at any depth")
    add("--selection", help="swad, eoa, iid or last (default: the first that the run has)")
    add("--skip_unreadable", action="store_true", help="succeed even if some files cannot be read")
    add_flags(parser, "device")


def run(args: argparse.Namespace) -> None:
    from dgproto_algo.data.sources.files import image_files

    files = image_files(args.paths)

    from dgproto_algo.data.load import list_faults
    from dgproto_algo.training.devices import choose_device
    from dgproto_algo.workflows.loading import load_model

    model = load_model(args.run, args.selection).to(choose_device(args.device))
    print(f"Using the {model.selection} model of {args.run}", file=sys.stderr)
    if model.batch_dependent:
        warn(
            f"{model.algorithm.name}'s prediction for an image may depend on the others given "
            "with it, unless the class sets batch_dependent = False"
        )
    faults: dict[str, str] = {}

    def rows() -> Iterator[tuple[str, str, str]]:
        for file, label, confidence in model.classify(files, faults):
            yield printable(file), label, f"{confidence:.4f}"

    write_csv(sys.stdout, ("path", "label", "confidence"), rows())
    if faults:
        problem = f"cannot read {len(faults)} of the files, which have no row"
        if not args.skip_unreadable:
            raise UserError(f"{problem} (--skip_unreadable accepts that):{list_faults(faults)}")
        warn(f"{problem}:{list_faults(faults)}")
