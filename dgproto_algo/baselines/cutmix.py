"""CutMix (Yun et al., 2019)."""

import torch
from torch import Tensor

from dgproto_algo.algorithm import Algorithm, Minibatches, Terms, joined
from dgproto_algo.baselines import draws
from dgproto_algo.baselines.mixup import mixed_loss


def box_mask(height: int, width: int, share: Tensor, centre: Tensor) -> Tensor:
    """Mark in ``[H, W]`` a box of area about ``1 − share``, clipped at the edges.

    ``centre`` holds its row and column as fractions.
    """

    def span(size: int, middle: Tensor) -> Tensor:
        half = (size * (1 - share).sqrt()).floor() // 2
        offsets = torch.arange(size, device=share.device) - (middle * size).floor()
        return (-half <= offsets) & (offsets < half)

    return span(height, centre[0])[:, None] & span(width, centre[1])


class CutMix(Algorithm):
    """Paste one box from a shuffled copy of the batch, and weight the two labels by area."""

    name = "CutMix"
    needs_images = True

    def objective(self, minibatches: Minibatches) -> Terms:
        x, y = joined(minibatches)
        active = draws.uniform(1, x) < self.hparams["cutmix_prob"]
        share = draws.beta(self.hparams["cutmix_beta"], 1, x)
        other = draws.permutation(len(x), x)
        box = active & box_mask(x.shape[2], x.shape[3], share, draws.uniform(2, x))
        logits = self.predict(torch.where(box, x[other], x))
        return {"loss": mixed_loss(logits, y, y[other], 1 - box.to(x.dtype).mean())}
