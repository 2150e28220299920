"""Class logits ``[N, C]`` that owe nothing to the labels, such as those of the classes' names."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from dgproto_algo.detection.noise_model import NoiseModel, anchor_counts

ENRICHED_SHARE = 2 / 3
MIN_DEVIATIONS = 2
MAX_WEIGHT = 150
SURE = 0.9


def are_credible(outside: Tensor, labels: Tensor) -> bool:
    """Say whether they name an image's label more often than by chance, in most classes.

    That holds under any noise that leaves a label some worth, even if it is not its class's
    commonest. Meaningless names also sort images into classes, but pair them with labels at random.
    """
    classes, predicted = outside.shape[1], outside.argmax(dim=1)
    sizes = labels.bincount(minlength=classes)
    hits = labels[predicted == labels].bincount(minlength=classes)
    by_chance = predicted.bincount(minlength=classes) * sizes / len(labels)
    is_enriched = (hits > by_chance)[sizes > 0]
    is_clear = hits.sum() > by_chance.sum() + MIN_DEVIATIONS * by_chance.sum().sqrt()
    return bool(is_clear and is_enriched.double().mean() >= ENRICHED_SHARE)


def contradict(outside: Tensor, classes: Tensor) -> Tensor:
    """Mark the images that they are sure belong elsewhere than in ``classes`` ``[N]``."""
    confidence, predicted = outside.softmax(dim=1).max(dim=1)
    return (confidence >= SURE) & (predicted != classes)


def outside_posterior(outside: Tensor, labels: Tensor) -> Tensor:
    model = NoiseModel(outside, labels, anchor_counts(outside, labels))
    model.fit(dependence=0)
    return model.posterior()


def weighed(logits: Tensor, outside: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the sum ``u z + v o`` under which the given labels are likeliest.

    A true class c gets the label j as often as it does by the ``targets``.
    """
    counts = targets.new_zeros(targets.shape[1], targets.shape[1]).index_add_(0, labels, targets).T
    likelihood = F.normalize(counts + 1 / len(counts), p=1, dim=1).T[labels].log()
    sources = torch.stack([logits, outside])
    weights = fitted_weights(
        sources, lambda total: -(total.log_softmax(dim=1) + likelihood).logsumexp(dim=1).mean()
    )
    return torch.tensordot(weights, sources, dims=1)


@torch.enable_grad()
def fitted_weights(sources: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the positive weights ``[K]`` of ``sources`` ``[K, N, C]`` with the least ``loss``."""
    sources = sources.double()

    def value_and_gradient(at: object) -> tuple[float, object]:
        weights = torch.tensor(at, requires_grad=True)
        value = loss(torch.tensordot(weights, sources, dims=1))
        return value.item(), torch.autograd.grad(value, weights)[0].numpy()

    start, bounds = [0.5] * len(sources), [(1e-3, MAX_WEIGHT)] * len(sources)
    return torch.tensor(minimize(value_and_gradient, start, jac=True, bounds=bounds).x).float()
