"""A few numbers for each image, by which a finished run knows the images that it has seen.

They are random projections of a 16 px thumbnail. So they keep distances, and show no picture.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dgproto_algo.data.dataset import Indices, Pixels

_SIDE, _WIDTH = 16, 32
_NEAR = 0.03  # the most by which a copy's thumbnail differs, as a share of its contrast
_EXACT = 1e-3  # levels of 255
_BATCH = 64


@functools.cache
def _projection() -> Tensor:
    """Scaled so that two signatures lie as far apart as their thumbnails' pixels, in RMS."""
    values = np.random.RandomState(0).standard_normal((3 * _SIDE**2, _WIDTH))  # a frozen stream
    return torch.from_numpy(values / np.sqrt(values.size))


def _thumbnails(pixels: NDArray[Any]) -> Tensor:
    images = torch.from_numpy(np.array(pixels)).permute(0, 3, 1, 2).float()
    return F.adaptive_avg_pool2d(images, _SIDE).double()


def signatures(pixels: Pixels, images: Indices) -> Tensor:
    """Return ``[N, 32]`` for these of the RGB ``pixels``."""
    batches = np.split(images, range(_BATCH, len(images), _BATCH))
    return torch.cat([_thumbnails(pixels[b]).flatten(1) @ _projection() for b in batches]).float()


def are_among(pixels: NDArray[np.uint8], seen: Tensor, exactly: bool) -> Tensor:
    """Mark the images that were ``seen``: as they are, or else resized or recompressed."""
    thumbnails = _thumbnails(pixels)
    gaps = torch.cdist(thumbnails.flatten(1) @ _projection(), seen.double()).amin(dim=1)
    contrast = thumbnails.std(dim=(2, 3)).mean(dim=1)
    return gaps <= (_EXACT if exactly else _EXACT + _NEAR * contrast)
