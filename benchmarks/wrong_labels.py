"""Find injected wrong labels in PACS from DINOv2's features: our judge against cleanlab."""

import argparse
import json
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from dgproto_algo.callbacks.cleaner import training_images
from dgproto_algo.cleaning import judge
from dgproto_algo.data.splits import make_splits
from dgproto_algo.runs.config import RunConfig
from dgproto_algo.training.devices import choose_device
from dgproto_algo.training.evaluation import Evaluator
from dgproto_algo.training.features import use_cached_features
from dgproto_algo.training.run import Run
from sweeps.grid import load_grid

NOISES = (("symm_exc", 0.4), ("symm_exc", 0.1), ("pair", 0.4), ("symm_exc", 0.0))
# cleanlab's default first. Each is reported, so that its best can be read off.
FILTERS = ("prune_by_noise_rate", "confident_learning", "predicted_neq_given")
STRENGTHS = (0.1, 1, 10)
ITERATIONS = 1000  # scikit-learn's default stops some fits short, which would be unfair to cleanlab


def pooled_features(data_dir: str) -> tuple[Run, Any]:
    """Return what the classifier of the grid pacs_dinov2 sees of each image, from its cache."""
    hparams = load_grid("pacs_dinov2")[0].hparams | {"noise_rate": 0}
    config = RunConfig(dataset="PACS", data_dir=data_dir, hparams=json.dumps(hparams)).checked()
    run = Run.prepare(config, config.resolved_hparams())
    model, feed = run.build(choose_device("auto"))
    use_cached_features(run, model, feed)
    parts = run.splits.parts
    features = Evaluator(feed.images, run.splits).features(model, list(parts))
    return run, features.numpy()[np.concatenate(list(parts.values())).argsort()]


def cleanlab_flags(features: Any, labels: Any) -> dict[str, Any]:
    """Give cleanlab five-fold logistic regression, at the strength that predicts best."""
    features = normalize(features)
    models = [LogisticRegression(C=c, max_iter=ITERATIONS) for c in STRENGTHS]
    candidates = [cross_val_predict(m, features, labels, method="predict_proba") for m in models]
    chances = min(candidates, key=lambda chances: log_loss(labels, chances))
    return {
        f"cleanlab, `{name}`": find_label_issues(labels, chances, filter_by=name, n_jobs=1)
        for name in FILTERS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True)
    run, features = pooled_features(parser.parse_args().data_dir)
    data = run.data
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    domains = np.repeat(np.arange(len(data.sizes)), data.sizes)
    for kind, rate in NOISES:
        heading = f"F1, {rate:.0%} `{kind}`" if rate else "% flagged, clean"
        for held_out in range(len(data.domains)):
            hparams = run.hparams | {"noise_type": kind, "noise_rate": rate}
            splits = make_splits(data, [held_out], held_out, hparams)
            images = training_images(splits)
            x, labels = features[images], splits.labels[images]
            seen = [torch.from_numpy(array) for array in (x, labels, domains[images])]
            ours = judge(seen[0], seen[1], seen[2], len(data.classes)).flagged.numpy()
            for name, flags in ({"ours": ours} | cleanlab_flags(x, labels)).items():
                figure = f1_score(labels != data.labels[images], flags) if rate else flags.mean()
                figures[name][heading].append(100 * figure)
    print(f"| | {' | '.join(figures['ours'])} |\n|---|{'--:|' * len(NOISES)}")
    for name, row in figures.items():
        cells = [f"{fmean(v):.1f} ({min(v):.1f}–{max(v):.1f})" for v in row.values()]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
