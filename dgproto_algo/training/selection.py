"""The models that a run keeps beside its last one. All are chosen on source validation alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dgproto_algo.backbones import live_batch_norms
from dgproto_algo.caveats import NO_AVERAGE, NO_VALLEY, caveat
from dgproto_algo.hparams import Hparams
from dgproto_algo.training.swad import LossValley
from dgproto_algo.training.weights import (
    Segment,
    StepSum,
    Weights,
    merged,
    segment_from,
    segment_state,
    snapshot,
    trainable,
    wearing,
)

REFRESH_BATCHES = 100


@dataclass(frozen=True)
class Choice:
    """Weights to put over the last model's, and what the summary says of them."""

    weights: Weights
    facts: dict[str, Any]


@dataclass
class Best:
    """The weights with the highest validation accuracy so far. Ties go to the earliest."""

    accuracy: float = -1.0
    step: int = -1
    weights: Weights = field(default_factory=dict)

    def offer(self, accuracy: float, step: int, model: nn.Module) -> None:
        if accuracy > self.accuracy:
            self.weights = {}  # free the old copy first
            self.accuracy, self.step, self.weights = accuracy, step, snapshot(model)


class Swad:
    def __init__(self, model: nn.Module, hparams: Hparams) -> None:
        self.sum = StepSum(trainable(model))
        self.valley = LossValley(
            hparams["n_converge"], hparams["n_tolerance"], hparams["tolerance_ratio"]
        )

    def at_checkpoint(self, step: int, val_loss: float) -> None:
        if not self.valley.ended:
            self.valley.add(self.sum.close(step), val_loss)

    def choice(self) -> Choice:
        valley, segment = self.valley, self.valley.result()
        if valley.threshold is None:
            caveat(NO_VALLEY, f", steps {segment.first} to {segment.last}")
        facts = {
            "steps": [segment.first, segment.last],
            "converged": valley.threshold is not None,
            "converged_step": valley.converged_step,
            "threshold": valley.threshold,
            "valley_ended": valley.ended,
        }
        return Choice(segment.mean, facts)

    def state(self) -> dict[str, Any]:
        return {"sum": self.sum.state(), "valley": self.valley.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.sum.restore(state["sum"])
        self.valley = LossValley.from_state(state["valley"])


class MovingAverage:
    """EoA's simple moving average (Arpit et al., 2021), selected on its own validation accuracy.

    Batch-norm statistics that are not frozen are averaged with the weights.
    """

    def __init__(self, model: nn.Module, hparams: Hparams) -> None:
        self.start: int = hparams["eoa_start"]
        live = live_batch_norms(model)
        statistics = {
            f"{prefix}.{name}": buffer
            for prefix, layer in model.named_modules()
            if layer in live
            for name, buffer in layer.named_buffers()
            if buffer.is_floating_point()
        }
        self.sum = StepSum(trainable(model) | statistics)
        self.total: Segment | None = None
        self.best = Best()

    def before_step(self, step: int) -> None:
        if step == self.start:
            self.sum.restart(step)

    def at_checkpoint(
        self, step: int, model: nn.Module, validate: Callable[[], float]
    ) -> float | None:
        """Return the average's accuracy. Calling this again for the same step changes nothing."""
        if step < self.start:
            return None
        if self.sum.first <= step:
            self.total = merged(self.total, self.sum.close(step))
        assert self.total is not None
        with wearing(model, self.total.mean):
            accuracy = validate()
            self.best.offer(accuracy, step, model)
        return accuracy

    def choice(self, last_step: int) -> Choice:
        if self.total is None:
            caveat(NO_AVERAGE, f"; eoa_start is {self.start}")
            return Choice({}, {"steps": [last_step, last_step], "started": False})
        return Choice(self.best.weights, {"steps": [self.start, self.best.step], "started": True})

    def state(self) -> dict[str, Any]:
        total = segment_state(self.total)
        return {"sum": self.sum.state(), "total": total, "best": vars(self.best)}

    def restore(self, state: dict[str, Any]) -> None:
        self.sum.restore(state["sum"])
        self.total, self.best = segment_from(state["total"]), Best(**state["best"])


@torch.no_grad()
def refresh_batch_norm(model: Any, batch: Callable[[int], torch.Tensor], count: int) -> None:
    """Recompute, for averaged weights, the batch-norm statistics that training does not freeze."""
    layers = live_batch_norms(model)
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    model.eval()  # no dropout, and no mixing of styles
    try:
        for layer in layers:
            layer.reset_running_stats()
            layer.train().momentum = None  # a plain mean over the batches
        for index in range(min(count, REFRESH_BATCHES)):
            model.predict(batch(index))
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        model.train()
