"""Style-agnostic networks (Nam et al., 2021), as DomainBed defines them: on pooled features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.algorithms.base import Algorithm, Terms, detached, joined
from dgproto_algo.algorithms.baselines import draws
from dgproto_algo.algorithms.batch import Batch
from dgproto_algo.backbones import live_batch_norms, pool
from dgproto_algo.hparams.spec import NON_NEGATIVE, Hparam, Scope, power_of_ten
from dgproto_algo.spec.registry import register_algorithm

EPSILON = 1e-5


def _content_and_style(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(features, dim=1, keepdim=True)
    return (features - mean) / (variance + EPSILON).sqrt(), mean, variance


def with_mixed_style(features: Tensor) -> Tensor:
    """Blend each sample's mean and variance with another's."""
    content, mean, variance = _content_and_style(features)
    own = draws.uniform(len(features), features)[:, None]
    other = draws.permutation(len(features), features)
    variance, mean = torch.lerp(variance[other], variance, own), torch.lerp(mean[other], mean, own)
    return content * (variance + EPSILON).sqrt() + mean


def with_other_content(features: Tensor) -> Tensor:
    """Keep each sample's mean and variance, and take the rest from another, without gradient."""
    content, mean, variance = _content_and_style(features)
    other = draws.permutation(len(features), features)
    return content[other].detach() * (variance + EPSILON).sqrt() + mean


@register_algorithm
class SagNet(Algorithm):
    """Three updates a step: classify by content, classify by style, and defeat the latter.

    Adam passes over parameters without a gradient, so one optimiser does for DomainBed's three.
    """

    needs_images = False
    defaults = (
        Hparam("sag_w_adv", 0.1, NON_NEGATIVE, "SagNet: the adversarial loss's weight.",
               power_of_ten(-2, 1), scope=Scope.DOMAINBED),
    )  # fmt: skip
    backbone_losses = ("sag_w_adv",)

    def build(self) -> None:
        self.style_classifier = self.new_classifier()

    def objective(self, minibatches: Batch) -> Terms:
        """Return the content loss, the first of the three."""
        x, y = joined(minibatches)
        return {"loss": F.cross_entropy(self.classifier(with_mixed_style(self.features(x))), y)}

    def step(self, minibatches: Batch) -> Terms:
        content = super().step(minibatches)["loss"]
        x, y = joined(minibatches)
        pooled = pool(self.featurizer(x))
        style = F.cross_entropy(self._style_logits(pooled.detach()), y)
        self._descend(style, self.style_classifier)
        # That left the backbone as it was, so its output serves again, unless batch norm counts.
        if live_batch_norms(self.featurizer):
            pooled = pool(self.featurizer(x))
        confusion = -self._style_logits(pooled).log_softmax(dim=1).mean()
        adversarial = self.hparams["sag_w_adv"] * confusion
        self._descend(adversarial, self.featurizer)
        return detached({"loss_c": content, "loss_s": style, "loss_adv": adversarial})

    def _style_logits(self, pooled: Tensor) -> Tensor:
        return self.style_classifier(with_other_content(self.dropout(pooled)))

    def _descend(self, loss: Tensor, part: torch.nn.Module) -> None:
        if parameters := [p for p in part.parameters() if p.requires_grad]:
            self.optimizer.zero_grad()
            loss.backward(inputs=parameters)
            self.optimizer.step()
