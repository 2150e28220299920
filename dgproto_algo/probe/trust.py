"""Estimate a head's accuracy in a new domain, although its labels are partly wrong too."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.hard_classes import towards_labels
from dgproto_algo.probe.head import Examples, Head
from dgproto_algo.store.folder import Record
from dgproto_algo.store.metrics import effective_count, interval

UNTESTED = -1
CONTESTED_SHARE = 0.4
MAX_UNKNOWN_SHARE = 0.05  # of the images whose class nothing can tell, for there to be an estimate


@dataclass(frozen=True)
class Truth:
    """The detector's estimate of each image's true class, made without any fitted head.

    Attributes:
        labels: ``[N]``, the labels from which the estimate was made.
        probabilities: ``[N, C]``, of each true class.
        if_labels_right: ``[N, C]``, the probabilities if only the usual noise is wrong.
        is_hard_class: ``[N]``: the labels of classes that the features may fail to see.
        is_unknown: ``[N]``: the images whose true class cannot be inferred.
    """

    labels: Tensor
    probabilities: Tensor
    if_labels_right: Tensor
    is_hard_class: Tensor
    is_unknown: Tensor

    @classmethod
    def of(cls, examples: Examples, unfixed: Tensor | None = None) -> Self:
        """Estimate the true classes with the detector, from the ``unfixed`` labels if given.

        A user's fix that the detector would suggest may have been accepted unseen, and would only
        make it sure of itself, so it is undone. A fix against the detector is taken to be right.
        """
        labels = examples.labels if unfixed is None else unfixed
        posterior = dataclasses.replace(examples, labels=labels).posterior()
        probabilities = posterior.probabilities
        likeliest = probabilities.argmax(dim=1)
        truth = cls(
            labels,
            probabilities,
            if_labels_right=towards_labels(probabilities, labels, posterior.excess.T[labels]),
            is_hard_class=posterior.hardness[labels] > 0,
            is_unknown=torch.isin(likeliest, posterior.ambiguous) | (not posterior.informative),
        )
        overrules = (examples.labels != labels) & (examples.labels != likeliest)
        truth = dataclasses.replace(truth, labels=examples.labels.where(overrules, labels))
        return truth.with_known(examples.labels.where(overrules, -1))

    def with_known(self, classes: Tensor) -> Self:
        """Return a copy in which the true ``classes`` ``[N]`` are certain, unless negative."""
        is_known = classes >= 0
        certain = F.one_hot(classes.clamp(min=0), self.probabilities.shape[1]).float()
        return dataclasses.replace(
            self,
            probabilities=certain.where(is_known[:, None], self.probabilities),
            if_labels_right=certain.where(is_known[:, None], self.if_labels_right),
            is_hard_class=self.is_hard_class & ~is_known,
            is_unknown=self.is_unknown & ~is_known,
        )

    def __getitem__(self, chosen: Tensor) -> Self:
        """Return the estimates of the images that a mask or an index tensor chooses."""
        return type(self)(**{name: column[chosen] for name, column in vars(self).items()})


def predictions_as_new(
    examples: Examples, truth: Truth, is_trained: Tensor, fit: Callable[[Examples], Head]
) -> tuple[Tensor, Tensor]:
    """Return each image's predicted class and confidence, from a head fitted without its domain.

    ``fit`` gets only images that ``is_trained`` marks. An image of a class that only its own domain
    has is ``UNTESTED``. That goes by the ``truth``, since a few wrong labels teach no class.
    """
    predicted, confidence = torch.full_like(examples.labels, UNTESTED), torch.zeros(len(is_trained))
    certainty, likeliest = truth.probabilities.max(dim=1)
    classes = likeliest.where(certainty > 0.5, examples.labels)
    for others, test in examples.folds():
        training = examples[others & is_trained]
        if len(training.labels.unique()) > 1:
            test = test & torch.isin(classes, classes[others & is_trained])
            logits = fit(training).logits(examples.features[test])
            confidence[test], predicted[test] = logits.softmax(dim=1).max(dim=1)
    return predicted, confidence


def estimate(predicted: Tensor, truth: Truth, units: Tensor, of_class: int | None = None) -> Record:
    """Estimate the predictions' true ``accuracy``, or a class's recall, with ``low`` and ``high``.

    The 95% interval covers every reading of the noisy labels that fits the data. The accuracy is
    None if the true classes of over 5% of the images cannot be inferred.
    """
    probabilities, labels, classes = truth.probabilities, truth.labels, truth.probabilities.shape[1]
    # Where most images of a predicted class bear one other label, either may be right.
    cells = predicted * classes + labels
    shares = cells.bincount()[cells] / predicted.bincount()[predicted]
    is_contested = ((predicted != labels) & (shares > CONTESTED_SHARE))[:, None]
    counted = torch.arange(classes) if of_class is None else torch.tensor([of_class])
    as_labelled, as_predicted = ((y[:, None] == counted).float() for y in (labels, predicted))
    # The true classes by the detector, if doubtful labels are right, and if the head is right.
    readings = (
        probabilities[:, counted],
        as_labelled.where(is_contested, truth.if_labels_right[:, counted]),
        as_predicted.where(is_contested | truth.is_hard_class[:, None], probabilities[:, counted]),
    )
    members = [reading.sum(dim=1).double() for reading in readings]
    rights = [(reading * as_predicted).sum(dim=1).double() for reading in readings]
    accuracies = [
        (right.sum() / member.sum()).item()
        for right, member in zip(rights, members, strict=True)
        if member.sum() > 0
    ]
    size = members[0].sum().clamp(min=1e-6).item()
    unknown = (members[0] @ truth.is_unknown.double()).item() / size
    # A label that is wrong at the rate ρ is worth (1 - ρ C / (C - 1))² right ones.
    rate = 1 - probabilities.gather(1, labels[:, None]).mean().item()
    worth = max(1 - rate * classes / (classes - 1), 0) ** 2
    count = effective_count(units.numpy()) * worth * size / len(labels)
    # Images are right or wrong as a whole, so a small fraction of a miss leaves 100% possible.
    whole = max(round(size), 1)
    fewest_right = round(whole * max(min(accuracies) - unknown, 0))
    most_right = round(whole * min(max(accuracies) + unknown, 1))
    return {
        "accuracy": accuracies[0] if unknown <= MAX_UNKNOWN_SHARE else None,
        "low": interval(fewest_right / whole, count)[0],
        "high": interval(most_right / whole, count)[1],
    }
