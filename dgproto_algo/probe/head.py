"""Fit a linear head in closed form: ridge regression on each image's likely true class."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.class_scores import shuffled
from dgproto_algo.detection.flags import Flags, flag, unsettled_classes
from dgproto_algo.detection.outside import are_credible
from dgproto_algo.detection.posterior import Posterior, infer
from dgproto_algo.probe.calibration import Calibration, familiarity, fitted_scales, reference_of

PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # for features of a mean square length of 1
FOLDS = 5


@dataclass(frozen=True)
class Examples:
    """``features`` is ``[N, D]``, and the other tensors are ``[N]``.

    Attributes:
        copies: the same number for the copies of one image.
        units: the same number for images that no split may part: copies, and a user's groups.
        names: the weight ``[C, D]`` of a zero-shot classifier, if there is one.
        fixed: marks the labels that a fix gave, which cleaning leaves alone.
        classes: what messages call them.
    """

    features: Tensor
    labels: Tensor
    domains: Tensor
    copies: Tensor
    units: Tensor
    num_classes: int
    names: Tensor | None = None
    fixed: Tensor | None = None
    classes: Sequence[str] = ()

    def __getitem__(self, chosen: Tensor) -> Self:
        keys = ("features", "labels", "domains", "copies", "units", "fixed")
        columns = {key: each[chosen] for key in keys if (each := getattr(self, key)) is not None}
        return dataclasses.replace(self, **columns)

    def posterior(self) -> Posterior:
        outside = None if self.names is None else self.features @ self.names.T
        return infer(self.features, self.labels, self.num_classes, self.units, self.copies, outside)

    def folds(self) -> list[tuple[Tensor, Tensor]]:
        """Return masks of what to train and to test on: by domain or, if there is one, by unit.

        A domain that shares its units with most other images is tested a part at a time.
        """
        units, numbers = self.units.unique(return_inverse=True)
        by_unit = shuffled(len(units))[numbers] % FOLDS
        by_domain = self.domains.unique(return_inverse=True)[1] % FOLDS
        pairs = []
        for own in (by_domain == fold for fold in by_domain.unique()):
            others = own if own.all() else ~own
            is_shared = torch.isin(self.units[others], self.units[own]).float().mean() > 0.5
            tests = [own & (by_unit == fold) for fold in by_unit[own].unique()]
            for test in tests if is_shared else [own]:
                pairs.append((others & ~torch.isin(self.units, self.units[test]), test))
        return [(train, test) for train, test in pairs if len(self.labels[train].unique()) > 1]


class Ridge:
    """The solutions for all penalties at once, for ``targets`` ``[N, C]``."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self.centre, self.prior = features.mean(dim=0), targets.mean(dim=0)
        x = features - self.centre
        self.spread = x.square().sum(dim=1).mean().clamp(min=1e-12)
        self.values, self.vectors = torch.linalg.eigh(x.T @ x)
        self.moments = self.vectors.T @ (x.T @ targets)

    def layer(self, penalty: float) -> tuple[Tensor, Tensor]:
        """Return the weight ``[C, D]`` and the bias ``[C]``."""
        weight = self.vectors @ (self.moments / (self.values + penalty * self.spread)[:, None])
        return weight.T, self.prior - self.centre @ weight


@dataclass(frozen=True)
class Head:
    """``weight`` and ``bias`` give calibrated logits.

    Attributes:
        flags: the cleaning's, if any.
        unsettled: the classes that the cleaning may have given the wrong name.
    """

    weight: Tensor
    bias: Tensor
    penalty: float
    calibration: Calibration
    flags: Flags | None
    unsettled: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def fit_head(examples: Examples, cleans: bool, who: str | None = None) -> Head:
    """Choose the penalty and calibrate by cross-validation. ``who`` begins any caveat."""
    x, (targets, flags, unsettled) = examples.features, _targets(examples, cleans, who)
    everything = torch.ones(len(x), dtype=torch.bool)
    folds = []
    for train, test in examples.folds() or [(everything, everything)]:
        is_known = torch.isin(targets.argmax(dim=1), targets[train].argmax(dim=1))
        folds.append((Ridge(x[train], targets[train]), train, test & is_known))
    if not any(test.any() for _, _, test in folds):  # no two domains have a class in common
        folds = [(Ridge(x, targets), everything, everything)]
    wanted = torch.cat([targets[test] for _, _, test in folds])

    def scores(penalty: float) -> list[Tensor]:
        return [F.linear(x[test], *ridge.layer(penalty)) for ridge, _, test in folds]

    names = examples.names
    if names is None or not are_credible(x @ names.T, examples.labels):
        names = x.new_zeros(examples.num_classes, x.shape[1])
    by_names = torch.cat([x[test] @ names.T for _, _, test in folds])

    def calibrated(penalty: float) -> tuple[float, list[float]]:
        return fitted_scales(torch.stack([torch.cat(scores(penalty)), by_names]), wanted)

    penalty = min(reversed(PENALTIES), key=lambda each: calibrated(each)[0])
    scale, names_scale = calibrated(penalty)[1]
    usual = [
        familiarity(own, x[test], *reference_of(x[train]))
        for own, (_, train, test) in zip(scores(penalty), folds, strict=True)
    ]
    weight, bias = Ridge(x, targets).layer(penalty)
    calibration = Calibration.of_head(torch.cat(usual), weight, bias, *reference_of(x))
    weight = scale * weight + names_scale * names
    return Head(weight, scale * bias, penalty, calibration, flags, unsettled)


def _targets(
    examples: Examples, cleans: bool, who: str | None
) -> tuple[Tensor, Flags | None, Tensor]:
    """Return the probabilities of each true class, or the label that a fix or a guard keeps."""
    given = F.one_hot(examples.labels, examples.num_classes).float()
    if not cleans:
        return given, None, examples.labels[:0]
    posterior = examples.posterior()
    flags = flag(posterior, examples.labels, examples.domains, who, examples.classes)
    is_kept = ((flags.score > 0.5) & ~flags.flagged) | (not posterior.informative)
    if examples.fixed is not None:
        is_kept |= examples.fixed
        flags = dataclasses.replace(flags, flagged=flags.flagged & ~examples.fixed)
    targets = torch.where(is_kept[:, None], given, posterior.probabilities)
    return targets, flags, unsettled_classes(posterior, examples.labels)
