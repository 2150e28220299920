"""Empirical risk minimisation, the control for every other method."""

import torch.nn.functional as F

from dgproto_algo.algorithm import Algorithm, Minibatches, Terms, joined
from dgproto_algo.registry import register_algorithm


@register_algorithm
class ERM(Algorithm):
    """Minimise the mean cross-entropy over the images of all source domains."""

    needs_images = False

    def objective(self, minibatches: Minibatches) -> Terms:
        x, y = joined(minibatches)
        return {"loss": F.cross_entropy(self.predict(x), y)}
