"""Score a run on new labelled images, by class and by domain."""

import argparse
import json

from dgproto_algo.cli.options import (
    add_flags,
    add_model_arguments,
    add_novelty_arguments,
    given_flags,
    loaded_model,
)
from dgproto_algo.errors import left_out_lines
from dgproto_algo.spec.flags import SOURCE_FLAGS, SourceFlags, checked_values
from dgproto_algo.store.folder import Record
from dgproto_algo.text import aligned, printable

_READING = [
    name
    for name in SOURCE_FLAGS
    if name not in ("manifest", "split_column", "given_splits", "fixes")
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of ``dgproto evaluate``: the model, the labelled images and the format."""
    add_model_arguments(parser)
    add = parser.add_argument
    add("data", metavar="FOLDER_OR_MANIFEST", help="labelled images that the run has not seen")
    add("--format", choices=("text", "json"), default="text")
    add("--data_dir", help="where a manifest's paths start (default: beside it)")
    add_novelty_arguments(parser)
    add_flags(parser, "skip_unreadable", "device", "cache_dir", "no_cache", *_READING)


def run(args: argparse.Namespace) -> None:
    """Score the model on the labelled images that are new to it, and print text or JSON."""
    from dgproto_algo.workflows.evaluate import evaluate, labelled_images
    from dgproto_algo.workflows.seen import seen_by

    flags = SourceFlags(**checked_values(given_flags(args, *_READING)))
    table, model = labelled_images(args.data, args.data_dir, flags), loaded_model(args)
    options = given_flags(args, "exact_copies", "new_groups", "skip_unreadable")
    seen = None
    if not args.assume_new:
        seen = seen_by(args.run, vars(args).get("cache_dir"), flags.exact_copies)
    result = evaluate(model, table, seen, **options)
    print(json.dumps(result, indent=1) if args.format == "json" else printable(report(result)))


def report(result: Record) -> str:
    """Return an evaluation as text: accuracies by domain and class, confusions, images left out."""
    lines = [
        f"Accuracy {result['accuracy']:.1%} on {result['images']:,} images (95% interval "
        f"{result['low']:.1%} to {result['high']:.1%}); the mean over classes is "
        f"{result['balanced_accuracy']:.1%}",
        "That takes the labels to be right. Wrong ones make a good model look worse.",
    ]
    for kind in ("domain", "class"):
        if len(parts := result[f"by_{kind}"]) > 1:
            rows = [[name, *_cells(part)] for name, part in parts.items()]
            lines += ["", aligned([[kind, "images", "accuracy", "95% interval"], *rows])]
    if pairs := result["confusions"]:
        rows = [[pair["label"], pair["predicted"], f"{pair['images']:,}"] for pair in pairs]
        lines += ["", aligned([["labelled", "predicted", "images"], *rows], left=2)]
    lines += ["", f"Scored images that predict would call unknown: {result['taken_for_unknown']:,}"]
    return "\n".join([*lines, *left_out_lines(result["left_out"])])


def _cells(part: Record) -> list[str]:
    """Return a table row's image count, accuracy and interval as text, in per cent."""
    accuracy, low, high = (f"{100 * part[key]:.1f}" for key in ("accuracy", "low", "high"))
    return [f"{part['images']:,}", accuracy, f"{low} to {high}"]
