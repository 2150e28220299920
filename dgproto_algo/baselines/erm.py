"""Empirical risk minimisation, the control for every other method."""

import torch.nn.functional as F

from dgproto_algo.algorithm import Algorithm, Minibatches, Terms, joined


class ERM(Algorithm):
    """Minimise the mean cross-entropy over the images of all source domains."""

    name = "ERM"

    def objective(self, minibatches: Minibatches) -> Terms:
        x, y = joined(minibatches)
        return {"loss": F.cross_entropy(self.predict(x), y)}
