"""A loss with state for each image: self-adaptive training (Huang, Zhang and Zhang, 2020).

Each image's target starts as its label and then follows the model's own predictions.

    dgproto train --plugin self_adaptive.py --algorithm SelfAdaptive
"""

import torch
import torch.nn.functional as F

import dgproto_algo as dg


@dg.register_algorithm
class SelfAdaptive(dg.ERM):
    defaults = {"target_momentum": 0.9, "warm_up": 0.3}  # warm_up is a share of the steps
    needs_images = False  # it only calls predict(), so frozen features may be cached

    def prepare(self, num_images, num_steps):
        # Buffers move to the device, and are saved and restored with the weights.
        self.register_buffer("targets", torch.zeros(num_images, self.num_classes))
        self.first_step = self.hparams["warm_up"] * num_steps

    def objective(self, minibatches):
        x, y = (torch.cat(part) for part in zip(*minibatches, strict=True))
        indices, logits = torch.cat(minibatches.indices), self.predict(x)
        with torch.no_grad():
            targets = self.targets[indices]
            labels = F.one_hot(y, self.num_classes)
            targets = torch.where(targets.any(dim=1, keepdim=True), targets, labels)
            if minibatches.step >= self.first_step:
                targets = logits.softmax(dim=1).lerp(targets, self.hparams["target_momentum"])
                self.targets[indices] = targets
        weights = targets.amax(dim=1)
        losses = F.cross_entropy(logits, targets, reduction="none")
        return {"loss": (weights * losses).sum() / weights.sum(), "weight": weights.mean()}
