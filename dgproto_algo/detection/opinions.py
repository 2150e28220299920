"""Scores ``[N, C]`` for each image's class, from the labels of the images in other folds.

Leaving out only the image itself would not do: within a tight cluster, the score would then be
highest exactly where a wrong label was left out. Labels may be ``[N]``, or ``[N, C]`` and soft.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.neighbours import Neighbours, nearest

FOLDS = 10
NEIGHBOURS = 30
WIDTH = 512  # wider features are cut to their leading principal components
BLOCK = 100_000  # the most images among which neighbours are sought; keeps the time linear
LANDMARKS = 1024
_KERNEL_SHARPNESS = 1.5


def embedded(features: Tensor) -> Tensor:
    """Return centred unit vectors.

    Centring each domain by itself would remove some style, but also the class that dominates it.
    """
    x = F.normalize(features, dim=1)
    x -= x.mean(dim=0)
    if x.shape[1] > WIDTH:
        x = x @ torch.linalg.eigh((x.T @ x).double()).eigenvectors[:, -WIDTH:].to(x.dtype)
    return F.normalize(x, dim=1)


def with_kernel_features(x: Tensor) -> Tensor:
    """Append Nyström features of a Gaussian kernel, so that a class may have several clusters."""
    landmarks = x[fold_order(len(x))[:LANDMARKS]]

    def kernel(rows: Tensor) -> Tensor:
        return ((rows @ landmarks.T - 1) * _KERNEL_SHARPNESS).exp()

    values, vectors = torch.linalg.eigh(kernel(landmarks).double())
    whitening = (vectors * values.clamp(min=1e-4).rsqrt()).to(x.dtype)
    wide = x.new_empty(len(x), x.shape[1] + len(landmarks))
    for rows, target in zip(x.split(4096), wide.split(4096), strict=True):
        torch.cat([rows / 2, kernel(rows) @ whitening], dim=1, out=target)
    return wide.sub_(wide.mean(dim=0))


def fold_order(count: int) -> Tensor:
    """Return a fixed random order. Item i's fold is ``fold_order(count)[i] % FOLDS``."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def group_folds(groups: Tensor) -> Tensor:
    """Return each image's fold. ``groups`` are numbered from 0, and each stays whole."""
    return fold_order(int(groups.max()) + 1)[groups] % FOLDS


def _soft(labels: Tensor, num_classes: int, like: Tensor) -> Tensor:
    if labels.ndim == 2:
        return labels
    return like.new_zeros(len(labels), num_classes).scatter_(1, labels[:, None], 1)


def neighbour_votes(
    x: Tensor,
    labels: Tensor,
    num_classes: int,
    folds: Tensor | None = None,
    neighbours: Neighbours | None = None,
) -> Tensor:
    """Return each class's share of the nearest images' labels, the nearer weighing more."""
    folds = group_folds(torch.arange(len(x))) if folds is None else folds
    neighbours = neighbours or nearest(x, BLOCK)
    _, voters, real = neighbours.where(folds[neighbours.index] != folds[:, None], NEIGHBOURS)
    if not real.any():
        return x.new_zeros(len(x), num_classes)
    weights = F.normalize(real * (torch.arange(real.shape[1], dtype=x.dtype) + 3).rsqrt(), p=1)
    targets = _soft(labels, num_classes, x)
    return F.embedding_bag(voters, targets, per_sample_weights=weights, mode="sum")


def prototype_scores(
    x: Tensor,
    labels: Tensor,
    num_classes: int,
    folds: Tensor | None = None,
    penalty: float | None = None,
) -> Tensor:
    """Return each image's likeness to every class's prototype, the sum over all domains.

    Likeness is the inner product under the features' regularised covariance, which makes this
    ridge regression on the labels.
    """
    folds = group_folds(torch.arange(len(x))) if folds is None else folds
    targets = _soft(labels, num_classes, x)
    shares = targets.mean(dim=0)
    scatter, prototypes = x.T @ x, x.T @ targets - x.sum(dim=0).outer(shares)
    scatter.diagonal().add_(penalty or max(len(x) / x.shape[1], 1))
    scores = torch.empty_like(targets)
    for fold in folds.unique():
        own = x[members := folds == fold]
        others = scatter - own.T @ own, prototypes - own.T @ (targets[members] - shares)
        scores[members] = own @ torch.linalg.solve(*others) + shares
    return scores
