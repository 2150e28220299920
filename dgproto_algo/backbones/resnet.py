"""timm's ResNets, from their published weights or a local file."""

from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models.resnet import ResNet as TimmResNet
from torch import nn

from dgproto_algo.backbones.base import Backbone
from dgproto_algo.backbones.folding import fold_batch_norms
from dgproto_algo.backbones.small_cnn import LAYOUTS
from dgproto_algo.errors import UserError, some, unknown


class ResNet(Backbone):
    def __init__(self, name: str, channels: int, pretrained: bool, weights: str | None) -> None:
        super().__init__()
        name = _full_name(name)
        self.network: Any = _create(name, download=pretrained and not weights)
        if TimmResNet not in type(self.network).__mro__:
            raise UserError(f"backbone {name} is not one of timm's ResNets")
        if weights:
            _load_file(self.network, name, Path(weights).expanduser())
            self.origin = f"{name.partition('.')[0]}, weights from {weights}"
        else:
            self.origin = f"{name}, {'pretrained' if pretrained else 'random initial'} weights"
        self.widths = tuple(stage["num_chs"] for stage in self.network.feature_info)
        self.mean = tuple(self.network.pretrained_cfg["mean"])
        self.std = tuple(self.network.pretrained_cfg["std"])
        if channels != 3:
            self._repeat_input_filters(channels)

    def stages(self) -> dict[str, list[nn.Module]]:
        net = self.network
        stem = [net.conv1, net.bn1, net.act1, net.maxpool]
        if type(net.act1) is nn.ReLU and type(net.maxpool) is nn.MaxPool2d:
            stem[2:] = net.maxpool, net.act1  # the same function, with a quarter of the ReLU's work
        return {"stem": stem} | {f"layer{i}": [getattr(net, f"layer{i}")] for i in (1, 2, 3, 4)}

    def freeze_statistics(self) -> None:
        super().freeze_statistics()
        fold_batch_norms(self.network)

    def _repeat_input_filters(self, channels: int) -> None:
        """Give input channel i the filters of colour i mod 3, as DomainBed does."""
        first = next(layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d))
        first.weight = nn.Parameter(first.weight.detach()[:, [i % 3 for i in range(channels)]])
        first.in_channels = channels


def _full_name(name: str) -> str:
    """Return ``architecture.tag``, so that a run always says which weights it means."""
    architecture, _, tag = name.partition(".")
    tagged = timm.list_pretrained(f"{architecture}.*") if timm.is_model(architecture) else []
    if not timm.is_model(architecture) or (tag and name not in tagged):
        known = tagged or timm.list_models(module="resnet", pretrained=True)
        error = unknown("backbone", name, [*known, *LAYOUTS])
        raise error if len(str(error)) < 300 else UserError(f"unknown backbone {name!r}")
    config = timm.get_pretrained_cfg(name)
    return f"{architecture}.{config.tag}" if config and config.tag else name


def _create(name: str, download: bool) -> Any:
    try:
        return timm.create_model(name, pretrained=download, num_classes=0)
    except Exception as error:  # the hub's client raises a different class for each failure
        if not download:
            raise
        raise UserError(
            f"cannot download the weights of {name} ({type(error).__name__}). Fetch "
            f"model.safetensors from https://huggingface.co/timm/{name} on another machine and "
            """pass --hparams '{"weights": "/path/to/model.safetensors"}'"""
        ) from error


def _load_file(network: nn.Module, name: str, path: Path) -> None:
    if not path.is_file():
        raise UserError(f"the weights file {path} does not exist")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        state: Any
        if is_safetensors:
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state)
        state = {key.removeprefix("module."): value for key, value in state.items()}
    except Exception as error:  # whatever an arbitrary file provokes in either reader
        raise UserError(
            f"{path} is not a safetensors file or a PyTorch state dict ({type(error).__name__})"
        ) from error
    state = {key: value for key, value in state.items() if not key.startswith("fc.")}
    expected = network.state_dict()
    misfits = [
        key
        for key in expected | state
        if not key.endswith("num_batches_tracked")
        and getattr(expected.get(key), "shape", 0) != getattr(state.get(key), "shape", 1)
    ]
    if misfits:
        raise UserError(f"{path} does not fit the backbone {name}: see {some(misfits, 3)}")
    network.load_state_dict(state, strict=False)
