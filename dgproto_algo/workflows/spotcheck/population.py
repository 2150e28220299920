"""The images that a spot check draws from: a fitted head's own, or those of a new site."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from dgproto_algo.data.sources.files import image_files
from dgproto_algo.data.table import ImageTable
from dgproto_algo.errors import UserError
from dgproto_algo.machine import cache_home
from dgproto_algo.probe.sampling import strata_of
from dgproto_algo.store.folder import Record, read_json
from dgproto_algo.store.record import RunRecord
from dgproto_algo.training.devices import choose_device
from dgproto_algo.workflows.loading import load_model
from dgproto_algo.workflows.seen import check_groups, copies_and_reasons, seen_by


@dataclass(frozen=True)
class Population:
    """Images with a model's predictions.

    Attributes:
        images: ``path``, ``domain``, ``predicted``, ``support`` (the guessed probability that the
            prediction is right), ``stratum``, ``unit`` (shared by copies and groups), and any
            ``label``.
        root: where the paths start.
        facts: for the printed report: the images left out, and the shares of predicted classes.
    """

    images: pd.DataFrame
    root: Path
    facts: Record = field(default_factory=dict)


def own_population(record: RunRecord, data_dir: str | os.PathLike[str] | None) -> Population:
    """Return a fitted head's own images, with the stored predictions made without their domains."""
    if not record.folder.as_new.exists():
        raise UserError(
            f"name a folder of images that {record.folder.path} has not seen. Only a head that was "
            "fitted to image files, by dgproto 0.3.0 or later, can be checked on its own images"
        )
    stored = read_json(record.folder.as_new)
    images = pd.DataFrame(stored["images"])
    images["stratum"] = strata_of(images.support, images.predicted == images.label)
    return Population(images, Path(data_dir or stored["root"]).expanduser())


def new_population(
    record: RunRecord,
    paths: list[str],
    selection: str | None = None,
    device: str = "auto",
    cache_dir: str | None = None,
    assume_new: bool = False,
    new_groups: bool = False,
) -> Population:
    """Return the images in these files and folders with the model's predictions, to sample from.

    Each path counts as a domain. Unreadable images, and those that the run has seen, are left out.
    """
    sites = {file: path for path in paths for file in image_files([path])}
    files, faults, rows = list(sites), dict[str, str](), []
    labels = np.zeros(len(files), np.int64)
    table = ImageTable(classes=[], domains=[], sizes=[], labels=labels, paths=files)
    seen = None if assume_new else seen_by(str(record.folder.path), cache_dir)
    if seen is not None and not new_groups:
        check_groups(seen, table)
    model = load_model(record.folder.path, selection).to(choose_device(device))
    model.cache = cache_home(cache_dir)
    for place, image, probabilities, unknown in model.predictions(files, faults):
        predicted = model.classes[probabilities.argmax()], float(probabilities.max())
        rows.append((place, files[place], *predicted, unknown, image.digest, image.size))
    columns = ["row", "path", "predicted", "support", "unknown", "digest", "dimensions"]
    images = pd.DataFrame(rows, columns=columns)
    images["unit"], reasons = images.digest.factorize()[0], np.full(len(images), "")
    if len(images) and seen is not None:
        images["unit"], reasons = copies_and_reasons(images, table, model, seen, exact_copies=False)
    left_out = {path: f"unreadable: {fault}" for path, fault in faults.items()}
    left_out |= {
        path: str(reason) for path, reason in zip(images.path, reasons, strict=True) if reason
    }
    if (images := images[reasons == ""]).empty:
        raise UserError("no image is left to check: the run has seen them, or cannot read them")
    images = images.assign(domain=images.path.map(sites), stratum=strata_of(images.support))
    facts = {"left_out": left_out, "new": _profile(images.predicted, images.support, model.classes)}
    facts["new"]["unknown"] = float((images.unknown > 0.5).mean())
    if record.folder.as_new.exists():
        known = pd.DataFrame(read_json(record.folder.as_new)["images"])
        facts["known"] = _profile(known.predicted, known.confidence, model.classes)
    return Population(images, Path(), facts)


def _profile(predicted: pd.Series, confidence: pd.Series, classes: list[str]) -> Record:
    """Return the share of the predictions that each class has, and the mean confidence."""
    shares = predicted.value_counts(normalize=True).reindex(classes, fill_value=0)
    return {"predicted": shares.to_dict(), "confidence": float(confidence.mean())}
