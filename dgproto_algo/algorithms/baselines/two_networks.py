"""A base for methods that train two networks side by side."""

import copy

from torch import Tensor

from dgproto_algo.algorithms.baselines.phases import Phased
from dgproto_algo.backbones import build_backbone, pool, starts_pretrained


class TwoNetworks(Phased):
    """The peer has a classifier and a backbone of its own, but shares a wholly frozen backbone.

    Their losses are summed, and no gradient crosses, so one optimiser does for two.
    """

    def build(self) -> None:
        super().build()
        own, hp = self.featurizer, self.hparams
        self.peer_classifier = self.new_classifier()
        if own.all_frozen:
            self.peer_featurizer = None
        elif own.frozen_stages or starts_pretrained(hp):
            self.peer_featurizer = copy.deepcopy(own)
        else:
            self.peer_featurizer = build_backbone(self.input_shape[0], hp, self.input_shape[-1])

    def logits_of(self, network: int, shared: Tensor) -> Tensor:
        """Return network 0's or 1's logits, from what ``featurizer.frozen_output`` gave."""
        if network == 0:
            return self.head(self.featurizer.after_frozen(shared))
        z = (self.peer_featurizer or self.featurizer).after_frozen(shared)
        return self.peer_classifier(self.dropout(pool(z)))

    def both_logits(self, shared: Tensor) -> list[Tensor]:
        return [self.logits_of(network, shared) for network in (0, 1)]
