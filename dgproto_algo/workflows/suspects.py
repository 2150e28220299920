"""A finished run's suspect labels, and how they compare with the noise that was injected."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dgproto_algo.algorithms.base import algorithm_class, check_finite
from dgproto_algo.data.feed import Feed, Images
from dgproto_algo.data.splits import training_images, verifiable
from dgproto_algo.detection import Flags, detect
from dgproto_algo.errors import UserError, warn
from dgproto_algo.store.folder import Record
from dgproto_algo.store.tensors import load_tensors
from dgproto_algo.training.evaluation import Evaluator
from dgproto_algo.training.features import use_cached_features
from dgproto_algo.training.precision import set_precision
from dgproto_algo.training.preparation import Run
from dgproto_algo.workflows.predict import TrainedModel

COLUMNS = ("domain", "index", "path", "label", "suggested", "score", "flagged")


def verdict_of(model: Any, evaluator: Evaluator) -> Flags:
    """Judge the source domains' training labels, as the run sees them, by its features."""
    splits = evaluator.splits
    parts = splits.of_sources("in")
    features = evaluator.features(model, parts)
    check_finite({"the model that judges the labels": features.mean().item()})
    images, data = training_images(splits), evaluator.images.data
    labels = torch.from_numpy(splits.labels[images])
    groups = None if data.groups is None else torch.from_numpy(data.groups[images])
    domains = torch.cat([torch.full((len(splits.parts[part]),), part[0]) for part in parts])
    return detect(features, labels, domains, len(data.classes), groups)


def stored_verdict(run: Run) -> Flags:
    """Return the verdict of the run's last round of cleaning."""
    return Flags(**load_tensors(run.folder.verdict)[0])


def pretrained_verdict(run: Run, summary: Record, device: torch.device) -> Flags:
    """Judge the labels by the backbone that the run started from, which has seen none of them."""
    try:
        algorithm, feed = run.with_first_weights(summary).build(device, algorithm_class("ERM"))
    except UserError as error:
        raise UserError(f"{error}; or pass --selection to judge by a saved model") from error
    use_cached_features(run, algorithm, feed)
    return verdict_of(algorithm, Evaluator(feed.images, run.splits))


def saved_model_verdict(run: Run, model: TrainedModel) -> Flags:
    """Judge the labels by a saved model's features."""
    algorithm = model.algorithm.to(memory_format=torch.channels_last)
    if not (algorithm.featurizer.all_frozen or run.hparams["clean_labels"]):
        warn(
            "this backbone was trained on the wrong labels too, and hides those that it has "
            "memorised; a pretrained one without --selection, or clean_labels, finds more"
        )
    set_precision(run.hparams["precision"])
    images = Images(run.data, model.mean, model.std, next(model.parameters()).device)
    feed = Feed(images, run.splits, run.hparams, run.spec.seed, run.crop)
    use_cached_features(run, algorithm, feed)
    return verdict_of(algorithm, Evaluator(feed.images, run.splits))


def detection(run: Run, verdict: Flags) -> Record:
    """Return the flags' precision, recall and F1 for labels known to be wrong, if any are."""
    images = training_images(run.splits)
    known = np.isin(images, verifiable(images, run.data))
    wrong = (run.splits.labels[images] != run.data.truth[images])[known]
    return precision_and_recall(verdict.flagged.numpy()[known], wrong)


def precision_and_recall(flagged: Any, wrong: Any) -> Record:
    if not wrong.any():
        return {}
    hits = int((wrong & flagged).sum())
    return {
        "precision": hits / int(flagged.sum()) if flagged.any() else None,
        "recall": hits / int(wrong.sum()),
        "f1": 2 * hits / int(wrong.sum() + flagged.sum()),
    }


def ranked(run: Run, verdict: Flags) -> Iterator[tuple[int, Record]]:
    """Yield each training image's number and its row of the CSV, the most suspect first."""
    images, classes = training_images(run.splits), run.data.classes
    score, suggested, flagged = verdict.score.numpy(), verdict.suggested, verdict.flagged.numpy()
    for at in np.lexsort((images, -score)).tolist():
        image = int(images[at])
        names = classes[run.splits.labels[image]], classes[suggested[at]]
        values = *run.data.locate(image), *names, f"{score[at]:.6f}", int(flagged[at])
        yield image, dict(zip(COLUMNS, values, strict=True))
