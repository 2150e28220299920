"""Fold frozen batch norm into the convolution before it, keeping both trainable.

With fixed statistics, ``norm(conv(x))`` is one convolution whose weight is scaled per output
channel. Scaling the weight at every call is far cheaper than normalising the activations, and
autograd still reaches the weight, the scale and the shift. The state dict does not change.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TINY_SIDE = 4


class FoldedConv2d(nn.Conv2d):
    """A convolution that also applies the batch norm after it."""

    norm: tuple[nn.BatchNorm2d]  # in a tuple, so that the layer is not registered twice

    def forward(self, x: Tensor) -> Tensor:
        (norm,) = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        centre = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        shift = norm.bias - centre * scale
        if self._suits_product(x):
            return torch.addcmul(shift, self._as_product(x), scale).permute(0, 3, 1, 2)
        return self._conv_forward(x, self.weight * scale.view(-1, 1, 1, 1), shift)

    def _suits_product(self, x: Tensor) -> bool:
        """On a tiny map the CPU's convolution spends most of its time rearranging the weights."""
        plain = self.groups == 1 and self.dilation == (1, 1) and self.padding_mode == "zeros"
        tiny = max(x.shape[2:]) <= _TINY_SIDE * self.stride[0]
        return tiny and plain and x.is_cpu and not isinstance(self.padding, str)

    def _as_product(self, x: Tensor) -> Tensor:
        """Return the convolution, without its bias, as ``[N, H, W, D]``."""
        rows, columns = map(int, self.padding)
        x = F.pad(x.permute(0, 2, 3, 1), (0, 0, columns, columns, rows, rows))
        # Unfolding the positions' numbers, not x itself, spares a slow backward pass.
        windows = torch.arange(x.shape[1] * x.shape[2]).view(x.shape[1:3])
        for axis in (0, 1):
            windows = windows.unfold(axis, self.kernel_size[axis], self.stride[axis])
        patches = x.flatten(1, 2).index_select(1, windows.flatten())
        patches = patches.view(len(x), *windows.shape[:2], self.weight[0].numel())
        return F.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1))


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
