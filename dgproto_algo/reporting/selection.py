"""Choose one result for each setting, trial and held-out domain, by each selection rule."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.reporting.edges import Edge, range_edges
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.reading import FinishedRun
from dgproto_algo.reporting.rules import (
    LastStep,
    LeaveOneOut,
    Oracle,
    Result,
    Rule,
    TrainingDomains,
)
from dgproto_algo.spec.rows import Setting

OPTIMISER_KEYS = ("lr", "batch_size", "weight_decay")


@dataclass
class Pick:
    """The best result on validation for one setting, selection, trial and held-out domain.

    Attributes:
        candidates: a result for each set of hyper-parameters, averaged over its seeds.
        edges: the ends of searched ranges at which the result lies.
        ignores_noisy_val: whether clean labels chose it, although the runs have that key.
    """

    setting: Setting
    selection: str
    trial: int
    held_out: tuple[int, ...]
    result: Result
    candidates: list[Result]
    edges: list[Edge]
    ignores_noisy_val: bool

    @property
    def paths(self) -> set[str]:
        """The paths of all runs that took part, whether or not their result was the best."""
        return {run.path for candidate in self.candidates for run in candidate.runs}

    @property
    def slot(self) -> tuple[object, ...]:
        """The setting, selection, trial and held-out domains, which identify the pick."""
        return self.setting, self.selection, self.trial, self.held_out


def by_row(runs: list[FinishedRun]) -> dict[Setting, list[FinishedRun]]:
    """Group the runs by the setting of their table row.

    A run that fixes a key at its default joins the plain runs, unless it is part of a search.
    """
    searched = {run.setting for run in runs if run.spec.hparams_seed}
    return group_by(
        runs, lambda r: r.setting if r.setting in searched else r.setting.without(r.pinned)
    )


def select(runs: list[FinishedRun], tune: Collection[str] = ()) -> list[Pick]:
    """Return the best result for each setting, selection, trial and held-out domain.

    Runs that differ only in the keys of ``tune`` share a setting, and so compete.
    """
    rows = by_row(_with_tuned_keys(runs, tune) if tune else runs)
    picks = [pick for setting, members in rows.items() for pick in _picks(setting, members, tune)]
    paths: dict[str, None] = {}
    for pick in picks:
        first_runs = [candidate.runs[0] for candidate in pick.candidates]
        for same in group_by(first_runs, lambda run: (run.spec.hparams_seed, run.tuned)).values():
            if len(same) > 1:
                paths |= dict.fromkeys(run.path for run in same)
    if paths:
        warn(
            "the same flags gave different hyper-parameters in these runs, so validation "
            f"chooses among them: {some(paths, 3)}"
        )
    # A pick that ignores noisy_val fills a cell only where no run with clean validation does.
    filled = {pick.slot for pick in picks if not pick.ignores_noisy_val}
    return [pick for pick in picks if not (pick.ignores_noisy_val and pick.slot in filled)]


def _with_tuned_keys(runs: list[FinishedRun], keys: Collection[str]) -> list[FinishedRun]:
    """Return the runs, with these keys moved from their ``setting`` to ``tuned``."""
    if "protocol" in keys:
        raise UserError("--tune cannot choose the protocol, which decides the validation images")
    tuned = []
    for run in runs:
        own = tuple(pair for pair in (*run.setting.method, *run.setting.shared) if pair[0] in keys)
        tuned.append(replace(run, setting=run.setting.without(own), tuned=own))
    if unset := sorted({*keys} - {key for run in tuned for key, _ in run.tuned}):
        raise UserError(f"--tune has nothing to choose, as no run sets {some(unset)}")
    return sorted(tuned, key=lambda run: repr(run.tuned))  # so that no tie goes by a folder's name


def _picks(setting: Setting, runs: list[FinishedRun], tune: Collection[str]) -> Iterator[Pick]:
    """Yield the picks among the runs of one setting. A tie goes to the highest search seed."""
    pairs = LeaveOneOut(runs)
    rules = {
        "iid": TrainingDomains(),
        "leave_one_out": pairs,
        "oracle": Oracle(),
        "last": LastStep(),
    }
    results = {run: _results_by_selection(run, rules) for run in runs}
    if any("leave_one_out" in found for found in results.values()):
        runs = [run for run in runs if not pairs.is_pair(run)]  # else an experiment of their own
    on_clean_labels = [name for name, rule in rules.items() if rule.has_clean_labels]
    for (trial, held_out), competitors in group_by(
        runs, lambda run: (run.trial, run.held_out)
    ).items():
        own = setting
        if len(held_out) != 1:  # other numbers of held-out domains get rows of their own
            own = replace(setting, shared=(*setting.shared, ("domains_held_out", len(held_out))))
        by_selection = defaultdict(list)
        for run in sorted(competitors, key=lambda run: -run.spec.hparams_seed):
            for name, result in results[run].items():
                by_selection[name].append(result)
        for name, found in by_selection.items():
            candidates = _candidates(found)
            best = max(candidates, key=lambda result: result.validation_accuracy)
            # noisy_val leaves training alone, so clean validation measures the setting without it.
            ignores = setting.noise.noisy_val and name in on_clean_labels
            yield Pick(
                setting=replace(own, noise=replace(own.noise, noisy_val=False)) if ignores else own,
                selection=name,
                trial=trial,
                held_out=held_out,
                result=best,
                candidates=candidates,
                edges=range_edges(best.runs[0].spec, [c.runs[0].spec for c in candidates], tune),
                ignores_noisy_val=ignores,
            )


def _results_by_selection(run: FinishedRun, rules: dict[str, Rule]) -> dict[str, Result]:
    """Return a run's result for each selection: the one that it stored, or else the rule's."""
    found = {name: Result(accuracies, (run,)) for name, accuracies in run.selections.items()}
    for name, rule in rules.items():
        if name not in found and run.steps and run.held_out and (result := rule.result(run)):
            found[name] = result
    return found


def _candidates(results: list[Result]) -> list[Result]:
    """Return a result for each set of hyper-parameters: the mean over its seeds.

    Reruns weigh as one seed. No seed is chosen, since that would favour whoever ran more.
    """

    def hyper_parameters(result: Result) -> Hashable:
        run = result.runs[0]
        return run.spec.hparams_seed, run.tuned, *map(run.spec.hparams.get, OPTIMISER_KEYS)

    candidates = []
    for same in group_by(results, hyper_parameters).values():
        seeds = group_by(same, lambda result: result.runs[0].spec.seed or 0)
        candidates.append(_mean([_mean(reruns) for reruns in seeds.values()]))
    return candidates


def _mean(results: list[Result]) -> Result:
    """Return the mean of each metric that all of the results have."""
    shared = [key for key in results[0].accuracies if all(key in r.accuracies for r in results)]
    means = {key: fmean([result.accuracies[key] for result in results]) for key in shared}
    return Result(means, tuple(run for result in results for run in result.runs))
