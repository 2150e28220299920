"""Find near copies of images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.neighbours import COPY_COSINES, Neighbours, first_linked

SAME_FEATURES = 0.96
SAME_PIXELS = 0.98


def thumbnails(pixels: Tensor) -> Tensor:
    """Turn images ``[n, H, W, 3]`` into grey ones of 16 px, as centred unit vectors."""
    grey = F.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 16).mean(dim=1).flatten(1)
    return F.normalize(grey - grey.mean(dim=1, keepdim=True), dim=1)


def originals(neighbours: Neighbours, small: Tensor, exact: Tensor) -> Tensor:
    """Return the first of all each image's copies, ``[N]``: itself, if it has no earlier one.

    ``small`` holds the :func:`thumbnails`, and ``exact`` the first of each image's exact copies.
    """
    correlation = torch.stack([(small * small[at]).sum(dim=1) for at in neighbours.index.T], dim=1)
    resized = (neighbours.cosine >= COPY_COSINES[0]) & (correlation >= SAME_PIXELS)
    return first_linked(exact, neighbours.pairs(resized | (neighbours.cosine >= SAME_FEATURES)))
