"""Rank a run's training labels by the chance that they are wrong: a CSV and a contact sheet."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from dgproto_algo.cli.options import add_device_argument
from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import integer
from dgproto_algo.store.folder import Record, RunFolder, read_json
from dgproto_algo.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN_DIR", help="a finished run of dgproto train")
    add("--output_dir", help="where suspects.csv and suspects.png go (default: RUN_DIR)")
    add("--max_images", type=int, default=48, help="on the contact sheet (default: 48)")
    add("--selection", help="judge anew by this model: swad, eoa, iid or last")
    add("--data_dir", help="if the data has moved since training")
    add("--cache_dir", help="as for train")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    integer(1, 400).check("--max_images", args.max_images)
    folder = RunFolder(args.run)
    if not (folder.done.exists() and folder.summary.exists()):
        raise UserError(f"{folder.path} is not a finished run of dgproto train")
    summary = read_json(folder.summary)
    if "members" in summary:
        raise UserError(f"{folder.path} is an ensemble's score; name one of its members")

    from dgproto_algo.backbones import starts_pretrained
    from dgproto_algo.training.devices import choose_device
    from dgproto_algo.training.preparation import Run
    from dgproto_algo.workflows import suspects
    from dgproto_algo.workflows.loading import load_model

    device, model = choose_device(args.device), None
    if args.selection or not ("cleaning" in summary or starts_pretrained(summary["hparams"])):
        model = load_model(args.run, args.selection).to(device)
    reopened = Run.reopen(folder, summary, args.data_dir, args.cache_dir)
    output = RunFolder(args.output_dir or args.run)
    with output.locked():
        if model is not None:
            print(f"Judging by the {model.selection} model's features")
            verdict = suspects.saved_model_verdict(reopened, model)
        elif "cleaning" in summary:
            print(f"Using the run's cleaning at step {summary['cleaning']['rounds'][-1]['step']}")
            verdict = suspects.stored_verdict(reopened)
        else:
            print(f"Judging by {summary['backbone']}, as before training")
            verdict = suspects.pretrained_verdict(reopened, summary, device)
        rows = dict(suspects.ranked(reopened, verdict))
        output.write_csv(output.suspects, suspects.COLUMNS, ([*r.values()] for r in rows.values()))
        _draw(output, reopened.data.pixels, dict(list(rows.items())[: args.max_images]))
    print(f"Flagged {int(verdict.flagged.sum())} of {len(rows)} training labels")
    if found := suspects.detection(reopened, verdict):
        figures = [f"{k} {'undefined' if v is None else f'{v:.1%}'}" for k, v in found.items()]
        truth = "the injected noise" if reopened.data.true_labels is None else "true_label"
        print(f"Against {truth}: {', '.join(figures)}")
    print(f"Saved {output.suspects} and {output.contact_sheet}")


def _draw(output: RunFolder, pixels: Any, rows: dict[int, Record]) -> None:
    import numpy as np

    from dgproto_algo.reporting import plots

    def caption(row: Record) -> str:
        change = f" → {row['suggested']}" * (row["suggested"] != row["label"])
        lines = [
            f"{row['domain']}: {Path(row['path']).name or row['index']}",
            row["label"] + change,
            f"{float(row['score']):.1%}{', flagged' * row['flagged']}",
        ]
        return "\n".join(textwrap.fill(printable(line), 30, max_lines=2) for line in lines)

    title = "The most suspect labels: label → suggestion, and the chance that the label is wrong"
    figure = plots.contact_sheet(
        pixels[np.array(list(rows))], [*map(caption, rows.values())], title
    )
    with output.replacing(output.contact_sheet) as partial:
        plots.save(figure, partial)
