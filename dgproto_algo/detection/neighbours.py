"""Each image's nearest neighbours, and the groups of near-copies among them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

KEPT = 64
_PAIRS = 2**25  # compared at a time
# Frames of a burst pass the first. The others still find copies where whole classes pass it.
BURST_SIMILARITIES = (0.85, 0.95, 0.99)
_LARGEST_BURST = 1 / 5  # of the images with any one label


@dataclass(frozen=True)
class Neighbours:
    """``[N, K]`` cosines and image numbers, the nearest first, without the image itself."""

    similarity: Tensor
    index: Tensor

    def where(self, allowed: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first ``most`` allowed ones: similarity, index and which of them are real."""
        order = (~allowed).byte().argsort(dim=1, stable=True)[:, :most]
        return (
            self.similarity.gather(1, order),
            self.index.gather(1, order),
            allowed.gather(1, order),
        )


def nearest(x: Tensor, block: int) -> Neighbours:
    """Search unit vectors exactly, within halves of halves that have at most ``block`` of them."""
    blocks = _halved(x, torch.arange(len(x)), block)
    k = min(KEPT, min(map(len, blocks)) - 1)
    found = Neighbours(x.new_empty(len(x), k), torch.empty(len(x), k, dtype=torch.int64))
    for members in blocks:
        others = x[members]
        for places in torch.arange(len(members)).split(max(_PAIRS // len(members), 1)):
            cosines = others[places] @ others.T
            cosines[torch.arange(len(places)), places] = -2
            best = cosines.topk(k, dim=1)
            found.similarity[members[places]] = best.values
            found.index[members[places]] = members[best.indices]
    return found


def _halved(x: Tensor, members: Tensor, most: int) -> list[Tensor]:
    """Split along the main axis, which keeps nearly every pair of similar images together."""
    if len(members) <= most:
        return [members]
    sample = x[members[:: -(-len(members) // 10_000)]]
    axis = torch.linalg.eigh(sample.T.cov()).eigenvectors[:, -1]
    halves = members[(x @ axis)[members].argsort(stable=True)].chunk(2)
    return [block for half in halves for block in _halved(x, half, most)]


def components(count: int, first: Tensor, second: Tensor) -> Tensor:
    """Number the images so that the two of each pair, and chains of them, share a number."""
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(first), bool), (first.numpy(), second.numpy())), (count, count))
    return torch.from_numpy(csgraph.connected_components(links, directed=False)[1]).long()


def similar_pairs(neighbours: Neighbours, least: float) -> tuple[Tensor, Tensor]:
    close = neighbours.similarity >= least
    return close.nonzero()[:, 0], neighbours.index[close]


def firsts(groups: Tensor) -> Tensor:
    """Return the number of the first image in each image's group."""
    _, first, inverse = np.unique(groups.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first[inverse])


def bursts(neighbours: Neighbours, labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """Number the sets of images that must not vouch for each other: near-copies and ``groups``.

    A chain of similar images that makes up much of a class is no burst, but the class itself.
    """
    count, classes = len(labels), labels.bincount()
    leaders = own = torch.arange(count)
    for least in reversed(BURST_SIMILARITIES):
        chains = components(count, *similar_pairs(neighbours, least))
        _, pair, shared = (chains * len(classes) + labels).unique(
            return_inverse=True, return_counts=True
        )
        shares = torch.zeros(count).scatter_reduce(
            0, chains, shared[pair] / classes[labels], "amax"
        )
        leaders = torch.where(shares[chains] <= _LARGEST_BURST, firsts(chains), leaders)
    given = own if groups is None else firsts(groups)
    return components(count, own.repeat(2), torch.cat([leaders, given]))
