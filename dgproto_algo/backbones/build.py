"""Build the backbone and the classifier that a set of hyper-parameters asks for."""

import torch
from torch import nn

from dgproto_algo.backbones.base import Backbone
from dgproto_algo.backbones.small_cnn import LAYOUTS, SmallCNN
from dgproto_algo.errors import UserError
from dgproto_algo.hparams import Hparams


def build_backbone(channels: int, hparams: Hparams) -> Backbone:
    name = hparams["backbone"]
    backbone: Backbone
    if name in LAYOUTS:
        if hparams["weights"]:
            raise UserError(f"{name} trains from scratch; weights needs a timm backbone")
        backbone = SmallCNN(name, channels)
    else:
        from dgproto_algo.backbones.resnet import ResNet  # timm takes seconds to import

        backbone = ResNet(name, channels, hparams["pretrained"], hparams["weights"])
    backbone.autocast = hparams["precision"] == "bf16"
    if hparams["freeze_bn"]:
        backbone.freeze_statistics()
    if hparams["freeze_until"]:
        backbone.freeze_until(hparams["freeze_until"])
    return backbone.to(memory_format=torch.channels_last)


def build_classifier(width: int, num_classes: int, nonlinear: bool) -> nn.Module:
    if not nonlinear:
        return nn.Linear(width, num_classes)
    half, quarter = width // 2, width // 4
    return nn.Sequential(
        nn.Linear(width, half),
        nn.ReLU(),
        nn.Linear(half, quarter),
        nn.ReLU(),
        nn.Linear(quarter, num_classes),
    )
