"""What each part of the detector earns on the development data: its F1 without that part."""

import argparse
import contextlib
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import f1_score

from benchmarks.wrong_labels import HUMAN, Case, confusable, human, injected, load
from dgproto_algo.detection import class_scores, neighbours, noise_model, posterior
from dgproto_algo.detection.arrays import find_wrong_labels

NEVER = (-1.0, -2.0)  # a ramp that is 0 for every positive value

# For each row, the names to replace: (module, name, stand-in).
PARTS: dict[str, list[tuple[Any, str, Any]]] = {
    "The whole detector": [],
    "Near-copies in one fold": [(neighbours, "COPY_COSINES", ())],
    "Neighbours (2)": [(class_scores, "VOTERS", 0)],
    "Neighbours in later rounds (5)": [(posterior, "KNN_WEIGHT", 0)],
    "Unmixing (4)": [(posterior, "transition_matrix", lambda counts: torch.eye(len(counts)))],
    "Anchors, rather than all images": [(noise_model, "ANCHOR_SHARE", 1)],
    "Kernel features (5)": [(posterior, "kernel_features", lambda x: x)],
    "The gain of rare classes (5)": [(class_scores, "MAX_GAIN", 1)],
    "The slope β (7)": [(noise_model, "MAX_SLOPE", 0)],
    "The exponent α (7)": [(noise_model, "MAX_EXPONENT", 0)],
    "The ramp λ, rather than 1": [(posterior, "DEPENDENCE_RAMP", (-2, -1))],
    "Confusable classes (8)": [(posterior, "CONFUSABLE_RAMP", NEVER)],
    "The third round": [(posterior, "HIGH_NOISE", 1)],
}


def result(case: Case, changes: list[tuple[Any, str, Any]]) -> float:
    """Return the F1 in %, or on true labels the share that is flagged."""
    _, features, labels, truth = case
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        flagged, wrong = find_wrong_labels(features, labels).flagged, labels != truth
    return 100 * (f1_score(wrong, flagged) if wrong.any() else flagged.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data_dir", required=True, help="holds PACS")
    add("--cifar", required=True, nargs=2, metavar=("LABELS", "DIR"), help="as for wrong_labels")
    args = parser.parse_args()
    cifar = load(168, manifest=args.cifar[:1], data_dir=args.cifar[1], label_column=HUMAN[0])
    cases = list(human(*cifar, pd.read_csv(args.cifar[0])[:3000]))
    data, features = load(168, dataset="PACS", data_dir=args.data_dir)
    sample = np.sort(np.random.default_rng(0).choice(len(features), 1500, replace=False))
    pacs = "PACS", features[sample], data.labels[sample]
    cases += [*injected(*pacs), *confusable(*pacs)]
    columns = {case[0]: [result(case, changes) for changes in PARTS.values()] for case in cases}
    print(pd.DataFrame(columns, index=list(PARTS)).to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
