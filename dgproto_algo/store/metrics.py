"""A model's figures from its logits. Each is a mean over domains, unless it says otherwise."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.errors import UserError
from dgproto_algo.store.folder import Record, RunFolder

# Logits and labels, by domain and part.
Outputs = Mapping[tuple[int, str], tuple[NDArray[Any], NDArray[Any]]]

FIGURES = {"val": "val", "id": "id", "in": "ood"}  # by the part that they are measured on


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
        plain = {
            domains[env]: int((x.argmax(axis=1) == y).sum()) / len(y)
            for env, (x, y) in pairs.items()
        }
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
    return found


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None


def stored_outputs(runs: Sequence[RunFolder], selection: str) -> Outputs:
    """Return a selection's stored logits, summed over runs that share their images."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    totals: dict[str, Any] = {}
    for run in runs:
        try:
            arrays = load_file(run.logits)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{run.logits} is missing or damaged: {error}") from error
        for key, logits in arrays.items():
            owner, _, part = key.partition("/")
            if owner == selection:
                totals[part] = totals.get(part, 0) + logits.astype(np.float64)
    return {
        (int(part.partition("/")[0]), part.partition("/")[2]): (logits, arrays[f"labels/{part}"])
        for part, logits in totals.items()
    }


def logit_folders(folder: RunFolder, summary: Mapping[str, Any]) -> list[RunFolder]:
    """Return the folders whose logits add up to a run's. An average of weights has its own."""
    return [folder] if "averaged" in summary else member_folders(folder, summary)


def member_folders(folder: RunFolder, summary: Mapping[str, Any]) -> list[RunFolder]:
    """Return an ensemble's members, or else the run itself."""
    paths = [os.path.normpath(folder.path / member["run"]) for member in summary.get("members", ())]
    return list(map(RunFolder, paths)) or [folder]


def with_all_figures(folder: RunFolder, summary: Record) -> Record:
    """Give an earlier release's selections the newer figures, if their logits are at hand."""
    selections = {}
    for name, chosen in summary["selections"].items():
        runs = logit_folders(folder, summary)
        if "id_balanced_acc" not in chosen and all(run.logits.exists() for run in runs):
            found = figures_of(stored_outputs(runs, name), summary["domains"], summary["classes"])
            same = all(found[f"{key}_acc"] == chosen[f"{key}_acc"] for key in FIGURES.values())
            chosen = found | chosen if same else chosen  # members may have been retrained
        selections[name] = chosen
    return summary | {"selections": selections}
