"""Alternate between opinions and the noise model, to find each image's chance of each class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dgproto_algo.detection import opinions
from dgproto_algo.detection.neighbours import Neighbours, bursts, nearest
from dgproto_algo.detection.noise_model import NoiseModel, agreement, anchor_counts, log_posterior
from dgproto_algo.detection.opinions import embedded, neighbour_votes, prototype_scores

_VERY_NOISY = 0.3  # above this rate a third round helps; below, it repeats the features' mistakes
_ACCURACIES = (
    0.7,
    0.8,
)  # of the features: where mistakes may begin to depend on the image, and fully
_VOTE_WEIGHT = 0.1
_LOGITS = 10  # for a score of 1; on good features and right labels, about nine tenths of it fit
_TAILS = 0.45  # of the sharpness that Gaussian classes would have; real ones have heavier tails
_BLURRED = (0.8, 0.65)  # of the expected sharpness: where near misses begin to count, and fully
_MOST_LIFT = 4


@dataclass(frozen=True)
class Layout:
    """Where images lie: :func:`embedded` features, their neighbours, and their :func:`bursts`."""

    x: Tensor
    neighbours: Neighbours
    bursts: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, groups: Tensor | None = None) -> "Layout":
        neighbours = nearest(x := embedded(features.detach().float()), opinions.BLOCK)
        return cls(x, neighbours, bursts(neighbours, labels, groups))


@dataclass(frozen=True)
class Chances:
    """What the rounds found.

    Attributes:
        of_classes: ``[N, C]``: each image's chance of each true class.
        likeness: ``[N]``: the highest of its scores for any class.
        kappa: Cohen's, of the labels and the first opinions.
    """

    of_classes: Tensor
    likeness: Tensor
    kappa: float


def class_chances(layout: Layout, labels: Tensor, classes: int) -> Chances:
    """The first round's opinions come from the given labels, and later ones from the chances."""
    x, folds = layout.x, opinions.group_folds(layout.bursts)

    def first_round() -> Chances:
        scores = neighbour_votes(x, labels, classes, folds, layout.neighbours)
        scores += prototype_scores(x, labels, classes, folds)
        logs = log_posterior([scores], labels, anchor_counts(scores, labels))
        return Chances(logs.exp_(), scores.amax(dim=1), agreement(scores, labels))

    def later_round(last: Chances) -> Chances:
        soft = last.of_classes
        scores = prototype_scores(wide, soft, classes, folds, penalty=1)
        scores += neighbour_votes(x, soft, classes, folds, layout.neighbours).mul_(_VOTE_WEIGHT)
        logits = _with_rare_classes_lifted(scores, soft).mul_(_LOGITS)
        model = NoiseModel([logits], labels, anchor_counts(logits, labels)).fit()
        model.leeway = _ramp(model.accuracy(), *_ACCURACIES)
        found = (model.fit() if model.leeway else model).posterior()
        expected = min(1, _TAILS * _gaussian_sharpness(logits, soft))
        if blur := model.leeway * _ramp(model.weights.item() / expected, *_BLURRED):
            found.lerp_(model.fit_near_misses(expected).posterior(), blur)
        return Chances(found, logits.amax(dim=1), last.kappa)

    chances, wide = first_round(), opinions.with_kernel_features(x)
    chances = later_round(chances)
    rate = 1 - chances.of_classes.gather(1, labels[:, None]).mean()
    return later_round(chances) if rate > _VERY_NOISY else chances


def _ramp(value: float, zero: float, one: float) -> float:
    return min(max((value - zero) / (one - zero), 0), 1)


def _own_scores(scores: Tensor, chances: Tensor) -> Tensor:
    """Return the mean score that each class gets from its own images."""
    return torch.einsum("nc,nc->c", scores, chances) / chances.sum(dim=0).clamp(min=1e-6)


def _with_rare_classes_lifted(scores: Tensor, chances: Tensor) -> Tensor:
    """Regression and votes both shrink a rare class's scores. Scale them back, in place."""
    own, sizes = _own_scores(scores, chances).clamp(min=1e-6), chances.sum(dim=0)
    usual = sizes @ own / sizes.sum(), sizes @ sizes / sizes.sum()
    most = (usual[1] / sizes.clamp(min=1)).sqrt().clamp(1, _MOST_LIFT)
    return scores.mul_((usual[0] / own).clamp(min=1).minimum(most))


def _gaussian_sharpness(logits: Tensor, chances: Tensor) -> float:
    """Return the factor that would calibrate the logits, were each class a round Gaussian."""
    sizes = chances.sum(dim=0)
    means = chances.T @ logits / sizes.clamp(min=1e-6)[:, None]
    within = torch.linalg.vector_norm(logits).square() - sizes @ means.square().sum(dim=1)
    classes = len(sizes)
    lead = sizes @ (means.diagonal() - means.mean(dim=1)) * classes / (classes - 1)
    return max((lead * (classes - 1) / within.clamp(min=1e-6)).item(), 1e-3)
