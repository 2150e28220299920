"""Give one of DomainBed's algorithm classes our backbones and the runner's ``step()``."""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dgproto_algo.algorithms.base import Terms, Trainable
from dgproto_algo.algorithms.batch import Batch
from dgproto_algo.backbones import Backbone, build_backbone, pool, starts_pretrained
from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import Hparams


class Featurizer(nn.Module):
    """A backbone in the shape that DomainBed's algorithms expect: images to vectors."""

    def __init__(self, backbone: Backbone, hparams: Hparams) -> None:
        super().__init__()
        self.backbone, self.n_outputs = backbone, backbone.n_outputs
        self.dropout = nn.Dropout(hparams["resnet_dropout"] if backbone.takes_dropout else 0)
        self.activation = nn.Identity()  # URM replaces it

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.dropout(pool(self.backbone(x))))


def adapted(theirs: Any) -> type:
    from domainbed import networks

    loaded: dict[int, Backbone] = {}  # Fish builds a network at every step

    def featurizer(input_shape: Sequence[int], hparams: Hparams) -> Featurizer:
        channels, side = input_shape[0], input_shape[-1]
        if not starts_pretrained(hparams):
            return Featurizer(build_backbone(channels, hparams, side), hparams)
        if channels not in loaded:
            loaded[channels] = build_backbone(channels, hparams, side)
        return Featurizer(copy.deepcopy(loaded[channels]), hparams)

    # URM also checks that its featurizer is of one of DomainBed's classes.
    ours: dict[str, Any] = {"Featurizer": featurizer, "ResNet": Featurizer}

    @contextlib.contextmanager
    def our_networks() -> Iterator[None]:
        original = {name: getattr(networks, name) for name in ours}
        vars(networks).update(ours)
        try:
            yield
        except (AssertionError, RuntimeError) as error:
            if "backpack" in str(error):
                raise UserError(
                    f"{theirs.__name__} needs `pip install backpack-for-pytorch`"
                ) from error
            if not torch.cuda.is_available() and re.search("CUDA|NVIDIA", str(error)):
                raise UserError(f"DomainBed's {theirs.__name__} only runs on a GPU") from error
            raise
        finally:
            vars(networks).update(original)

    class Adapted(theirs, Trainable):
        code_of = theirs  # which identifies its runs
        resumable = False  # its state lies in attributes that we cannot know
        batch_dependent = True  # for all we know

        def __init__(self, *arguments: Any) -> None:
            with our_networks():
                super().__init__(*arguments)
            self.input_shape = tuple(arguments[0])

        def step(self, minibatches: Batch) -> Terms:
            with our_networks():
                pairs = [(x.contiguous(), y) for x, y in minibatches]
                values = theirs.update(self, pairs, self.unlabeled)
            return {name: torch.tensor(float(value)) for name, value in (values or {}).items()}

    return Adapted
