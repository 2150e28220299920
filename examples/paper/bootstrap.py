"""Hard bootstrapping (Reed et al., 2015): mix each label with the model's own prediction."""

import torch
import torch.nn.functional as F

import dgproto_algo as dg


@dg.register_algorithm
class Bootstrap(dg.ERM):
    defaults = {"trust": 0.8}  # the weight of the given label
    needs_images = False

    def objective(self, minibatches):
        x, y = (torch.cat(part) for part in zip(*minibatches, strict=True))
        logits, trust = self.predict(x), self.hparams["trust"]
        given, own = F.cross_entropy(logits, y), F.cross_entropy(logits, logits.argmax(dim=1))
        return {"loss": trust * given + (1 - trust) * own}
