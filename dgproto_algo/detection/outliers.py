"""Score how likely each image is to belong to none of the classes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.posterior import Posterior

IMAGES_PER_RANK = 50
MIN_RANK = 5
MIN_PEERS = 50
OUTLIER_DEVIATIONS = 2.5


def outlier_scores(
    features: Tensor, posterior: Posterior, labels: Tensor, domains: Tensor
) -> Tensor:
    """Equation 10: ``[N]`` from 0 to 1, high where an image fits no class and is far from all."""
    index = posterior.neighbours.index
    rank = min(max(len(features) // IMAGES_PER_RANK, MIN_RANK), index.shape[1])
    # Not centred: seen from the mean, a few outliers that resemble each other look like a class.
    x = F.normalize(features.float(), dim=1)
    farther = F.embedding_bag(index[:, rank * 3 // 4 : rank], x, mode="mean")
    cosine = torch.einsum("nd,nd->n", x, farther)
    peers = [domains, labels, domains * (labels.max() + 1) + labels]
    mean = (robust_z(-cosine, peers) + robust_z(-posterior.logits.amax(dim=1), peers)) / 2
    return (2 * (mean.double() - OUTLIER_DEVIATIONS)).sigmoid()


def robust_z(values: Tensor, peers: list[Tensor]) -> Tensor:
    """Standardise ``[N]`` by the median and MAD of the last large enough group of ``peers``.

    Some classes are far more varied than others, and more so in some domains.
    """
    deviations, mads = values - values.median(), torch.zeros_like(values)
    for groups in peers:
        order, sizes = groups.argsort(stable=True), groups.unique(return_counts=True)[1]
        for members in order.split(sizes.tolist()):
            if len(members) >= MIN_PEERS:
                deviations[members] = values[members] - values[members].median()
                mads[members] = deviations[members].abs().median()
    return 0.6745 * deviations / mads.maximum(deviations.abs().median()).clamp(min=1e-6)
