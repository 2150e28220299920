"""Find exact and near copies of images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.data.dataset import DomainData, Indices
from dgproto_algo.data.inspection import identical_images
from dgproto_algo.detection.neighbours import BURST_SIMILARITIES, Neighbours, components, firsts

SAME_FEATURES = 0.96  # the cosine of a recoloured or slightly cropped copy
SAME_PIXELS = 0.98  # the correlation of a resized or recompressed one's 16 px thumbnails
_CANDIDATES = 8


def originals(data: DomainData, images: Indices, neighbours: Neighbours) -> tuple[Tensor, Tensor]:
    """Return the first of each image's exact copies, and the first of all its copies.

    Both are places in ``images``. An image without an earlier copy is its own first.
    """
    own, exact = torch.arange(len(images)), torch.arange(len(images))
    for group in identical_images(data):
        places = torch.from_numpy(np.searchsorted(images, group))
        exact[places] = int(places[0])
    cosines, others = neighbours.similarity[:, :_CANDIDATES], neighbours.index[:, :_CANDIDATES]
    thumbnails = _thumbnails(data, images)
    correlations = torch.stack([(thumbnails * thumbnails[at]).sum(dim=1) for at in others.T], dim=1)
    alike = (cosines >= BURST_SIMILARITIES[0]) & (correlations >= SAME_PIXELS)
    alike |= cosines >= SAME_FEATURES
    pairs = torch.cat([own, alike.nonzero()[:, 0]]), torch.cat([exact, others[alike]])
    return exact, firsts(components(len(images), *pairs))


def _thumbnails(data: DomainData, images: Indices) -> Tensor:
    """Return grey 16 px images as centred unit vectors."""
    small = []
    for start in range(0, len(images), 256):
        pixels = torch.tensor(data.pixels[images[start : start + 256]]).permute(0, 3, 1, 2)
        small.append(F.adaptive_avg_pool2d(pixels.float(), 16).mean(dim=1).flatten(1))
    flat = torch.cat(small)
    return F.normalize(flat - flat.mean(dim=1, keepdim=True), dim=1)
