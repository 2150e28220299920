"""Clean the training labels a few times during a run."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from dgproto_algo.algorithm import check_finite
from dgproto_algo.backbones import starts_pretrained
from dgproto_algo.cleaning import Verdict, judge
from dgproto_algo.data.dataset import Indices
from dgproto_algo.data.feed import Feed
from dgproto_algo.data.splits import Splits
from dgproto_algo.hparams import Hparams
from dgproto_algo.results.runfiles import Record
from dgproto_algo.training.evaluation import Evaluator
from dgproto_algo.training.run import backbone_of
from dgproto_algo.training.weights import StepSum, trainable, wearing


def round_steps(hparams: Hparams, steps: int, splits: Splits) -> list[int]:
    """Return the steps before which to clean, evenly spaced from the first.

    Random features must learn first, but for an epoch at most: then they start to memorise.
    """
    rounds, batch = hparams["clean_rounds"], hparams["batch_size"] * len(splits.sources)
    epoch = math.ceil(len(training_images(splits)) / batch)
    first = 0 if starts_pretrained(hparams) else min(epoch, steps // (rounds + 1))
    return sorted({first + index * (steps - first) // rounds for index in range(rounds)})


def training_images(splits: Splits) -> Indices:
    """Return the numbers of the images that a verdict is about, in its order."""
    return np.concatenate([splits.parts[part] for part in splits.of_sources("in")])


def verdict_of(model: Any, evaluator: Evaluator) -> Verdict:
    """Judge the source domains' training labels, as the run sees them, by its features."""
    splits = evaluator.splits
    parts = splits.of_sources("in")
    features = evaluator.features(model, parts)
    check_finite({"the model that judges the labels": features.mean().item()})
    labels = torch.from_numpy(splits.labels[training_images(splits)])
    domains = torch.cat([torch.full((len(splits.parts[part]),), part[0]) for part in parts])
    return judge(features, labels, domains, len(evaluator.images.data.classes))


class Cleaner:
    """Judges every training label anew in each round, by the weights averaged since the last one.

    Attributes:
        rounds: the step, and the numbers of flagged and of relabelled images, of each so far.
        verdict: the latest round's.
    """

    def __init__(
        self, model: Any, feed: Feed, splits: Splits, hparams: Hparams, steps: int
    ) -> None:
        self.model, self.feed, self.splits = model, feed, splits
        unchanging = backbone_of(model).all_frozen
        self.steps = [0] if unchanging else round_steps(hparams, steps, splits)
        self.relabels = hparams["clean_action"] == "relabel"
        self.sum = StepSum(trainable(model))
        self.rounds: list[Record] = []
        self.verdict: Verdict | None = None

    def due(self, step: int) -> bool:
        return step in self.steps[len(self.rounds) :]

    def clean(self, step: int, evaluator: Evaluator) -> Record:
        """Judge first, and only then change any state: a signal may cut the judging short."""
        with wearing(self.model, self.sum.mean(step - 1) if step else {}):
            self.verdict = verdict = verdict_of(self.model, evaluator)
        self.sum.restart(step)
        self._apply(verdict)
        counts = {
            "flagged": verdict.flagged.sum(),
            "relabelled": verdict.sure.sum() * self.relabels,
        }
        self.rounds.append({"step": step} | {name: int(count) for name, count in counts.items()})
        return self.rounds[-1]

    def _apply(self, verdict: Verdict) -> None:
        images, labels = training_images(self.splits), self.splits.labels.copy()
        relabelled = (verdict.sure & self.relabels).numpy()
        labels[images[relabelled]] = verdict.suggested.numpy()[relabelled]
        self.feed.train_on(labels, dropped=images[verdict.flagged.numpy() & ~relabelled])

    def state(self) -> dict[str, Any]:
        verdict = self.verdict and dataclasses.asdict(self.verdict)
        return {"sum": self.sum.state(), "rounds": self.rounds, "verdict": verdict}

    def restore(self, state: dict[str, Any]) -> None:
        self.sum.restore(state["sum"])
        self.rounds = state["rounds"]
        if state["verdict"]:
            self.verdict = Verdict(**{name: t.cpu() for name, t in state["verdict"].items()})
            self._apply(self.verdict)
