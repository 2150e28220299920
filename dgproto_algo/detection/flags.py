"""Decide which labels to distrust, without giving up on any class or domain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dgproto_algo.caveats import caveat
from dgproto_algo.detection.noise_model import MIN_CLASS_SIZE
from dgproto_algo.detection.outside import SURE, Standing
from dgproto_algo.detection.posterior import Posterior, infer
from dgproto_algo.errors import UserError, some

REVISION = 2  # raise it whenever a change moves a score or a flag
MAX_FLAGGED_SHARE = 2 / 3
MIN_DOMAIN_SHARE = 0.2  # a domain fills its part of every batch, however few images it keeps
RIVAL_SHARE = 1 / 3


@dataclass(frozen=True)
class Flags:
    """The detector's columns, all ``[N]``. Runs store them under these names.

    Attributes:
        score: the estimated probability that the label is wrong.
        suggested: the likeliest class; for a flagged image, the likeliest other than its label.
        confidence: the estimated probability that the suggestion is right.
        flagged: whether the label is taken to be wrong.
    """

    score: Tensor
    suggested: Tensor
    confidence: Tensor
    flagged: Tensor

    @property
    def sure(self) -> Tensor:
        """Mark the flagged images whose suggestion is safe to train on."""
        return self.flagged & (self.confidence >= SURE)


def detect(
    features: Tensor,
    labels: Tensor,
    domains: Tensor,
    num_classes: int,
    groups: Tensor | None = None,
    copies: Tensor | None = None,
    outside: Tensor | None = None,
    who: str = "a round of cleaning",
    classes: Sequence[str] = (),
) -> Flags:
    """Check ``labels`` ``[N]`` against ``features`` ``[N, D]``.

    ``domains`` ``[N]`` numbers each image's domain, and the images of one of the ``groups`` do not
    score each other. A set of ``copies`` counts once. All lie on the CPU. The result depends on the
    arguments alone, and no global random state is used.
    """
    posterior = infer(features, labels, num_classes, groups, copies, outside)
    return flag(posterior, labels, domains, who, classes)


def flag(
    posterior: Posterior,
    labels: Tensor,
    domains: Tensor,
    who: str | None,
    classes: Sequence[str] = (),
) -> Flags:
    """Flag the scores above a half that no guard protects.

    ``who`` begins any caveat, which calls the ``classes`` by their names.
    """
    if who and posterior.standing:
        _report_standing(posterior.standing, who, classes)
    probabilities, rows = posterior.probabilities.clone(), torch.arange(len(labels))
    right = probabilities[rows, labels].double()
    probabilities[rows, labels] = 0
    wrong = probabilities.sum(dim=1).double()
    score = wrong / (wrong + right)  # exact near both 0 and 1, which keeps the ranking
    flagged = guard_domains(guard_classes(score > 0.5, right, labels), right, domains)
    if not posterior.informative:
        flagged.zero_()
        if who:
            caveat(f"{who} flagged nothing: the features tell too little to judge by")
    elif who and 2 * flagged.sum() < (score > 0.5).sum():
        caveat(
            f"{who} flagged under half of the labels that look wrong, so that no class or domain "
            "loses too many",
            f"; a class keeps at least {MIN_CLASS_SIZE} images. Go by the scores to see the rest",
        )
    if who and flagged.any() and len(unsettled := unsettled_classes(posterior, labels)):
        caveat(
            "the labels alone cannot settle some classes, where one other label is nearly as "
            "common as the class's own, or commoner; class names can",
            f", with --recipe language. See {_named(unsettled, classes)}",
        )
    probabilities[rows, labels] = right.float() * ~flagged
    confidence, suggested = probabilities.max(dim=1)
    return Flags(score, suggested, confidence, flagged)


def _report_standing(standing: Standing, who: str, classes: Sequence[str]) -> None:
    misnamed = _named(standing.misnamed.nonzero()[:, 0], classes)
    if standing.is_disputed:
        raise UserError(
            f"the class names or probabilities are sure that {misnamed or 'most classes'} bear one "
            "another's labels. Look at a few images of each. If the labels are wrong, correct "
            "them: no method that goes by labels alone can see this. If they are right, correct "
            "class_names, or the order of the probabilities' columns"
        )
    if not standing.is_heeded:
        caveat(
            f"{who} ignored the class names or probabilities: the labels do not bear them out",
            ". class_names can describe the labels",
        )
    elif misnamed:
        caveat(
            f"{who} ignored the names or probabilities of some classes, whose labels do not bear "
            "them out",
            f": {misnamed}. class_names can describe them",
        )


def _named(numbers: Tensor, classes: Sequence[str]) -> str:
    return some([classes[c] if classes else str(c) for c in numbers.tolist()])


def unsettled_classes(posterior: Posterior, labels: Tensor) -> Tensor:
    """Return the classes over a third of whose images bear one other label, and those labels.

    Such labels are just as likely if the two names are the other way round. Class names can tell.
    """
    if posterior.standing and posterior.standing.is_heeded:
        return labels[:0]
    predicted, classes = posterior.probabilities.argmax(dim=1), posterior.logits.shape[1]
    cells, counts = (predicted * classes + labels)[predicted != labels].unique(return_counts=True)
    sizes = predicted.bincount(minlength=classes)[cells // classes]
    cells = cells[(counts > RIVAL_SHARE * sizes) & (counts >= 2 * MIN_CLASS_SIZE)]
    return torch.cat([cells // classes, cells % classes]).unique()


def guard_classes(flagged: Tensor, right: Tensor, labels: Tensor) -> Tensor:
    """Take back the flags that would ruin a class, from the labels likeliest to be ``right``.

    The features do not recognise a class that would lose over ``MAX_FLAGGED_SHARE``, so it loses
    only the share that the median class does. None falls below ``MIN_CLASS_SIZE``.
    """
    classes = [(labels == c).nonzero()[:, 0] for c in labels.unique()]
    shares = torch.stack([flagged[members].double().mean() for members in classes])
    flagged = flagged.clone()
    for members, share in zip(classes, shares, strict=True):
        most = max(len(members) - MIN_CLASS_SIZE, 0)
        if share > MAX_FLAGGED_SHARE:
            most = min(most, int(shares.median() * len(members) + 0.5))
        flagged[members[right[members].argsort(stable=True)[most:]]] = False
    return flagged


def guard_domains(flagged: Tensor, right: Tensor, domains: Tensor) -> Tensor:
    """Let a domain that would fall below ``MIN_DOMAIN_SHARE`` keep that share, its likeliest."""
    flagged = flagged.clone()
    for domain in domains.unique():
        members = (domains == domain).nonzero()[:, 0]
        least = math.ceil(MIN_DOMAIN_SHARE * len(members))
        if (~flagged[members]).sum() < least:
            flagged[members[right[members].argsort(descending=True, stable=True)[:least]]] = False
    return flagged
