"""LoRA (Hu et al., 2022): low-rank adapters on the linear layers of a frozen ViT.

dgproto train --plugin lora.py --algorithm LoRA --dataset PACS --data_dir ~/data \
    --hparams '{"backbone": "facebook/dinov2-small", "lr": 5e-4}'
"""

import torch
from torch import nn
from torch.nn.utils import parametrize

import dgproto_algo as dg


class LowRank(nn.Module):
    """Adds ``up @ down`` to a weight. That starts at zero."""

    def __init__(self, outputs, inputs, rank):
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, weight):
        return weight + self.up @ self.down


@dg.register_algorithm
class LoRA(dg.ERM):
    defaults = {"rank": 4, "freeze_until": "all"}
    needs_images = False  # the stages before the first adapter can still be cached

    def build(self):
        layers = [layer for layer in self.featurizer.modules() if isinstance(layer, nn.Linear)]
        if not layers:
            raise dg.UserError("LoRA needs a backbone with linear layers, such as a ViT")
        for layer in layers:
            adapter = LowRank(*layer.weight.shape, self.hparams["rank"])
            parametrize.register_parametrization(layer, "weight", adapter)
