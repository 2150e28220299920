"""A model's accuracies from its logits. Each is a mean over domains, unless it says otherwise."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.store.folder import Record

# Logits and labels, by domain and part.
Outputs = Mapping[tuple[int, str], tuple[NDArray[Any], NDArray[Any]]]

METRIC_PREFIXES = {"val": "val", "id": "id", "in": "ood"}  # by the part that is measured
AS_GIVEN = {"given_id": "id", "given_in": "ood"}  # the tests without ``--fixes``


def accuracy(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Return the share of the rows whose largest logit is the label's."""
    return int((logits.argmax(axis=1) == labels).sum()) / len(labels)


def recalls(logits: NDArray[Any], labels: NDArray[Any]) -> dict[int, float]:
    """Return the accuracy on each class that has an image."""
    counts = np.bincount(labels)
    hits = np.bincount(labels, logits.argmax(axis=1) == labels)
    return {int(c): float(hits[c] / counts[c]) for c in np.flatnonzero(counts)}


def balanced_accuracy(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Return the mean recall over the classes that have an image."""
    return float(np.mean(list(recalls(logits, labels).values())))


def effective_count(units: NDArray[Any]) -> float:
    """Return Kish's effective sample size, ``(Σ n)² / Σ n²``, for images in groups of size n.

    ``units`` is each image's group. A group's images are taken to be right or wrong together.
    """
    sizes = np.unique(units, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def interval(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for an accuracy of ``share`` on ``count`` images.

    SciPy's takes whole numbers only, and an effective count or its hits are seldom whole.
    """
    z = NormalDist().inv_cdf(0.975)
    centre = (count * share + z**2 / 2) / (count + z**2)
    radius = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    low = centre - radius if share > 0 else 0.0  # exactly, whatever the rounding
    high = centre + radius if share < 1 else 1.0
    return low, high


def metrics_of(outputs: Outputs, domains: Sequence[str], classes: Sequence[str]) -> Record:
    """Return the validation, ID and OOD metrics of one selection, as ``summary.json`` has them.

    Each has the mean, balanced and worst-domain accuracy, the number of images, and the accuracy by
    domain and by class. With ``--fixes``, the tests' accuracy on the given labels is added.
    """
    metrics: Record = {}
    for part, name in METRIC_PREFIXES.items():
        pairs = {env: outputs[env, split] for env, split in sorted(outputs) if split == part}
        by_domain = {domains[env]: accuracy(*pair) for env, pair in pairs.items()}
        by_class = defaultdict(list)
        for pair in pairs.values():
            for label, recall in recalls(*pair).items():
                by_class[label].append(recall)
        metrics |= {
            f"{name}_acc": _mean(list(by_domain.values())),
            f"{name}_balanced_acc": _mean([balanced_accuracy(*pair) for pair in pairs.values()]),
            f"{name}_worst_acc": min(by_domain.values(), default=None),
            f"{name}_images": sum(len(labels) for _, labels in pairs.values()),
            f"{name}_by_domain": by_domain,
            f"{name}_by_class": {classes[c]: _mean(by_class[c]) for c in sorted(by_class)},
        }
    if any(part in AS_GIVEN for _, part in outputs):
        for part, name in AS_GIVEN.items():
            given = [outputs[env, split] for env, split in sorted(outputs) if split == part]
            metrics[f"{name}_given_acc"] = _mean([accuracy(*pair) for pair in given])
            metrics[f"{name}_given_images"] = sum(len(labels) for _, labels in given)
    return metrics


def _mean(values: list[float]) -> float | None:
    """Return the mean, or None for an empty list."""
    return float(np.mean(values)) if values else None
