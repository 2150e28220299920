"""Find wrong labels from DINOv2's features: our detector against cleanlab."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cleanlab.filter import find_label_issues
from PIL import Image, ImageEnhance
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize

from benchmarks.pools import add_sources
from dgproto_algo.detection.arrays import find_wrong_labels
from dgproto_algo.spec.recipes import STRONG_BACKBONE
from dgproto_algo.workflows.audit import features_of
from noise_protocols import corrupt_labels

FILTERS = ("prune_by_noise_rate", "confident_learning", "predicted_neq_given")
STRENGTHS = (0.1, 1, 10)
ITERATIONS = 1000  # scikit-learn's default stops some fits short, which would be unfair to cleanlab
HUMAN = ("aggregate", "random1", "worst")
HEADINGS = "| | Wrong | Our estimate | Our F1 | cleanlab's best F1 |\n|---|--:|--:|--:|--:|"

Case = tuple[str, Any, Any, Any]  # a name, features, given labels and true ones


def load(side: int, backbone: str = STRONG_BACKBONE["backbone"], **source: Any) -> tuple[Any, Any]:
    hparams = {"image_size": side, "backbone": backbone}
    with contextlib.redirect_stdout(sys.stderr):
        data, _, features, *_ = features_of(hparams=hparams, **source)
    return data, features.numpy()


def probabilities(features: Any, labels: Any, strength: float) -> Any:
    model = LogisticRegression(C=strength, max_iter=ITERATIONS)
    return cross_val_predict(model, normalize(features), labels, method="predict_proba")


def cleanlab_flags(features: Any, labels: Any) -> Iterator[Any]:
    """Yield the flags of every filter, on five-fold logistic regression of every strength."""
    for strength in STRENGTHS:
        found = probabilities(features, labels, strength)
        yield from (find_label_issues(labels, found, filter_by=f, n_jobs=1) for f in FILTERS)


def row(case: Case) -> str:
    """On true labels, show the share that is flagged: by cleanlab, from its least to its most."""
    name, features, labels, truth = case
    ours, wrong = find_wrong_labels(features, labels), labels != truth
    theirs = list(cleanlab_flags(features, labels))
    if wrong.any():
        best = max(f1_score(wrong, flags) for flags in theirs)
        found = f"{100 * f1_score(wrong, ours.flagged):.1f} | {100 * best:.1f}"
    else:
        shares = [100 * flags.mean() for flags in theirs]
        found = f"flags {ours.flagged.mean():.1%} | flags {min(shares):.1f} to {max(shares):.1f}%"
    return f"| {name} | {wrong.mean():.1%} | {ours.score.mean():.1%} | {found} |"


def calibration(case: Case) -> str:
    name, features, labels, truth = case
    fifths = (5 * find_wrong_labels(features, labels).score).astype(int).clip(upper=4)
    shares = pd.Series(labels != truth).groupby(fifths).mean()
    return f"{name}, wrong by fifth of the score: {', '.join(f'{s:.0%}' for s in shares)}"


def injected(name: str, features: Any, truth: Any) -> Iterator[Case]:
    yield f"{name}, true labels", features, truth, truth
    for kind, rate in (("symm_exc", 0.1), ("symm_exc", 0.4), ("pair", 0.4)):
        labels = corrupt_labels(truth, truth.max() + 1, kind, rate, 0)
        yield f"{name}, `{kind}`", features, labels, truth


def confusable(name: str, features: Any, truth: Any) -> Iterator[Case]:
    """Move a fifth of the images to their likeliest other class, by a classifier of true labels."""
    found, rows = probabilities(features, truth, 10), np.arange(len(truth))
    hardness = (-found[rows, truth]).argsort().argsort() / len(truth)
    found[rows, truth] = -1
    draws = np.random.default_rng(0).random(len(truth))
    for how, moved in (
        ("the harder the likelier", draws < 0.4 * hardness),
        ("the hardest", hardness > 0.8),
    ):
        yield (
            f"{name}, confusable class: {how}",
            features,
            np.where(moved, found.argmax(1), truth),
            truth,
        )


def human(data: Any, features: Any, table: pd.DataFrame) -> Iterator[Case]:
    """Yield each kind of label in these rows of CIFAR-10N's manifest."""
    features = features[pd.Index(data.paths).get_indexer(table.path)]
    labels = {name: pd.Index(data.classes).get_indexer(table[name]) for name in table.columns[1:]}
    yield "CIFAR-10, true labels", features, labels["true_label"], labels["true_label"]
    for name in HUMAN:
        yield f"CIFAR-10N, `{name}`", features, labels[name], labels["true_label"]


def bursts(data: Any, features: Any, data_dir: str, count: int = 30, frames: int = 5) -> str:
    """Mislabel some images, each as several shifted frames, and then as one of those frames."""
    random, classes = np.random.default_rng(0), len(data.classes)
    chosen = random.choice(len(features), count, replace=False)
    wrong = ((data.labels[chosen] + random.integers(1, classes, count)) % classes).repeat(frames)
    made = []
    for image, label in zip(chosen.repeat(frames), wrong, strict=True):
        whole, (left, top) = (
            Image.open(Path(data_dir, data.paths[image])),
            random.integers(16, size=2),
        )
        frame = whole.convert("RGB").crop(
            (left, top, left + whole.width - 16, top + whole.height - 16)
        )
        made.append((ImageEnhance.Brightness(frame).enhance(random.uniform(0.85, 1.15)), label))
    added, others = (
        load(224, dataset={"frames": made})[1],
        np.delete(np.arange(len(features)), chosen),
    )
    counts = []
    for step in (1, frames):
        labels = np.r_[data.labels[others], wrong[::step]]
        flagged = find_wrong_labels(np.r_[features[others], added[::step]], labels).flagged
        counts.append(f"{flagged[len(others) :].sum()} of {len(wrong[::step])}")
    return "\nFlagged in PACS: {} mislabelled frames of bursts, and {} single frames".format(
        *counts
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser)
    parser.add_argument("--image_size", type=int, default=168, help="but PACS has 224")
    args = parser.parse_args()
    cases: list[Case] = []
    if args.cifar:
        source = {"manifest": args.cifar[:1], "data_dir": args.cifar[1], "label_column": HUMAN[0]}
        cifar = load(args.image_size, **source)
        table = pd.read_csv(args.cifar[0])
        cases += human(*cifar, table[len(table) // 2 :])  # the first half is for development
    if args.office:
        office = load(args.image_size, dataset="Folders", data_dir=args.office)
        cases += injected("Office-31", office[1], office[0].labels)
    if args.data_dir:
        data, features = load(224, dataset="PACS", data_dir=args.data_dir)
        cases += [
            *injected("PACS", features, data.labels),
            *confusable("PACS", features, data.labels),
        ]
        _, weak = load(96, "resnet18.tv_in1k", dataset="PACS", data_dir=args.data_dir)
        cases.append(("PACS, true labels, by ResNet-18 at 96 px", weak, data.labels, data.labels))
    print(HEADINGS)
    for case in cases:
        print(row(case), flush=True)
    for case in cases:
        if case[0].startswith("CIFAR-10N"):
            print(f"\n{calibration(case)}")
    if args.data_dir:
        print(bursts(data, features, args.data_dir))


if __name__ == "__main__":
    main()
