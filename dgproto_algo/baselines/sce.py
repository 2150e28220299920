"""Symmetric cross-entropy (Wang et al., 2019)."""

from dgproto_algo.algorithm import Algorithm, Minibatches, Terms, joined
from dgproto_algo.losses import SCE_KEYS, sce_loss
from dgproto_algo.registry import register_algorithm


@register_algorithm
class SCE(Algorithm):
    """Cross-entropy, plus the same with the prediction and the label exchanged."""

    needs_images = False
    defaults = SCE_KEYS

    def objective(self, minibatches: Minibatches) -> Terms:
        x, y = joined(minibatches)
        values = (self.hparams[key] for key in ("sce_alpha", "sce_beta", "sce_log_zero"))
        return {"loss": sce_loss(self.predict(x), y, *values)}
