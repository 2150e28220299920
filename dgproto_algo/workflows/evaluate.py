"""Score a trained model on new labelled images."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgproto_algo.data.load import list_faults, read_table
from dgproto_algo.data.seen import Stored
from dgproto_algo.data.table import ImageTable
from dgproto_algo.errors import UserError, nearest, some
from dgproto_algo.groups import merge_groups
from dgproto_algo.spec.flags import SourceFlags
from dgproto_algo.store.folder import Record
from dgproto_algo.store.metrics import effective_count, interval
from dgproto_algo.text import name_key
from dgproto_algo.training.preparation import Run
from dgproto_algo.workflows.predict import TrainedModel
from dgproto_algo.workflows.seen import check_groups, copies_and_reasons

FORMAT = 1
_CONFUSIONS = 10


def labelled_images(data: str, data_dir: str | None, flags: SourceFlags) -> ImageTable:
    """Return the table of a folder's or a manifest's labelled images, with all splits pooled."""
    flags = dataclasses.replace(flags, split_column="none")
    if not (path := Path(data).expanduser()).exists():
        raise UserError(f"{path} does not exist")
    if path.is_dir():
        if data_dir:
            raise UserError("--data_dir says where a manifest's paths start; a folder needs none")
        return read_table("Folders", data, flags)
    return read_table("Manifest", data_dir, dataclasses.replace(flags, manifest=[data]))


def evaluate(
    model: TrainedModel,
    table: ImageTable,
    seen: Run | Stored | None,
    *,
    exact_copies: bool = False,
    new_groups: bool = False,
    skip_unreadable: bool = False,
) -> Record:
    """Return the model's accuracy on the table's images: overall, by class and by domain.

    Images of unknown classes are left out, as are copies and group mates of the images that the run
    has ``seen``; the result lists them. A ``true_label`` is preferred to the label. With
    ``new_groups``, the user vouches that the run has seen none of the images' groups.
    """
    if seen is not None and not new_groups:
        check_groups(seen, table)
    table = table.with_true_classes()
    names = _match_classes(table.classes, model.classes)
    unknown = np.flatnonzero(~np.isin(table.truth, list(names)))
    table = table.without({table.paths[i]: "of no class that the model knows" for i in unknown})
    rows, faults = [], dict[str, str]()
    for prediction in model.predictions([table.base / path for path in table.paths], faults):
        image, predicted = prediction.image, model.classes[prediction.probabilities.argmax()]
        rows.append((prediction.place, predicted, prediction.unknown, image.digest, image.size))
    if faults and not skip_unreadable:
        raise UserError(
            f"cannot read {len(faults)} of the images; mend or remove them, or pass "
            f"--skip_unreadable:{list_faults(faults)}"
        )
    if not rows:
        raise UserError("no image is left to score: none of the model's classes can be read")
    frame = pd.DataFrame(rows, columns=["row", "predicted", "unknown", "digest", "dimensions"])
    frame["path"] = [table.paths[row] for row in frame.row]
    frame["label"] = [names[label] for label in table.truth[frame.row]]
    frame["domain"] = [table.domains[env] for env in table.envs[frame.row]]
    copies, reasons = frame.digest.factorize()[0], np.full(len(frame), "")
    if seen is not None:
        copies, reasons = copies_and_reasons(frame, table, model, seen, exact_copies)
    frame["unit"] = merge_groups(copies, None if table.groups is None else table.groups[frame.row])
    left_out = table.left_out | {
        path: f"unreadable: {faults[file]}"
        for path in table.paths
        if (file := str(table.base / path)) in faults
    }
    left_out |= {
        path: str(reason) for path, reason in zip(frame.path, reasons, strict=True) if reason
    }
    if (frame := frame[reasons == ""]).empty:
        raise UserError(
            "no image is left to score: the run has seen them, or their groups. If they only "
            "resemble its images, pass --exact_copies; if other groups have its names, rename them"
        )
    return {"format": FORMAT, "selection": model.selection, **_results(frame), "left_out": left_out}


def _match_classes(given: list[str], known: list[str]) -> dict[int, str]:
    """Map the number of each ``given`` class to the model's name for it, if the model has one.

    Raises ``UserError`` if none matches, or if a name is nearly the model's and so likely a typo.
    """
    keys = [name_key(name) for name in known]
    by_key = {key: name for key, name in zip(keys, known, strict=True) if keys.count(key) == 1}
    names = {}
    for number, name in enumerate(given):
        if name in known:
            names[number] = name
        elif name_key(name) in by_key:
            names[number] = by_key[name_key(name)]
    for name in (name for number, name in enumerate(given) if number not in names):
        if not name[-1].isdigit() and (meant := nearest(name, {*known} - {*names.values()}, 0.8)):
            raise UserError(f"the model has no class {name}; rename it to {meant}, or leave it out")
    if not names:
        raise UserError(f"the model knows {some(known)}, and none of these classes: {some(given)}")
    return names


def _results(frame: pd.DataFrame) -> Record:
    """Return the accuracies, the commonest confusions and the count of ``unknown`` predictions."""
    by_class = {name: _accuracy(rows) for name, rows in frame.groupby("label")}
    pairs = frame[frame.label != frame.predicted].groupby(["label", "predicted"]).size()
    commonest: Any = pairs.sort_values(ascending=False, kind="stable").head(_CONFUSIONS)
    return _accuracy(frame) | {
        "balanced_accuracy": float(np.mean([part["accuracy"] for part in by_class.values()])),
        "by_class": by_class,
        "by_domain": {name: _accuracy(rows) for name, rows in frame.groupby("domain")},
        "confusions": [
            {"label": label, "predicted": predicted, "images": int(count)}
            for (label, predicted), count in commonest.items()
        ],
        "taken_for_unknown": int((frame.unknown > 0.5).sum()),
    }


def _accuracy(rows: pd.DataFrame) -> Record:
    """Return the rows' count, accuracy and 95% interval, in which a group counts as one image."""
    share = float((rows.label == rows.predicted).mean())
    low, high = interval(share, effective_count(rows.unit.to_numpy()))
    return {"images": len(rows), "accuracy": share, "low": low, "high": high}
