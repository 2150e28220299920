"""Clean the training labels a few times during a run."""

import dataclasses
import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from dgproto_algo.algorithms.base import check_finite
from dgproto_algo.backbones import starts_pretrained
from dgproto_algo.backbones.build import own_side, resizing_for
from dgproto_algo.data.dataset import Indices
from dgproto_algo.data.splits import Splits, training_images, with_known_truth
from dgproto_algo.detection import REVISION, Flags, flags_of, infer, report_findings
from dgproto_algo.detection.truth import precision_and_recall
from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import (
    FLAG,
    TEXT,
    Hparam,
    Hparams,
    integer,
    one_of,
    optional,
    unless,
    when_all_frozen,
)
from dgproto_algo.spec.recipes import FROZEN
from dgproto_algo.spec.registry import register_callback
from dgproto_algo.spec.resolve import resolve
from dgproto_algo.store.folder import Record
from dgproto_algo.store.tensors import save_tensors
from dgproto_algo.training.callbacks.base import Callback
from dgproto_algo.training.evaluation import feature_extractor
from dgproto_algo.training.features import initial_backbone, pooled_features
from dgproto_algo.training.preparation import Run, backbone_of
from dgproto_algo.training.weights import StepSum, trainable, using_weights

Evidence = tuple[torch.Tensor, torch.Tensor | None]  # features, and any zero-shot classifier

MIN_DOMAIN_SHARE = 0.2
_UNLESS_ON = unless("clean_labels", True)
_ROUND_TEXT = "step {step:>5}  cleaning flagged {flagged} labels, and replaced {relabelled} of them"


def _when_other_backbone(hparams: Hparams) -> str:
    """Return why ``clean_rounds`` has no effect if ``clean_backbone`` is set, or else ``""``."""
    return "clean_backbone checks once" if hparams.get("clean_backbone") else ""


def round_steps(hparams: Hparams, steps: int, splits: Splits) -> list[int]:
    """Return the steps before which to clean the labels, evenly spaced over the run.

    A pretrained backbone starts at step 0. A random one must learn first, but for an epoch at most:
    then it starts to memorise.
    """
    rounds, batch = hparams["clean_rounds"], hparams["batch_size"] * len(splits.sources)
    epoch = math.ceil(len(training_images(splits)) / batch)
    first = 0 if starts_pretrained(hparams) else min(epoch, steps // (rounds + 1))
    return sorted({first + index * (steps - first) // rounds for index in range(rounds)})


def flag_training_labels(
    run: Run, features: torch.Tensor, names: torch.Tensor | None = None
) -> Flags:
    """Run the wrong-label detector on the training labels, print its findings, return its flags.

    ``names`` is a zero-shot classifier for the features. A label from ``--fixes`` is never flagged.
    """
    check_finite({"the model that checks the labels": features.mean().item()})
    splits, data = run.splits, run.data
    images = training_images(splits)
    groups = None if data.groups is None else torch.from_numpy(data.groups[images])
    domains = torch.from_numpy(data.envs[images])
    labels = torch.from_numpy(splits.labels[images])
    copies = None if data.originals is None else torch.from_numpy(data.originals[images])
    outside = None if names is None else features @ names.T
    among = {"sites": domains, "groups": groups, "copies": copies}
    posterior = infer(features, labels, len(data.classes), **among, outside=outside)
    report_findings(posterior, data.classes, data.domains)
    return flags_of(posterior, labels, torch.from_numpy(data.is_fixed[images]))


def best_of_each_domain(scores: NDArray[Any], domains: Indices) -> NDArray[np.bool_]:
    """Mark the fifth of each domain's images whose labels are likeliest to be right.

    These are never dropped: a domain fills its part of every batch, however few images it keeps.
    """
    by_domain = pd.Series(scores).groupby(domains)
    least = np.ceil(MIN_DOMAIN_SHARE * by_domain.transform("size"))
    return (by_domain.rank(method="first") <= least).to_numpy()


def against_truth(run: Run, flags: Flags) -> Record:
    """Return the flags' precision, recall and F1 on the training images with a known true label."""
    images = training_images(run.splits)
    known = np.isin(images, with_known_truth(images, run.data))
    wrong = (run.splits.labels[images] != run.data.truth[images])[known]
    return precision_and_recall(flags.flagged.numpy()[known], wrong)


def record_cleaning(run: Run, flags: Flags, rounds: list[Record], summary: Record) -> None:
    """Save the flags; put the rounds and any precision and recall in ``summary["cleaning"]``."""
    save_tensors(run.folder, run.folder.label_flags, vars(flags))
    summary["cleaning"] = {"rounds": rounds, **against_truth(run, flags)}


@register_callback
class Cleaner(Callback):
    """Drops or relabels the training images whose labels look wrong, in a few rounds.

    Each round checks every label anew, by the weights averaged since the last round.

    Attributes:
        rounds: for each round so far, its step and its numbers of flagged and of relabelled images.
        flags: the detector's flags of the latest round.
    """

    switch = "clean_labels"
    revision = REVISION
    defaults = (
        Hparam("clean_labels", False, FLAG,
               "Find wrong training labels, and stop training on them."),
        Hparam("clean_rounds", 4, integer(1, 10**6),
               "How often labels are checked, evenly over the run; once on a frozen backbone.",
               idle=lambda hp: _UNLESS_ON(hp) or when_all_frozen(hp) or _when_other_backbone(hp)),
        Hparam("clean_backbone", None, optional(TEXT),
               "Check the labels once, by this frozen backbone and not by the run's. It sees "
               "224 px; a SigLIP or a CLIP has its own size and resizing.",
               idle=_UNLESS_ON),
        Hparam("clean_action", "drop", one_of("drop", "relabel"),
               "`relabel` keeps a flagged image under its suggested label, if that is 90% sure.",
               idle=_UNLESS_ON),
    )  # fmt: skip

    @classmethod
    def revisions(cls) -> dict[str, list[int]]:
        """Return the detector's revision, under the key that runs store it by."""
        return {"judge": [cls.revision]}

    def on_start(self) -> None:
        """Plan the cleaning steps: step 0 alone if frozen features check the labels."""
        self.run = self.trainer.run
        self.steps = round_steps(self.hparams, self.trainer.steps, self.run.splits)
        if backbone_of(self.model).all_frozen or self.hparams["clean_backbone"]:
            self.steps = [0]
        self.relabels = self.hparams["clean_action"] == "relabel"
        self.sum = StepSum(trainable(self.model))
        self.rounds: list[Record] = []
        self.flags: Flags | None = None

    def before_step(self, step: int) -> None:
        """If a round is due, flag the wrong labels, drop or relabel them, and print the counts."""
        if step not in self.steps[len(self.rounds) :]:
            return
        if self.hparams["clean_backbone"]:
            features, names = self._clean_backbone_features()
        else:
            features, names = self._model_features(step)
        flags = flag_training_labels(self.run, features, names)
        self._apply_flags(flags)  # no state changes before this: a signal may cut detection short
        self.sum.restart(step)
        flagged, relabelled = int(flags.flagged.sum()), int((flags.sure & self.relabels).sum())
        self.rounds.append({"step": step, "flagged": flagged, "relabelled": relabelled})
        self.trainer.print(_ROUND_TEXT.format(**self.rounds[-1]))

    def _model_features(self, step: int) -> Evidence:
        """Return the training images' features under the weights averaged since the last round.

        The second value is the zero-shot classifier, if the backbone is wholly frozen and has one.
        """
        parts, extract = self.run.splits.of_sources("in"), feature_extractor(self.model)
        with using_weights(self.model, self.sum.mean(step - 1) if step else {}):
            features = self.trainer.evaluator.apply(extract, self.model, parts)
        if not (backbone := backbone_of(self.model)).all_frozen:
            return features, None  # features that train would bend the names to the labels
        return features, backbone.zero_shot(self.run.data.classes, self.hparams)

    def _clean_backbone_features(self) -> Evidence:
        """Return the training images' features by ``clean_backbone``, and any zero-shot weights."""
        run, name = self.run, self.hparams["clean_backbone"]
        if run.data.decoded_anew is None:
            raise UserError(f"clean_backbone is for image files; {run.spec.dataset} is generated")
        side, resizing = own_side(name), resizing_for(name)
        chosen = {"backbone": name, "image_size": side, "precision": run.hparams["precision"]}
        hparams = resolve("ERM", "Folders", FROZEN | chosen)
        spec = dataclasses.replace(run.spec, hparams=hparams)
        pixels = run.data.decoded_anew(side=side, resizing=resizing)
        data = dataclasses.replace(run.data, pixels=pixels, resizing=resizing)
        backbone = initial_backbone(spec, data, self.trainer.device)
        features = pooled_features(backbone, spec, data, training_images(run.splits))
        descriptions = {"class_names": run.hparams.get("class_names")}
        return features, backbone.zero_shot(data.classes, hparams | descriptions)

    def in_step(self) -> None:
        """Add the present weights to the running sum."""
        self.sum.add()

    def on_end(self, summary: Record) -> None:
        """Save the latest flags, and add the ``cleaning`` entry to the summary."""
        if self.flags:
            record_cleaning(self.run, self.flags, self.rounds, summary)

    def _apply_flags(self, flags: Flags) -> None:
        """Store the flags, and have the feed drop the flagged images, or relabel the sure ones."""
        self.flags, splits = flags, self.run.splits
        images, labels = training_images(splits), splits.labels.copy()
        relabelled = (flags.sure & self.relabels).numpy()
        labels[images[relabelled]] = flags.suggested.numpy()[relabelled]
        is_dropped = flags.flagged.numpy() & ~relabelled
        is_dropped &= ~best_of_each_domain(flags.score.numpy(), self.run.data.envs[images])
        self.trainer.feed.train_on(labels, dropped=images[is_dropped])

    def state_dict(self) -> dict[str, Any]:
        """Return the running sum of weights, the rounds so far and the latest flags."""
        flags = self.flags and dataclasses.asdict(self.flags)
        return {"sum": self.sum.state(), "rounds": self.rounds, "verdict": flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the sum of weights and the rounds, and apply the saved flags to the feed."""
        self.sum.restore(state["sum"])
        self.rounds = state["rounds"]
        if state["verdict"]:
            self._apply_flags(Flags(**{name: t.cpu() for name, t in state["verdict"].items()}))
