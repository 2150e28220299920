"""Decide which labels to distrust, without giving up on any class or domain."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dgproto_algo.caveats import caveat
from dgproto_algo.detection.rounds import Chances, Layout, class_chances

REVISION = 2  # raise it whenever a change moves a verdict
LEAST_AGREEMENT = 0.15  # below it, features and labels are too nearly unrelated to judge by
LEAST_KEPT = 10  # images of each class
LEAST_DOMAIN_SHARE = 0.2  # a domain fills its part of every batch, however few images it keeps
MOST_FLAGGED = 2 / 3  # of a class; beyond that, the features do not recognise it
SURE = 0.9


@dataclass(frozen=True)
class Flags:
    """What is thought of each image's label. All are ``[N]``.

    Attributes:
        score: the estimated chance that the label is wrong.
        suggested: the likeliest class; for a flagged image, the likeliest other than its label.
        confidence: the estimated chance that the suggestion is right.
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
) -> Flags:
    """Judge ``labels`` ``[N]`` by ``features`` ``[N, D]``.

    ``domains`` ``[N]`` numbers each image's domain, and the images of one of the ``groups`` do not
    vouch for each other. All lie on the CPU. The result depends on the arguments alone, and no
    global random state is used.
    """
    found = class_chances(Layout.of(features, labels, groups), labels, num_classes)
    return decide(found, labels, domains, "a round of cleaning")


def decide(found: Chances, labels: Tensor, domains: Tensor, who: str) -> Flags:
    chances, rows = found.of_classes.clone(), torch.arange(len(labels))
    own = chances[rows, labels].double()
    chances[rows, labels] = 0
    wrong = chances.sum(dim=1).double()
    score = wrong / (wrong + own)  # exact near both 0 and 1, which keeps the ranking
    flagged = protect_small_classes(score > 0.5, own.log(), labels, domains)
    if found.kappa < LEAST_AGREEMENT:
        caveat(f"{who} flagged nothing: the features tell too little to judge by")
        flagged.zero_()
    chances[rows, labels] = own.float() * ~flagged
    confidence, suggested = chances.max(dim=1)
    return Flags(score, suggested, confidence, flagged)


def protect_small_classes(flagged: Tensor, fit: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
    """Return ``flagged`` without the flags that would ruin a class or a domain.

    A class that would lose over ``MOST_FLAGGED`` of its images loses only the share that the median
    class does, those of the lowest ``fit``. None falls below ``LEAST_KEPT``.
    """
    classes = [(labels == c).nonzero()[:, 0] for c in labels.unique()]
    shares = torch.stack([flagged[members].double().mean() for members in classes])
    kept = torch.zeros_like(flagged)
    for members, share in zip(classes, shares, strict=True):
        most = len(members) - LEAST_KEPT
        if share > MOST_FLAGGED:
            most = min(most, int(shares.median() * len(members) + 0.5))
        worst = members[fit[members].argsort(stable=True)[: max(most, 0)]]
        kept[worst] = flagged[worst]
    for domain in domains.unique():
        members = (domains == domain).nonzero()[:, 0]
        best = members[fit[members].argsort(descending=True, stable=True)]
        if (~kept[members]).sum() < (least := math.ceil(LEAST_DOMAIN_SHARE * len(members))):
            kept[best[:least]] = False
    return kept
