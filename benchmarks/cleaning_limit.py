"""What noise still costs ERM in the grid pacs_dinov2: with our verdict, and with a perfect one."""

import argparse
import contextlib
import dataclasses
import io
import tempfile
from collections import defaultdict
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm

from dgproto_algo.detection import Flags
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.reporting.cells import Cell, paired
from dgproto_algo.reporting.tables import Style
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.training.callbacks import cleaner
from dgproto_algo.training.evaluation import Evaluator
from dgproto_algo.workflows.train import train
from sweeps.grid import load_grid
from sweeps.plan import make_plan

CLEANED: Hparams = {"noise_rate": 0.4, "clean_labels": True}
METRICS = {"OOD": "ood_acc", "Source validation": "val_acc"}


def perfect_verdict(model: Any, evaluator: Evaluator) -> Flags:
    """Flag exactly the wrong labels, by reading the true ones."""
    images = cleaner.training_images(evaluator.splits)
    truth = torch.from_numpy(evaluator.images.data.labels[images])
    wrong = truth != torch.from_numpy(evaluator.splits.labels[images])
    return Flags(wrong.double(), truth, torch.ones(len(truth)), wrong)


def accuracies(data_dir: str, trials: int, hparams: Hparams) -> dict[str, Cell]:
    """Return each metric's mean over the held-out domains, for each trial."""
    (block,) = load_grid("pacs_dinov2")
    block = dataclasses.replace(block, algorithms=["ERM"], trials=trials, vary={})
    found: dict[int, list[Any]] = defaultdict(list)
    # No folder is kept: a run that saw the true labels must never reach a table.
    with tempfile.TemporaryDirectory() as folder:
        base = RunSpec(data_dir=data_dir, output_dir=folder, skip_model_save=True)
        for job in tqdm(make_plan([block], base, hparams).jobs.values(), unit="run"):
            with contextlib.redirect_stdout(io.StringIO()):
                found[job.spec.trial_seed].append(train(job.spec)["selections"]["swad"])
    return {
        name: Cell({t: 100 * fmean(run[key] for run in runs) for t, runs in found.items()}, {}, [])
        for name, key in METRICS.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--trials", type=int, default=9)
    args = parser.parse_args()
    given = args.data_dir, args.trials
    clean = accuracies(*given, CLEANED | {"noise_rate": 0})
    rows = {
        "dropping what we flag": accuracies(*given, CLEANED),
        "relabelling it": accuracies(*given, CLEANED | {"clean_action": "relabel"}),
    }
    with mock.patch.object(cleaner, "verdict_of", perfect_verdict):
        rows["dropping exactly the wrong labels"] = accuracies(*given, CLEANED)
    print(f"| At 40% noise minus clean | {' | '.join(METRICS)} |\n|---|{'--:|' * len(METRICS)}")
    for name, cells in rows.items():
        gaps = [Style().difference(paired(cells[metric], clean[metric])) for metric in METRICS]
        print(f"| {name} | {' | '.join(gaps)} |")


if __name__ == "__main__":
    main()
