"""The base class of our algorithms."""

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dgproto_algo.backbones import build_backbone, build_classifier, live_batch_norms, pool
from dgproto_algo.catalog import ALGORITHMS, check_algorithm
from dgproto_algo.caveats import caveat, idle_loss
from dgproto_algo.errors import DivergedError, UserError
from dgproto_algo.hparams import complete

Minibatches = Sequence[tuple[Tensor, Tensor]]  # one (images, labels) pair for each source domain
Terms = dict[str, Tensor]  # scalar tensors by name


class Algorithm(nn.Module):
    """A backbone and a classifier, trained in three layers.

    :meth:`objective` computes the loss terms. :meth:`step` optimises and returns them as tensors,
    without waiting for the device. :meth:`update`, DomainBed's method, returns them as floats.
    ``hparams`` may be partial: the defaults fill in the rest.

    Attributes:
        revision: raise it whenever a change moves the results. Tables never pool two.
        batch_dependent: whether an image's prediction depends on the rest of its batch.
        extra_channels: how many channels the algorithm adds to an image for the backbone.
        needs_images: whether it works on pixels or inside the backbone, so that the frozen
            stages' output cannot be computed once and for all.
        backbone_losses: the weights of the losses that reach a prediction only by the backbone.
    """

    name: ClassVar[str]
    revision: ClassVar[int] = 1
    batch_dependent: ClassVar[bool] = False
    extra_channels: ClassVar[int] = 0
    needs_images: ClassVar[bool] = False
    backbone_losses: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        num_domains: int,
        hparams: Mapping[str, Any],
    ) -> None:
        # Not super(): in a checkout DomainBed's Algorithm comes next, and takes other arguments.
        nn.Module.__init__(self)
        if len(input_shape) != 3:
            raise UserError(f"input_shape must be (channels, height, width), got {input_shape}")
        if num_classes < 2:
            raise UserError(f"{self.name} needs at least 2 classes, got {num_classes}")
        self.input_shape = tuple(input_shape)
        self.num_classes = num_classes
        self.num_domains = num_domains
        self.hparams = complete(self.name, input_shape, hparams)
        channels = input_shape[0] + self.extra_channels
        self.featurizer = build_backbone(channels, self.hparams, input_shape[-1])
        self.dropout = nn.Dropout(self.hparams["resnet_dropout"] * self.featurizer.takes_dropout)
        self.classifier = self.new_classifier()
        self.build()
        self.optimizer = torch.optim.Adam(
            self.parameter_groups(),
            lr=self.hparams["lr"],
            weight_decay=self.hparams["weight_decay"],
            fused=True,
        )

    def build(self) -> None:
        """Add the algorithm's own modules, before the optimiser is made."""

    def warn_of_idle_losses(self) -> None:
        for weight in self.backbone_losses:
            if self.featurizer.all_frozen and self.hparams[weight]:
                caveat(idle_loss(weight))

    def new_classifier(self) -> nn.Module:
        nonlinear = self.hparams["nonlinear_classifier"]
        return build_classifier(self.featurizer.n_outputs, self.num_classes, nonlinear)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]

    def features(self, x: Tensor) -> Tensor:
        """Return what the classifier takes, ``[N, D]``: the pooled feature map, after dropout."""
        return self.dropout(pool(self.featurizer(x)))

    def features_of_each(self, batches: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return each batch's features: in one pass, unless batch norm would mix the batches."""
        if live_batch_norms(self.featurizer):
            return [self.features(x) for x in batches]
        return self.features(torch.cat(list(batches))).split([len(x) for x in batches])

    def head(self, z: Tensor) -> Tensor:
        """Return the logits ``[N, C]`` of a feature map: pooling, dropout and the classifier."""
        return self.classifier(self.dropout(pool(z)))

    def predict(self, x: Tensor) -> Tensor:
        """Return the logits ``[N, C]`` of normalised images."""
        return self.head(self.featurizer(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.predict(x)

    def objective(self, minibatches: Minibatches) -> Terms:
        """Return the terms to log. The one named ``loss`` is minimised."""
        raise NotImplementedError

    def step(self, minibatches: Minibatches) -> Terms:
        self.optimizer.zero_grad()
        terms = self.objective(minibatches)
        terms["loss"].backward()
        self.optimizer.step()
        return detached(terms)

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, float]:
        """Take one step. None of our algorithms uses DomainBed's ``unlabeled`` target images."""
        terms = self.step(minibatches)
        values = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))
        check_finite(values)
        return values


def algorithm_class(name: str) -> type[Algorithm]:
    check_algorithm(name)
    return getattr(import_module(ALGORITHMS[name]), name)


def joined(minibatches: Minibatches) -> tuple[Tensor, Tensor]:
    """Return the images and the labels of all domains as one batch."""
    return torch.cat([x for x, _ in minibatches]), torch.cat([y for _, y in minibatches])


def detached(terms: Terms) -> Terms:
    return {name: term.detach() for name, term in terms.items()}


def check_finite(values: Mapping[str, float], when: str = "") -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise DivergedError(f"{name} {when}".strip())
