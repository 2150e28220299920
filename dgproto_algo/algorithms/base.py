"""What the runner can train, and the base class of algorithms."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dgproto_algo.algorithms.batch import Batch
from dgproto_algo.algorithms.optimizers import build_optimizer
from dgproto_algo.backbones import build_backbone, build_classifier, live_batch_norms, pool
from dgproto_algo.caveats import caveat, ineffective_loss
from dgproto_algo.errors import DivergedError, UserError
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.spec.owners import Defaults
from dgproto_algo.spec.resolve import complete_hparams

Terms = dict[str, Tensor]  # scalar tensors by name
TrainingPass = Callable[[Callable[[Tensor], Tensor]], tuple[Tensor, Tensor]]  # see before_step()


class Trainable(nn.Module):
    """All that the runner asks of a model, besides a :class:`Backbone` among its modules.

    Attributes:
        batch_dependent: whether an image's prediction may depend on the rest of its batch.
        needs_images: whether it works on pixels or inside the backbone, so that the frozen
            stages' output cannot be computed once and for all.
        unlabeled: under ``--task domain_adaptation``, this step's images of each target domain.
    """

    batch_dependent: ClassVar[bool] = False
    needs_images: ClassVar[bool] = True
    input_shape: tuple[int, ...]
    optimizer: torch.optim.Optimizer
    unlabeled: Sequence[Tensor] | None = None

    def prepare(self, num_images: int, num_steps: int) -> None:
        """Receive the run's size before its first step. Register any per-image buffers here.

        Args:
            num_images: the number of training images, which ``Batch.indices`` counts.
            num_steps: the number of steps that the run is to take.
        """

    def before_step(self, step: int, training_pass: TrainingPass) -> None:
        """Act before a step, with access to all training images. DomainBed's loop skips this.

        Make any pass before changing state: if a signal cuts it short, this is called again.

        Args:
            step: the step that is about to be taken, counted from 0.
            training_pass: applies a function to all training images, unaugmented and in evaluation
                mode. It returns the outputs and the labels, on the CPU and in the indices' order.
        """

    def step(self, minibatches: Batch) -> Terms:
        """Take one optimiser step, and return the terms to log without waiting for the device."""
        raise NotImplementedError

    def predict(self, x: Tensor) -> Tensor:
        """Return the logits ``[N, C]`` of normalised images."""
        raise NotImplementedError

    def warn_of_ineffective_losses(self) -> None:
        """Record a caveat for each loss that cannot affect a prediction. Here there is none."""


class Algorithm(Trainable):
    """The base class of training methods: a backbone, a classifier and their optimiser.

    A subclass usually overrides only :meth:`objective`, which computes the loss terms. :meth:`step`
    minimises them, and :meth:`update` wraps that for DomainBed's loop.

    Args:
        input_shape: an image's channels, height and width.
        num_classes: the number of classes, at least 2.
        num_domains: the number of source domains.
        hparams: any hyper-parameters. The defaults fill in the rest.

    Raises:
        UserError: the shape, the number of classes or a hyper-parameter is invalid.

    Attributes:
        featurizer: the backbone, from images to a feature map ``[N, D, H, W]``. D is its
            ``n_outputs``.
        classifier: the module from pooled features ``[N, D]`` to logits.
        optimizer: the optimiser that the hyper-parameters ask for.
        hparams: every hyper-parameter.
        name: the name to register under; by default the class's.
        defaults: the class's hyper-parameters, which add to those of its base classes.
        revision: a number to raise whenever a change moves the results. Tables never pool two.
        needs_images: set it to False if images go straight into the backbone, so that the output of
            frozen stages can be cached. Every subclass starts from True.
        batch_dependent: whether a prediction may depend on the rest of its batch. It is True in a
            subclass that overrides :meth:`predict` or :meth:`head`, unless that sets it.
        needs_domains: whether the method is plain ERM without several source domains.
        extra_channels: how many channels the algorithm adds to an image for the backbone.
        backbone_losses: the keys that weight losses which a frozen backbone leaves without effect.
    """

    name: ClassVar[str] = "Algorithm"
    defaults: ClassVar[Defaults] = ()
    revision: ClassVar[int] = 1
    needs_domains: ClassVar[bool] = False
    extra_channels: ClassVar[int] = 0
    backbone_losses: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """Reset ``name``, ``needs_images`` and ``batch_dependent`` unless a subclass sets them."""
        super().__init_subclass__(**options)
        declared = vars(cls)
        cls.name = declared.get("name", cls.__name__)
        cls.needs_images = declared.get("needs_images", True)
        if "batch_dependent" not in declared and declared.keys() & {"predict", "head"}:
            cls.batch_dependent = True

    @classmethod
    def checked_hparams(cls, hparams: Hparams) -> Hparams:
        """Check the hyper-parameters together before a run starts, and return them.

        Raises:
            UserError: in an override, if values that are each valid do not go together.
        """
        return hparams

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
        self.hparams = complete_hparams(type(self), input_shape, hparams)
        channels = input_shape[0] + self.extra_channels
        self.featurizer = build_backbone(channels, self.hparams, input_shape[-1])
        dropout = self.hparams["resnet_dropout"] if self.featurizer.takes_dropout else 0
        self.dropout = nn.Dropout(dropout)
        self.classifier = self.new_classifier()
        self._updates = 0
        self.build()
        self.optimizer = build_optimizer(self, self.parameter_groups(), self.hparams)

    def build(self) -> None:
        """Add the algorithm's own modules. The backbone and classifier exist; no optimiser yet."""

    def warn_of_ineffective_losses(self) -> None:
        """Record a caveat for each of ``backbone_losses`` in use, if the backbone is all frozen."""
        for weight in self.backbone_losses:
            if self.featurizer.all_frozen and self.hparams[weight]:
                caveat(ineffective_loss(weight))

    def new_classifier(self) -> nn.Module:
        """Return a fresh classifier of pooled features: linear, unless ``nonlinear_classifier``."""
        nonlinear = self.hparams["nonlinear_classifier"]
        return build_classifier(self.featurizer.n_outputs, self.num_classes, nonlinear)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's parameter groups: by default one, of all trainable parameters."""
        return [{"params": [p for p in self.parameters() if p.requires_grad]}]

    def features(self, x: Tensor) -> Tensor:
        """Return the features ``[N, D]`` of images: the backbone's map, pooled, after dropout."""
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
        """Return the logits ``[N, C]`` of normalised images: :meth:`head` of the backbone's map."""
        return self.head(self.featurizer(x))

    def forward(self, x: Tensor) -> Tensor:
        """Return :meth:`predict`'s logits."""
        return self.predict(x)

    def objective(self, minibatches: Batch) -> Terms:
        """Compute the loss terms of one training step. Subclasses implement this.

        Args:
            minibatches: an ``(images, labels)`` pair for each source domain.

        Returns:
            Scalar tensors by name. All are logged, and the one named ``loss`` is minimised.
        """
        raise UserError(f"{self.name} has no loss; give it an objective(), or derive it from ERM")

    def step(self, minibatches: Batch) -> Terms:
        """Take one optimiser step on :meth:`objective`'s loss. Override it to optimise otherwise.

        Args:
            minibatches: an ``(images, labels)`` pair for each source domain.

        Returns:
            The terms to log, as detached tensors, so that nothing waits for the device.

        Raises:
            UserError: :meth:`objective` returned no dict with a ``loss``.
        """
        self.optimizer.zero_grad()
        terms = self.objective(minibatches)
        if not isinstance(terms, dict) or "loss" not in terms:
            raise UserError(f'{self.name}.objective() must return a dict with a "loss" in it')
        terms["loss"].backward()
        self.optimizer.step()
        return detached(terms)

    def update(
        self, minibatches: Sequence[tuple[Tensor, Tensor]], unlabeled: Any = None
    ) -> dict[str, float]:
        """Take one :meth:`step` for DomainBed's loop, or your own. Our runner never calls this.

        Args:
            minibatches: a :class:`Batch`, or a plain list of ``(images, labels)`` pairs.
            unlabeled: any batches of the target domains, which are kept in ``self.unlabeled``.

        Returns:
            The terms to log, as floats.

        Raises:
            DivergedError: a term is NaN or infinite.
        """
        if not isinstance(minibatches, Batch):
            minibatches = Batch(minibatches, step=self._updates)
        self.unlabeled, self._updates = unlabeled, self._updates + 1
        terms = self.step(minibatches)
        first = next(iter(terms.values()))
        numbers = torch.stack([term.to(first) for term in terms.values()]).tolist()
        values = dict(zip(terms, numbers, strict=True))
        check_finite(values)
        return values


def joined(minibatches: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the images and the labels of all domains as one batch."""
    return torch.cat([x for x, _ in minibatches]), torch.cat([y for _, y in minibatches])


def detached(terms: Terms) -> Terms:
    """Return each term as a tensor without gradient."""
    return {name: torch.as_tensor(term).detach() for name, term in terms.items()}


def check_finite(values: Mapping[str, float], when: str = "") -> None:
    """Raise ``DivergedError``, with the value's name and ``when``, if one is NaN or infinite."""
    for name, value in values.items():
        if not math.isfinite(value):
            raise DivergedError(f"{name} {when}".strip())
