"""Build the backbone and the classifier that a set of hyper-parameters asks for."""

import torch
from torch import nn

from dgproto_algo.backbones.base import Backbone, plain_input
from dgproto_algo.backbones.published import norms
from dgproto_algo.backbones.small_cnn import LAYOUTS, SmallCNN
from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import Hparams


def build_backbone(channels: int, hparams: Hparams, side: int | None = None) -> Backbone:
    """Return the backbone for images of this ``side``; without one, of ``image_size``."""
    name = hparams["backbone"]
    backbone: Backbone
    if name in LAYOUTS:
        if hparams["weights"]:
            raise UserError(f"{name} trains from scratch; weights needs a timm backbone")
        backbone = SmallCNN(name, channels)
    else:
        backbone = _from_timm(channels, side or hparams["image_size"], hparams)
    backbone.map_size = hparams.get("map_size")
    backbone.autocast = hparams["precision"] == "bf16"
    if hparams["freeze_bn"]:
        backbone.freeze_statistics()
    if hparams["freeze_until"]:
        backbone.freeze_until(hparams["freeze_until"])
    if backbone.all_frozen and starts_pretrained(hparams) and not hparams["weights"]:
        backbone.published = norms(backbone).tolist()
    for layer in backbone.modules() if torch.backends.mps.is_available() else ():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):  # some networks permute before one
            layer.register_forward_pre_hook(plain_input)
    return backbone.to(memory_format=torch.channels_last)


def starts_pretrained(hparams: Hparams) -> bool:
    return hparams["pretrained"] and hparams["backbone"] not in LAYOUTS


def _from_timm(channels: int, side: int, hparams: Hparams) -> Backbone:
    import timm.models  # takes seconds

    from dgproto_algo.backbones import resnet, timm_models, traced, vit

    network, origin = timm_models.create(
        hparams["backbone"],
        side,
        hparams["pretrained"],
        hparams["weights"],
        hparams.get("weights_part"),
    )
    backbone: Backbone
    if isinstance(network, timm.models.ResNet):
        backbone = resnet.ResNet(network, channels)
    else:
        plain = type(network).forward_features is timm.models.VisionTransformer.forward_features
        kind = vit.ViT if plain else traced.Traced
        backbone = kind(network, channels, side, hparams.get("class_token", True))
    backbone.origin = origin
    return backbone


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
