"""Fit a model's linear classifier in closed form, to the features of a run's images."""

from typing import Any

import numpy as np
import torch

from dgproto_algo.algorithms.base import check_finite
from dgproto_algo.caveats import caveat
from dgproto_algo.data.splits import training_images
from dgproto_algo.detection import Flags, flags_of, report_findings
from dgproto_algo.errors import UserError, some
from dgproto_algo.groups import merge_groups
from dgproto_algo.probe.head import Examples, Head, fit_head
from dgproto_algo.training.evaluation import Evaluator, Part, feature_extractor
from dgproto_algo.training.preparation import Run, backbone_of


def fit_classifier(run: Run, model: Any, evaluator: Evaluator) -> tuple[Head, Flags | None]:
    """Fit a head to the training images, and put its weights into ``model.classifier``.

    Refuse a non-linear classifier, and record a caveat if a class is never predicted.

    Returns:
        The head and, with ``clean_labels``, the detector's flags on the training labels.
    """
    if not isinstance(getattr(model, "classifier", None), torch.nn.Linear):
        raise UserError(f"fit_head needs a linear classifier, which {run.spec.algorithm} lacks")
    examples = examples_of(run, model, evaluator, run.splits.of_sources("in"))
    print(f"Fitting the head to {len(examples.labels):,} images")
    posterior = flags = None
    if run.hparams["clean_labels"]:
        report_findings(posterior := examples.posterior(), run.data.classes, run.data.domains)
        flags = flags_of(posterior, examples.labels, examples.fixed)
    head = fit_head(examples, examples.targets(posterior), run.hparams["class_balanced"])
    predicted = head.logits(examples.features).argmax(dim=1).tolist()
    if never_predicted := sorted({*examples.labels.tolist()} - {*predicted}):
        names = some([run.data.classes[label] for label in never_predicted])
        caveat("the model gives some classes to none of its own images", f": {names}")
    model.classifier.load_state_dict({"weight": head.weight, "bias": head.bias})
    return head, flags


def examples_of(run: Run, model: Any, evaluator: Evaluator, parts: list[Part]) -> Examples:
    """Return the classifier's input features for these parts, with labels, domains and groups.

    A test image gets its given label, if it has one, even where its true label is known.
    """
    data, splits = run.data, run.splits
    images = np.concatenate([splits.parts[part] for part in parts])
    features = evaluator.apply(feature_extractor(model, before=model.classifier), model, parts)
    check_finite({"the backbone's output": features.mean().item()})
    is_trained = np.isin(images, training_images(splits))
    has_truth_only = data.labels[images] < 0
    labels = np.where(is_trained | has_truth_only, splits.labels[images], data.labels[images])
    copies = np.arange(len(data.labels)) if data.copies is None else data.copies[:, 1]
    return Examples(
        features,
        labels=torch.from_numpy(labels),
        domains=torch.from_numpy(data.envs[images]),
        copies=torch.from_numpy(copies[images]),
        units=torch.from_numpy(merge_groups(copies, data.groups)[images]),
        num_classes=len(data.classes),
        names=backbone_of(model).zero_shot(data.classes, run.hparams),
        fixed=torch.from_numpy(data.is_fixed[images]),
    )
