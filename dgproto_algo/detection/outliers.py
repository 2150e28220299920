"""Score how likely each image is to belong to none of the classes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.neighbours import Neighbours

_IMAGES_PER_RANK = 50  # so that strays of up to a fiftieth cannot keep each other company
_LEAST_RANK = 5
_LEAST_PEERS = 50
_THRESHOLD = 2.5  # robust standard deviations, at which the score is a half


def outlier_scores(
    features: Tensor, neighbours: Neighbours, likeness: Tensor, labels: Tensor, domains: Tensor
) -> Tensor:
    """Return ``[N]`` from 0 to 1: high where an image is like no class and far from the rest."""
    rank = min(max(len(features) // _IMAGES_PER_RANK, _LEAST_RANK), neighbours.index.shape[1])
    farther = neighbours.index[:, rank * 3 // 4 : rank]
    # Not centred: seen from the mean, a few strays that resemble each other look like a class.
    x = F.normalize(features.float(), dim=1)
    closeness = torch.einsum("nd,nd->n", x, F.embedding_bag(farther, x, mode="mean"))
    peers = [domains, labels, domains * (labels.max() + 1) + labels]
    oddness = (_deviations(-closeness, peers) + _deviations(-likeness, peers)) / 2
    return (2 * (oddness.double() - _THRESHOLD)).sigmoid()


def _deviations(values: Tensor, peers: list[Tensor]) -> Tensor:
    """Measure from the median of the last large enough group of peers, in robust deviations.

    Some classes are far more varied than others, and more so in some domains.
    """
    found, spreads = values - values.median(), torch.zeros_like(values)
    for groups in peers:
        order, sizes = groups.argsort(stable=True), groups.unique(return_counts=True)[1]
        for members in order.split(sizes.tolist()):
            if len(members) >= _LEAST_PEERS:
                found[members] = own = values[members] - values[members].median()
                spreads[members] = own.abs().median()
    return 0.6745 * found / spreads.maximum(found.abs().median()).clamp(min=1e-6)
