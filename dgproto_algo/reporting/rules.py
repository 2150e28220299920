"""The selection rules, each of which chooses one checkpoint of a run by a validation accuracy.

They are those of Gulrajani and Lopez-Paz, "In Search of Lost Domain Generalization" (2021).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.reading import Accuracies, FinishedRun

SELECTIONS = {
    "iid": "training-domain validation set",
    "leave_one_out": "leave-one-domain-out cross-validation",
    "oracle": "test-domain validation set (oracle)",
    "swad": "SWAD",
    "eoa": "moving average (EoA)",
    "last": "last step",
}

Curve = NDArray[np.float64]


@dataclass(frozen=True)
class Result:
    """A selected model's accuracies, and the runs behind them."""

    accuracies: Accuracies
    runs: tuple[FinishedRun, ...]

    @property
    def validation_accuracy(self) -> float:
        """The accuracy, plain or balanced, by which hyper-parameters are chosen."""
        is_balanced = ("select_by", "balanced") in self.runs[0].setting.shared
        plain = self.accuracies.get("val", 0.0)  # a fitted head may have set nothing aside
        return self.accuracies.get("val_balanced" if is_balanced else "val", plain)


class Rule:
    """A rule that selects the step with the highest validation accuracy, the earliest of equals."""

    has_clean_labels = False  # even with noisy_val

    def validation(self, run: FinishedRun) -> Curve:
        """Return the validation accuracy at each step, or NaN where it cannot be selected."""
        raise NotImplementedError

    def result(self, run: FinishedRun) -> Result | None:
        """Return the validation and OOD accuracy at the best step, or None if all are NaN."""
        test = run.curves["in"][:, run.held_out].mean(axis=1)
        val = np.where(np.isnan(test), np.nan, self.validation(run))
        if np.isnan(val).all():
            return None
        best = np.nanargmax(val)
        return Result({"val": float(val[best]), "ood": float(test[best])}, (run,))


class TrainingDomains(Rule):
    """Validate on the ``out`` splits of the domains that are trained on."""

    def validation(self, run: FinishedRun) -> Curve:
        """Return the mean validation accuracy of the source domains at each checkpoint."""
        return run.curves["out"][:, _source_domains(run)].mean(axis=1)


class LastStep(TrainingDomains):
    """Validate on the training domains, at the last step alone."""

    def validation(self, run: FinishedRun) -> Curve:
        """Return the source validation accuracy of the last checkpoint only, so that it wins."""
        return _last_only(super().validation(run))


class Oracle(Rule):
    """Validate on the held-out domain's ``out`` split, once for each run: at its last step."""

    has_clean_labels = True

    def validation(self, run: FinishedRun) -> Curve:
        """Return the accuracy on the held-out ``out`` splits, of the last checkpoint only."""
        return _last_only(run.curves["out"][:, run.held_out].mean(axis=1))

    def result(self, run: FinishedRun) -> Result | None:
        """Return the last step's result, with any further tests that our runner gave it."""
        found = super().result(run)
        last = {k: x for k, x in run.selections.get("last", {}).items() if not k.startswith("val")}
        return found and Result(last | found.accuracies, found.runs)


class LeaveOneOut(Rule):
    """Validate on each source domain in turn, with the run that holds it out as well."""

    def __init__(self, runs: list[FinishedRun]) -> None:
        pairs = [run for run in runs if self.is_pair(run)]
        self.pairs = group_by(pairs, lambda r: (r.trial, r.spec.hparams_seed, r.tuned, r.held_out))
        self.has_clean_labels = not all("noisy_in" in run.curves for run in pairs)

    @staticmethod
    def is_pair(run: FinishedRun) -> bool:
        """Return whether the run holds out two domains, and was scored at every checkpoint."""
        return len(run.held_out) == 2 and run.has_every_checkpoint

    def pair_runs(self, run: FinishedRun, source: int) -> list[FinishedRun]:
        """Return the runs like this one that also hold out the domain ``source``."""
        held_out = tuple(sorted([source, *run.held_out]))
        return self.pairs.get((run.trial, run.spec.hparams_seed, run.tuned, held_out), [])

    def validation(self, run: FinishedRun) -> Curve:
        """Return each checkpoint's mean accuracy on the sources, from runs that held each out."""
        split = "in" if self.has_clean_labels else "noisy_in"

        def curve(pair: FinishedRun, source: int) -> list[float]:
            by_step = dict(zip(pair.steps, pair.curves[split][:, source], strict=True))
            return [by_step.get(step, np.nan) for step in run.steps]

        by_source = []
        for source in _source_domains(run):
            seeds = group_by(self.pair_runs(run, source), lambda pair: pair.spec.seed).values()
            by_seed = [np.mean([curve(pair, source) for pair in same], axis=0) for same in seeds]
            by_source.append(np.mean(by_seed, axis=0))
        return np.mean(by_source, axis=0)

    def result(self, run: FinishedRun) -> Result | None:
        """Return the chosen checkpoint's accuracies, or None if a needed run is missing."""
        by_source = [self.pair_runs(run, source) for source in _source_domains(run)]
        if not (run.has_every_checkpoint and all(by_source)):
            return None
        found = super().result(run)
        pairs = [pair for of_source in by_source for pair in of_source]
        return found and Result(found.accuracies, (run, *pairs))


def _source_domains(run: FinishedRun) -> list[int]:
    """Return the indices of the domains that the run trained on."""
    return [env for env in range(len(run.setting.domains)) if env not in run.held_out]


def _last_only(curve: Curve) -> Curve:
    """Return the curve with NaN at every step but the last."""
    return np.append(np.full(len(curve) - 1, np.nan), curve[-1])
