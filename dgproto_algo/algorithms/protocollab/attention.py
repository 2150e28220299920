"""The masks and the negative loss of collaborative attention (Eq. 4 to 10)."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.algorithms.losses import negative_learning_losses


def _reaches_percentile(values: Tensor, percentile: float, repeats: int = 1) -> Tensor:
    """Mark what reaches each row's percentile, were every value there ``repeats`` times.

    The percentile of n values is the k-th smallest, with k = floor(p·n/100) + 1.
    """
    n = values.shape[1] * repeats
    index = min(math.floor(percentile * n / 100), n - 1) // repeats
    threshold = values.kthvalue(index + 1, dim=1, keepdim=True).values
    return (values >= threshold).to(values.dtype)


def linear_masks(weight: Tensor, percentile: float, positions: int) -> Tensor:
    """Return every class's mask (Eq. 4 to 7) for a pooled linear classifier, as ``[C, D, 1, 1]``.

    The gradient of logit c is ``weight[c] / positions`` at every position of the feature map,
    so the mask depends on the class and the channel alone.
    """
    return _reaches_percentile(weight.detach(), percentile, positions)[:, :, None, None]


@torch.no_grad()
def gradient_masks(
    logits_of: Callable[[Tensor], Tensor], z: Tensor, labels: list[Tensor], percentile: float
) -> list[Tensor]:
    """Return a mask like ``z`` for each label vector (Eq. 4 to 7), for any per-sample function."""
    logits, pull_back = torch.func.vjp(logits_of, z.detach())[:2]
    masks = []
    for y in labels:
        (gradient,) = pull_back(torch.zeros_like(logits).scatter(1, y[:, None], 1.0))
        masks.append(_reaches_percentile(gradient.flatten(1), percentile).view(z.shape))
    return masks


def dilate(mask: Tensor) -> Tensor:
    """Return the mean of a 3×3 spatial and a width-3 channel max-pool of ``[N, D, H, W]``."""
    spatial = F.max_pool2d(mask, 3, stride=1, padding=1)
    channel = F.max_pool2d(mask.flatten(2)[:, None], (3, 1), stride=1, padding=(1, 0))
    return (spatial + channel.view(mask.shape)) / 2


def negative_loss(logits: Tensor, y_neg: Tensor, kind: str) -> Tensor:
    """Return the mean of ``−log p[y⁻]`` (Eq. 9), or for ``nlnl`` that of ``−log(1 − p[y⁻])``."""
    if kind == "ce":
        return F.cross_entropy(logits, y_neg)
    return negative_learning_losses(logits, y_neg).mean()
