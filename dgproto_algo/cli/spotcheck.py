"""Draw a few images for a person to check, and estimate the true accuracy from the answers."""

import argparse
import json
import shlex
from pathlib import Path

from dgproto_algo.cli.options import add_flags, add_novelty_arguments
from dgproto_algo.errors import left_out_lines
from dgproto_algo.store.folder import Record
from dgproto_algo.text import aligned, printable

_LISTED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of ``dgproto spotcheck``: the run, the images, the sample and the answers."""
    add = parser.add_argument
    add("run", metavar="RUN_DIR", help="a finished run")
    add("new_images", nargs="*", metavar="IMAGES", help="unlabelled images (default: the run's)")
    add("--output_dir", required=True, help="gets sample.csv and spotcheck.html")
    add("--images", type=int, metavar="N", help="how many to draw in all (default: 60)")
    add("--answers", metavar="FILE", help="the page's export, or sample.csv filled in")
    add("--format", choices=("text", "json"), default="text")
    add("--seed", type=int, help="of the sample (default: 0)")
    add("--data_dir", help="where the run's own images lie, if they have moved")
    add("--selection", help="the model that predicts new images, as for predict")
    add_novelty_arguments(parser)
    add_flags(parser, "device", "cache_dir")


def run(args: argparse.Namespace) -> None:
    """Draw a sample or, with ``--answers``, estimate the accuracy; print text or JSON."""
    from dgproto_algo.workflows.spotcheck import spotcheck

    options = {
        name: value for name, value in vars(args).items() if name not in ("format", "plugin")
    }
    result, folder = spotcheck(**options), Path(args.output_dir)
    if args.format == "json":
        print(json.dumps(result, indent=1))
    elif args.answers:
        print(printable(answers_text(result, folder)))
    else:
        words = ["dgproto", "spotcheck", args.run, "--output_dir", args.output_dir]
        print(printable(sample_text(result)))
        print(f"\nOpen {shlex.quote(str(folder / 'spotcheck.html'))}, or fill in sample.csv. Then:")
        print(shlex.join([*words, "--answers", "answers.csv"]))


def sample_text(result: Record) -> str:
    """Return text on the sample's size, and on the classes predicted for new and known images."""
    lines = [f"Drew {result['sampled']:,} of {result['images']:,} images"]
    lines += left_out_lines(result.get("left_out", {}))
    if "new" in result:
        sites = {name: result[name] for name in ("new", "known") if name in result}
        new = result["new"]["predicted"]
        known = result["known"]["predicted"] if "known" in result else new
        classes = sorted(new, key=lambda name: (-abs(new[name] - known[name]), -new[name]))
        rows = [["", *(f"{name} images" for name in sites)]]
        for name in classes[:_LISTED]:
            shares = [f"{site['predicted'][name]:.0%}" for site in sites.values()]
            rows.append([f"predicted as {name}", *shares])
        rows.append(["mean confidence", *(f"{site['confidence']:.2f}" for site in sites.values())])
        unknown = (
            f"{result['new']['unknown']:.0%} of the new images are probably of no known class."
        )
        lines += ["", aligned(rows), unknown, "None of this is an accuracy; the answers give that."]
    return "\n".join(lines)


def answers_text(result: Record, folder: Path) -> str:
    """Return a spot check's estimates as text, with any swapped classes and the fixes to apply."""
    lines = [f"Accuracy: {_estimate(result)}, from {result['checked']:,} answers"]
    if missing := result["sampled"] - result["checked"]:
        lines.append(f'{missing:,} images have no answer or "cannot tell", and widen the interval')
    if result["to_halve"]:
        lines.append(f"About {result['to_halve']:,} further answers would halve the interval")
    if len(by_domain := result["by_domain"]) > 1:
        rows = [[name, str(part["checked"]), _estimate(part)] for name, part in by_domain.items()]
        lines += ["", aligned([["domain", "answers", "accuracy"], *rows]), ""]
    if wrong := result.get("wrong_labels"):
        lines.append(f"Wrong labels: {_estimate(wrong, 'share')}")
    reported = result.get("report")
    if reported and (result["high"] < reported["low"] or reported["high"] < result["low"]):
        lines.append(
            f"The answers contradict the run's own report of {reported['low']:.1%} to "
            f"{reported['high']:.1%}. Go by the answers"
        )
    lines += [
        f"What the model calls {pair['predicted']} is mostly {pair['answer']} "
        f"({pair['images']} answers); its label may be swapped"
        for pair in result["swapped"]
    ]
    if result.get("fixes"):
        file = shlex.quote(str(folder / "fixes.csv"))
        lines.append(f"Corrected labels: {result['fixes']:,}; train with --fixes {file}")
    return "\n".join(lines)


def _estimate(result: Record, key: str = "accuracy") -> str:
    """Format the share under ``key`` and its 95% interval, in per cent."""
    value = "unknown" if result[key] is None else f"{result[key]:.1%}"
    return f"{value} (95% interval {result['low']:.1%} to {result['high']:.1%})"
