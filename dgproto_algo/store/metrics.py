"""A model's figures from its logits. Each is a mean over domains, unless it says otherwise."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.store.folder import Record

# Logits and labels, by domain and part.
Outputs = Mapping[tuple[int, str], tuple[NDArray[Any], NDArray[Any]]]

FIGURES = {"val": "val", "id": "id", "in": "ood"}  # by the part that they are measured on
AS_GIVEN = {"given_id": "id", "given_in": "ood"}  # the tests without ``--fixes``


def accuracy(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    return int((logits.argmax(axis=1) == labels).sum()) / len(labels)


def recalls(logits: NDArray[Any], labels: NDArray[Any]) -> dict[int, float]:
    """Return the accuracy on each class that has an image."""
    counts = np.bincount(labels)
    hits = np.bincount(labels, logits.argmax(axis=1) == labels)
    return {int(c): float(hits[c] / counts[c]) for c in np.flatnonzero(counts)}


def balanced_accuracy(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    return float(np.mean(list(recalls(logits, labels).values())))


def figures_of(outputs: Outputs, domains: Sequence[str], classes: Sequence[str]) -> Record:
    found: Record = {}
    for part, name in FIGURES.items():
        pairs = {env: outputs[env, own] for env, own in sorted(outputs) if own == part}
        plain = {domains[env]: accuracy(*pair) for env, pair in pairs.items()}
        by_class = defaultdict(list)
        for pair in pairs.values():
            for label, recall in recalls(*pair).items():
                by_class[label].append(recall)
        found |= {
            f"{name}_acc": _mean(list(plain.values())),
            f"{name}_balanced_acc": _mean([balanced_accuracy(*pair) for pair in pairs.values()]),
            f"{name}_worst_acc": min(plain.values(), default=None),
            f"{name}_by_domain": plain,
            f"{name}_by_class": {classes[c]: _mean(by_class[c]) for c in sorted(by_class)},
        }
    if any(part in AS_GIVEN for _, part in outputs):
        for part, name in AS_GIVEN.items():
            each = [accuracy(*outputs[env, own]) for env, own in sorted(outputs) if own == part]
            found[f"{name}_given_acc"] = _mean(each)
    return found


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
