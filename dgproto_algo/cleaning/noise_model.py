"""Weigh opinions against labels, under a transition matrix that is estimated from the two.

The model is ``P(label j | image) = Σ_c p(c | image) · T[c, j]``, with ``p`` the softmax of a
weighted sum of opinions. Bayes' rule then gives each image's true class.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.cleaning.opinions import FOLDS, fold_order

ANCHOR_SHARE = 0.1
LEAST_ANCHORS = 10
_RIDGE = 0.02  # keeps a nearly singular transition matrix from blowing the opinions up
_SHARPNESS = 4  # the sum of the opinions' weights, until the labels say otherwise
_ITERATIONS = 60


def anchor_counts(scores: Tensor, labels: Tensor) -> Tensor:
    """Count ``[c, j]``: the labels j of the anchors, the images most clearly like class c."""
    classes = scores.shape[1]
    best = scores.topk(2, dim=1)
    order = (best.values[:, 1] - best.values[:, 0]).argsort(stable=True)
    looks, labels = best.indices[order, 0], labels[order]
    folds = fold_order(len(order))[order] % FOLDS
    counts = scores.new_zeros(classes, classes)
    for c in range(classes):
        found, own = labels[looks == c], folds[looks == c]
        # The folds take turns, since one that holds more wrong labels gets clearer scores.
        ranks = F.one_hot(own, FOLDS).cumsum(dim=0).gather(1, own[:, None])[:, 0]
        clearest = ranks.argsort(stable=True)[: max(int(ANCHOR_SHARE * len(found)), LEAST_ANCHORS)]
        counts[c] = found[clearest].bincount(minlength=classes)
    return counts


def agreement(scores: Tensor, labels: Tensor) -> float:
    """Return Cohen's kappa of the labels and the best-scored classes: 0 by chance, 1 if equal."""
    looks = scores.argmax(dim=1)
    shares = [y.bincount(minlength=scores.shape[1]) / len(y) for y in (looks, labels)]
    chance = (shares[0] @ shares[1]).item()
    return ((looks == labels).float().mean().item() - chance) / max(1 - chance, 1e-6)


def smoothed(counts: Tensor) -> Tensor:
    """Add to each class a few images' worth of even noise, at the rate of all classes together."""
    classes = len(counts)
    rate = (counts.sum() - counts.trace() + 0.1) / (counts.sum() + 1)
    even = (rate / (classes - 1)).expand_as(counts).clone().fill_diagonal_(1 - rate.item())
    return counts + (classes + LEAST_ANCHORS) * even


def unmixed(votes: Tensor, transition: Tensor) -> Tensor:
    """Turn scores for the noisy label, which are ``p @ T``, into scores for the true class."""
    gram = transition.T @ transition + _RIDGE * torch.eye(len(transition))
    return (votes - votes.mean(dim=1, keepdim=True)) @ torch.linalg.solve(gram, transition.T)


def log_posterior(votes: list[Tensor], labels: Tensor, anchors: Tensor) -> Tensor:
    """Return ``log P(true class | image, label)`` as ``[N, C]``.

    Args:
        votes: opinions formed from the other images' labels. One that has seen an image's own
            label, as a trained classifier has, would win all the weight by repeating it.
        labels: ``[N]``.
        anchors: the :func:`anchor_counts`, which are the start and the prior of ``T``.
    """
    counts = smoothed(anchors)
    start = F.normalize(counts, p=1, dim=1)
    stacked = torch.stack([_standardised(unmixed(vote, start)) for vote in votes])
    usual = _SHARPNESS / len(stacked)
    weights = counts.new_full((len(stacked),), usual, requires_grad=True)
    bias = counts.new_zeros(len(counts), requires_grad=True)
    transition = start.log().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights, bias, transition], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def log_joint() -> Tensor:
        looks = (torch.tensordot(weights, stacked, dims=1) + bias).log_softmax(dim=1)
        return looks + transition.log_softmax(dim=1).T.index_select(0, labels)

    def loss() -> Tensor:
        optimizer.zero_grad()
        prior = (counts * transition.log_softmax(dim=1)).sum()
        prior = prior - ((weights - usual).square().sum() + bias.square().sum()) / 2
        value = -(log_joint().logsumexp(dim=1).sum() + prior) / len(labels)
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return log_joint().detach().log_softmax(dim=1)


def _standardised(scores: Tensor) -> Tensor:
    scores = scores - scores.mean(dim=1, keepdim=True)
    return scores / scores.std().clamp(min=1e-6)
