"""Scores ``[N, C]`` for each image's class, from the labels of the images in other folds.

Leaving out only the image itself would not do: within a tight cluster, the score would then be
highest exactly where a wrong label was left out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.moved import forwarding

__getattr__ = forwarding(__name__)

FOLDS = 10
NEIGHBOURS = 30
WIDTH = 512  # wider features are cut to their leading principal components
BLOCK = 20_000  # the most images among which neighbours are sought; keeps the time linear


def embedded(features: Tensor) -> Tensor:
    """Return centred unit vectors.

    Centring each domain by itself would remove some style, but also the class that dominates it.
    """
    x = F.normalize(features, dim=1)
    x -= x.mean(dim=0)
    if x.shape[1] > WIDTH:
        x = x @ torch.linalg.eigh((x.T @ x).double()).eigenvectors[:, -WIDTH:].to(x.dtype)
    return F.normalize(x, dim=1)


def fold_order(count: int) -> Tensor:
    """Return a fixed random order. Image i's fold is ``fold_order(count)[i] % FOLDS``."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def neighbour_votes(x: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return each class's share of the nearest images' labels, the nearer weighing more.

    Over ``BLOCK`` images are split at random into blocks, and each is searched by itself.
    """
    votes, places = x.new_zeros(len(x), num_classes), fold_order(len(x))
    for block in places.argsort().tensor_split(-(-len(x) // BLOCK)):
        folds = places[block] % FOLDS
        for fold in folds.unique():
            queries, others = block[folds == fold], block[folds != fold]
            k = min(NEIGHBOURS, len(others))
            voters = labels[others][(x[queries] @ x[others].T).topk(k, dim=1).indices]
            weights = F.normalize((torch.arange(k, dtype=x.dtype) + 3).rsqrt(), p=1, dim=0)
            votes[queries] = votes[queries].scatter_add(1, voters, weights.expand_as(voters))
    return votes


def prototype_scores(x: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return each image's likeness to every class's prototype, the sum over all domains.

    Likeness is the inner product under the features' regularised covariance, which makes this
    ridge regression on the labels.
    """
    targets = F.one_hot(labels, num_classes).to(x.dtype)
    shares = targets.mean(dim=0)
    targets -= shares
    scatter, prototypes = x.T @ x, x.T @ targets
    scatter.diagonal().add_(max(len(x) / x.shape[1], 1))
    scores, folds = torch.empty_like(targets), fold_order(len(x)) % FOLDS
    for fold in folds.unique():
        own = x[members := folds == fold]
        others = scatter - own.T @ own, prototypes - own.T @ targets[members]
        scores[members] = own @ torch.linalg.solve(*others) + shares
    return scores
