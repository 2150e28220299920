"""Fold frozen batch norm into the convolution before it, keeping both trainable.

With fixed statistics, ``norm(conv(x))`` is one convolution whose weight is scaled per output
channel. Scaling the weight at every call is far cheaper than normalising the activations, and
autograd still reaches the weight, the scale and the shift. The state dict does not change.
"""

from collections.abc import Iterator

from torch import Tensor, nn


class FoldedConv2d(nn.Conv2d):
    """A convolution that also applies the batch norm after it."""

    norm: tuple[nn.BatchNorm2d]  # in a tuple, so that the layer is not registered twice

    def forward(self, x: Tensor) -> Tensor:
        (norm,) = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        centre = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        weight = self.weight * scale.view(-1, 1, 1, 1)
        return self._conv_forward(x, weight, norm.bias - centre * scale)


class FoldedBatchNorm2d(nn.BatchNorm2d):
    """Holds the parameters and statistics that a :class:`FoldedConv2d` applies."""

    def forward(self, x: Tensor) -> Tensor:
        return x


def fold_batch_norms(resnet: nn.Module) -> None:
    """Fold, in place, each plain batch norm of a timm ResNet that follows a convolution."""
    for conv, norm in list(_neighbours(resnet)):
        if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.affine:
            vars(conv)["norm"] = (norm,)
            conv.__class__ = FoldedConv2d
            norm.__class__ = FoldedBatchNorm2d


def _neighbours(resnet: nn.Module) -> Iterator[tuple[nn.Module | None, nn.Module | None]]:
    """Yield pairs of layers of which the second takes the first's output and nothing else does."""
    for module in resnet.modules():
        if isinstance(module, nn.Sequential):
            layers = list(module)
            yield from zip(layers, layers[1:], strict=False)  # noqa: RUF007
        elif type(module).__module__ == "timm.models.resnet":  # others wire conv1 and bn1 freely
            for index in (1, 2, 3):
                yield getattr(module, f"conv{index}", None), getattr(module, f"bn{index}", None)
