"""Clean the training labels a few times during a run."""

import dataclasses
import math
from typing import Any, Self

from dgproto_algo.backbones import starts_pretrained
from dgproto_algo.data.feed import Feed
from dgproto_algo.data.splits import Splits, training_images
from dgproto_algo.detection import REVISION, Flags
from dgproto_algo.hparams.spec import FLAG, Hparam, Hparams, integer, one_of
from dgproto_algo.spec.registry import register_callback
from dgproto_algo.store.folder import Record
from dgproto_algo.store.tensors import save_tensors
from dgproto_algo.training.callbacks.base import Callback
from dgproto_algo.training.evaluation import Evaluator
from dgproto_algo.training.loop import Trainer
from dgproto_algo.training.preparation import backbone_of
from dgproto_algo.training.weights import StepSum, trainable, using_weights
from dgproto_algo.workflows.suspects import detection, verdict_of

_ROUND_TEXT = "step {step:>5}  cleaning flagged {flagged} labels, and replaced {relabelled} of them"


def round_steps(hparams: Hparams, steps: int, splits: Splits) -> list[int]:
    """Return the steps before which to clean, evenly spaced from the first.

    Random features must learn first, but for an epoch at most: then they start to memorise.
    """
    rounds, batch = hparams["clean_rounds"], hparams["batch_size"] * len(splits.sources)
    epoch = math.ceil(len(training_images(splits)) / batch)
    first = 0 if starts_pretrained(hparams) else min(epoch, steps // (rounds + 1))
    return sorted({first + index * (steps - first) // rounds for index in range(rounds)})


@register_callback
class Cleaner(Callback):
    """Judges every training label anew in each round, by the weights averaged since the last one.

    Attributes:
        rounds: the step, and the numbers of flagged and of relabelled images, of each so far.
        verdict: the latest round's.
    """

    switch = "clean_labels"
    revision = REVISION
    defaults = (
        Hparam("clean_labels", False, FLAG,
               "Find wrong training labels, and stop training on them."),
        Hparam("clean_rounds", 4, integer(1, 10**6),
               "How often labels are judged, evenly over the run. A frozen backbone judges once."),
        Hparam("clean_action", "drop", one_of("drop", "relabel"),
               "`relabel` keeps a flagged image under its suggested label, if that is 90% sure."),
    )  # fmt: skip

    def __init__(
        self, model: Any, feed: Feed, splits: Splits, hparams: Hparams, steps: int
    ) -> None:
        super().__init__(model, hparams)
        self.feed, self.splits = feed, splits
        unchanging = backbone_of(model).all_frozen
        self.steps = [0] if unchanging else round_steps(hparams, steps, splits)
        self.relabels = hparams["clean_action"] == "relabel"
        self.sum = StepSum(trainable(model))
        self.rounds: list[Record] = []
        self.verdict: Flags | None = None

    @classmethod
    def for_trainer(cls, trainer: Trainer) -> Self:
        run = trainer.run
        return cls(trainer.algorithm, trainer.feed, run.splits, run.hparams, trainer.steps)

    @classmethod
    def checked_hparams(cls, hparams: Hparams) -> Hparams:
        """Put keys without an effect at their defaults, so that equal runs share a row."""
        idle = [] if hparams["clean_labels"] else ["clean_rounds", "clean_action"]
        idle += ["clean_rounds"] * (hparams["freeze_until"] == "all")
        return hparams | {h.name: h.default for h in cls.defaults if h.name in idle}

    @classmethod
    def revisions(cls) -> dict[str, list[int]]:
        return {"judge": [cls.revision]}

    def before_step(self, step: int) -> None:
        if self.due(step):
            self.trainer.print(_ROUND_TEXT.format(**self.clean(step, self.trainer.evaluator)))

    def in_step(self) -> None:
        self.sum.add()

    def on_end(self, summary: Record) -> None:
        if self.verdict:
            run = self.trainer.run
            save_tensors(run.folder, run.folder.verdict, vars(self.verdict))
            summary["cleaning"] = {"rounds": self.rounds, **detection(run, self.verdict)}

    def due(self, step: int) -> bool:
        return step in self.steps[len(self.rounds) :]

    def clean(self, step: int, evaluator: Evaluator) -> Record:
        """Judge first, and only then change any state: a signal may cut the judging short."""
        with using_weights(self.model, self.sum.mean(step - 1) if step else {}):
            self.verdict = verdict = verdict_of(self.model, evaluator)
        self.sum.restart(step)
        self._apply(verdict)
        counts = {
            "flagged": verdict.flagged.sum(),
            "relabelled": verdict.sure.sum() * self.relabels,
        }
        self.rounds.append({"step": step} | {name: int(count) for name, count in counts.items()})
        return self.rounds[-1]

    def _apply(self, verdict: Flags) -> None:
        images, labels = training_images(self.splits), self.splits.labels.copy()
        relabelled = (verdict.sure & self.relabels).numpy()
        labels[images[relabelled]] = verdict.suggested.numpy()[relabelled]
        self.feed.train_on(labels, dropped=images[verdict.flagged.numpy() & ~relabelled])

    def state_dict(self) -> dict[str, Any]:
        verdict = self.verdict and dataclasses.asdict(self.verdict)
        return {"sum": self.sum.state(), "rounds": self.rounds, "verdict": verdict}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sum.restore(state["sum"])
        self.rounds = state["rounds"]
        if state["verdict"]:
            self.verdict = Flags(**{name: t.cpu() for name, t in state["verdict"].items()})
            self._apply(self.verdict)
