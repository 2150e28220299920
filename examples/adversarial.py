"""A first algorithm: features from which a discriminator cannot tell the domain, as in DANN.

dgproto train --plugin adversarial.py --algorithm Adversarial --hparams '{"reversal": 0.2}'
"""

import torch
import torch.nn.functional as F

import dgproto_algo as dg


@dg.register_algorithm
class Adversarial(dg.Algorithm):
    defaults = {"reversal": 0.1, "discriminator_lr": 1e-3}

    def build(self):
        self.discriminator = torch.nn.Linear(self.featurizer.n_outputs, self.num_domains)

    def parameter_groups(self):
        network = [*self.featurizer.parameters(), *self.classifier.parameters()]
        return [
            {"params": [p for p in network if p.requires_grad]},
            {"params": [*self.discriminator.parameters()], "lr": self.hparams["discriminator_lr"]},
        ]

    def objective(self, minibatches):
        images = torch.cat([x for x, _ in minibatches])
        labels = torch.cat([y for _, y in minibatches])
        domains = torch.cat([torch.full_like(y, i) for i, (_, y) in enumerate(minibatches)])
        z = self.features(images)
        # The value of z, with its gradient reversed and scaled.
        reversed_z = z.detach() - self.hparams["reversal"] * (z - z.detach())
        main = F.cross_entropy(self.classifier(z), labels)
        domain = F.cross_entropy(self.discriminator(reversed_z), domains)
        return {"loss": main + domain, "loss_domain": domain}
