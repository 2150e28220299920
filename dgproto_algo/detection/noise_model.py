"""Weigh opinions against labels, under a model of mistakes that is fitted to the two.

``P(label j | image) = Σ_c p(c | image) · P(j | c, image)``, with ``p`` the softmax of a weighted
sum of opinions. A mistake may be likelier on a hard image, and may favour a class that the image
resembles. Bayes' rule then gives each image's true class.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.opinions import FOLDS, fold_order

ANCHOR_SHARE = 0.1
LEAST_ANCHORS = 10
_RIDGE = 0.02  # keeps a nearly singular transition matrix from blowing the opinions up
_SHARPNESS = 4  # the sum of the opinions' weights, until the labels say otherwise
_ITERATIONS = 50
_CELLS = 2**21  # images times classes: the size of the sample that is fitted, and of a chunk
# Without these two bounds, the model would also take the features' own mistakes for people's.
_STEEPEST = 2.0  # the log-odds of a mistake on the hardest image over those on the clearest
_MOST_TILT = 0.4  # the power of p(j | image) by which a mistake favours j
_EVEN_MISTAKES = 5  # made up for each class, and spread evenly over the others
_TINY = 1e-20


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
    """Return ``log P(true class | image, label)`` as ``[N, C]``, if mistakes ignore the image.

    Args:
        votes: opinions formed from the other images' labels. One that has seen an image's own
            label, as a trained classifier has, would win all the weight by repeating it.
        labels: ``[N]``.
        anchors: the :func:`anchor_counts`, from which the fit starts.
    """
    start = F.normalize(smoothed(anchors), p=1, dim=1)
    logits = [_standardised(unmixed(vote, start)).mul_(_SHARPNESS / len(votes)) for vote in votes]
    return NoiseModel(logits, labels, anchors).fit().posterior().log_()


@dataclass(frozen=True)
class _Rows:
    """Some images' logits ``[V, n, C]``, labels ``[n, 1]`` and hardness ``[n, 1]`` from 0 to 1."""

    logits: Tensor
    labels: Tensor
    hardness: Tensor
    resemblance: Tensor  # log p(class | image) before any fitting


class NoiseModel:
    """``logits`` are opinions on the true class, whose sum is roughly calibrated already.

    ``leeway``, from 0 to 1, is how far mistakes may depend on the image.
    """

    def __init__(
        self, logits: list[Tensor], labels: Tensor, anchors: Tensor, leeway: float = 0
    ) -> None:
        self.logits, self.labels, self.leeway = logits, labels, leeway
        count, classes = logits[0].shape
        best = sum(logits[1:], logits[0]).topk(2, dim=1).values
        self.hardness = (best[:, 1] - best[:, 0]).argsort(stable=True).argsort() / count
        self.sample = self._rows(fold_order(count)[: _CELLS // classes])
        self.others = 1 - torch.eye(classes)
        self.seen = (anchors + _EVEN_MISTAKES / (classes - 1)) * self.others
        rate = (anchors.sum() - anchors.trace() + 0.5) / (anchors.sum() + 1)
        self.weights, self.bias = torch.ones(len(logits)), torch.zeros(classes)
        self.odds, self.class_odds = rate.logit(), torch.zeros(classes)
        self.shape = torch.tensor([0.0, -1.0])  # of the slope and the tilt, before their bounds
        self.targets = (self.seen + _TINY).log()
        self.near_misses: Tensor | None = None

    def _rows(self, at: Tensor) -> _Rows:
        logits = torch.stack([each[at] for each in self.logits])
        resemblance = logits.sum(dim=0).log_softmax(dim=1).clamp(min=-30)
        return _Rows(logits, self.labels[at, None], self.hardness[at, None], resemblance)

    def _joint(self, rows: _Rows) -> Tensor:
        """Return ``P(class, given label | image)`` as ``[n, C]``."""
        slope, tilt = self.shape.sigmoid()
        slope = self.leeway * _STEEPEST * (1.1 * slope - 0.1)  # so that 0 is within reach
        wrong = (self.odds + self.class_odds + slope * rows.hardness).sigmoid()
        targets = self.targets.softmax(dim=1) * self.others
        pull = (self.leeway * _MOST_TILT * tilt * rows.resemblance).exp()
        to_label = targets.T[rows.labels[:, 0]] * pull.gather(1, rows.labels) / (pull @ targets.T)
        given = (wrong * to_label).scatter(1, rows.labels, 1 - wrong.gather(1, rows.labels))
        if self.near_misses is not None:
            chance = (self.near_misses[0] + self.near_misses[1] * rows.hardness).sigmoid()
            like = rows.resemblance.exp() + 1e-6
            to_label = like.gather(1, rows.labels) / (like.sum(dim=1, keepdim=True) - like + 1e-6)
            given = given.lerp(to_label.scatter(1, rows.labels, 0), chance)
        return self._looks(rows) * given + _TINY

    def _looks(self, rows: _Rows) -> Tensor:
        return (torch.tensordot(self.weights, rows.logits, dims=1) + self.bias).softmax(dim=1)

    def accuracy(self) -> float:
        """Estimate how often the opinions alone name the true class."""
        return self._looks(self.sample).amax(dim=1).mean().item()

    def fit(self) -> "NoiseModel":
        usual = self.shape.clone()

        def log_prior() -> Tensor:
            spread = self.bias.square().sum() + self.class_odds.square().sum()
            spread = spread + (self.shape - usual).square().sum() / 4
            spread = spread + (self.weights - 1).square().sum() * 4
            one_of_each = F.logsigmoid(self.odds) + F.logsigmoid(-self.odds)
            return (self.seen * self.targets.log_softmax(dim=1)).sum() + one_of_each - spread / 2

        free = [self.weights, self.bias, self.odds, self.class_odds, self.shape, self.targets]
        return self._maximise(free, log_prior)

    def fit_near_misses(self, sharpness: float) -> "NoiseModel":
        """Take the logits to be this sharp, and blame what they then leave unexplained on people.

        That adds a second kind of mistake: from a hard image to the class that it next resembles.
        """
        self.weights = torch.full_like(self.weights, sharpness)
        usual = torch.tensor([-8.0, 5.0])
        self.near_misses = own = usual + torch.tensor([2.0, 0.0])
        return self._maximise([own], lambda: -(own - usual).square().sum() / 8)

    @torch.enable_grad()
    def _maximise(self, free: list[Tensor], log_prior: Callable[[], Tensor]) -> "NoiseModel":
        optimizer = torch.optim.LBFGS(
            [tensor.requires_grad_() for tensor in free],
            max_iter=_ITERATIONS,
            history_size=20,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            each = self._joint(self.sample).sum(dim=1).log()
            value = -(each.sum() + log_prior()) / len(each)
            value.backward()
            return value.detach()

        optimizer.step(loss)
        for tensor in free:
            tensor.requires_grad_(False)
        return self

    def posterior(self) -> Tensor:
        """Return ``P(true class | image, label)`` as ``[N, C]``."""
        found = torch.empty_like(self.logits[0])
        for at in torch.arange(len(found)).split(_CELLS // found.shape[1]):
            joint = self._joint(self._rows(at))
            found[at] = joint / joint.sum(dim=1, keepdim=True)
        return found


def _standardised(scores: Tensor) -> Tensor:
    scores -= scores.mean(dim=1, keepdim=True)
    return scores.div_(scores.std().clamp(min=1e-6))
