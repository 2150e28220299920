"""Sharpness-aware minimisation (Foret et al., 2021)."""

import torch

from dgproto_algo.algorithm import Minibatches, Terms, detached
from dgproto_algo.backbones import live_batch_norms
from dgproto_algo.baselines.erm import ERM
from dgproto_algo.hparams.spec import NON_NEGATIVE, Hparam, choice
from dgproto_algo.registry import register_algorithm


@register_algorithm
class SAM(ERM):
    """Step along the gradient found at ``w + ρ·g/‖g‖``, with one norm over all parameters."""

    needs_images = False
    defaults = (
        Hparam("sam_rho", 0.05, NON_NEGATIVE, "SAM: the radius ρ.", choice(0.01, 0.02, 0.05, 0.1)),
    )

    def step(self, minibatches: Minibatches) -> Terms:
        parameters = self.optimizer.param_groups[0]["params"]
        self.optimizer.zero_grad()
        loss = self.objective(minibatches)["loss"]
        gradients = list(torch.autograd.grad(loss, parameters))
        # Copied back afterwards: subtracting would leave rounding behind, and batch norm should
        # not remember the displaced network.
        kept = parameters + [b for layer in live_batch_norms(self) for b in layer.buffers()]
        with torch.no_grad():
            originals = [tensor.clone() for tensor in kept]
            norm = torch.nn.utils.get_total_norm(gradients)
            torch._foreach_mul_(gradients, self.hparams["sam_rho"] / (norm + 1e-12))
            torch._foreach_add_(parameters, gradients)
        perturbed = self.objective(minibatches)["loss"]
        perturbed.backward()
        with torch.no_grad():
            torch._foreach_copy_(kept, originals)
        self.optimizer.step()
        return detached({"loss": loss, "loss_perturbed": perturbed})
