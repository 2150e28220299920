"""Choose one result for each setting, trial and held-out domain, by each selection method."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from dgproto_algo.errors import some, warn
from dgproto_algo.results.reading import FinishedRun
from dgproto_algo.results.setting import Setting

SELECTIONS = {
    "iid": "training-domain validation set",
    "leave_one_out": "leave-one-domain-out cross-validation",
    "oracle": "test-domain validation set (oracle)",
    "swad": "SWAD",
    "eoa": "moving average (EoA)",
    "last": "last step",
}

HeldOut = tuple[int, ...]
Pairs = dict[tuple[int, int, HeldOut], FinishedRun]  # by trial, search seed and the two held out


@dataclass(frozen=True)
class Pick:
    """A selected model's accuracies from 0 to 1, the runs behind them, and its rivals' number."""

    val: float
    ood: float | None
    id: float | None
    runs: tuple[FinishedRun, ...]
    candidates: int = 1


# For a setting and a selection method: the pick of each trial and held-out domain.
Picks = dict[tuple[Setting, str], dict[tuple[int, HeldOut], Pick]]


def select(runs: list[FinishedRun]) -> Picks:
    picks: Picks = defaultdict(dict)
    for setting, members in _by_setting(runs):
        paired = [run for run in members if len(run.held_out) == 2 and run.every_step]
        others = [run for run in members if len(run.held_out) != 2 or not run.every_step]
        pairs = {(run.trial, run.hparams_seed, run.held_out): run for run in paired}
        _select_among(others, setting, pairs, picks)
        if (setting, "leave_one_out") not in picks:  # then the pairs are an experiment of their own
            _select_among(paired, setting, {}, picks)
    return dict(picks)


def _select_among(runs: list[FinishedRun], setting: Setting, pairs: Pairs, picks: Picks) -> None:
    slots: dict[tuple[int, HeldOut], list[FinishedRun]] = defaultdict(list)
    for run in runs:
        slots[run.trial, run.held_out].append(run)
    for (trial, held_out), candidates in slots.items():
        own = setting
        if len(held_out) != 1:  # other numbers of held-out domains get rows of their own
            own = replace(setting, recipe=(*setting.recipe, ("domains_held_out", len(held_out))))
        groups = _repeats(candidates)
        for name in SELECTIONS:
            if pick := _best(groups, partial(_pick, name, pairs=pairs)):
                picks[own, name][trial, held_out] = pick


def _by_setting(runs: list[FinishedRun]) -> Iterator[tuple[Setting, list[FinishedRun]]]:
    searched = {run.setting for run in runs if run.hparams_seed}
    groups = defaultdict(list)
    for run in runs:
        groups[run.setting if run.setting in searched else run.setting.without(run.pinned)].append(
            run
        )
    yield from groups.items()


def _repeats(candidates: list[FinishedRun]) -> list[list[FinishedRun]]:
    """Group the runs that differ only in ``--seed``, with the highest search seed first."""
    groups = defaultdict(list)
    for run in sorted(candidates, key=lambda run: -run.hparams_seed):
        groups[run.hparams_seed, run.optimiser].append(run)
    if len(groups) > len({seed for seed, _ in groups}):
        paths = some((group[0].path for group in groups.values()), 3)
        warn(f"the same flags gave different hyper-parameters; selecting among {paths}")
    return list(groups.values())


def _best(groups: list[list[FinishedRun]], of: Callable[[FinishedRun], Pick | None]) -> Pick | None:
    """Average repeats, since choosing among seeds would favour whoever ran more; then choose."""

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    rivals = [
        Pick(
            fmean(pick.val for pick in picks),
            mean([pick.ood for pick in picks]),
            mean([pick.id for pick in picks]),
            tuple(run for pick in picks for run in pick.runs),
        )
        for group in groups
        if (picks := [pick for run in group if (pick := of(run))])
    ]
    if not rivals:
        return None
    return replace(max(rivals, key=lambda pick: pick.val), candidates=len(rivals))


def _pick(name: str, run: FinishedRun, pairs: Pairs) -> Pick | None:
    if chosen := run.selections.get(name):
        return Pick(chosen["val_acc"], chosen["ood_acc"], chosen["id_acc"], (run,))
    if not run.steps or not run.held_out or name in ("swad", "eoa"):
        return None
    held_out = list(run.held_out)
    sources = [env for env in range(run.in_acc.shape[1]) if env not in held_out]
    test, used = run.in_acc[:, held_out].mean(axis=1), [run]
    if name == "leave_one_out":
        keys = [(run.trial, run.hparams_seed, tuple(sorted([env, *held_out]))) for env in sources]
        if not run.every_step or not all(key in pairs for key in keys):
            return None
        used += [pairs[key] for key in keys]
        by_step = [
            dict(zip(pair.steps, pair.in_acc[:, env], strict=True))
            for env, pair in zip(sources, used[1:], strict=True)
        ]
        val = np.array([[acc.get(step, np.nan) for acc in by_step] for step in run.steps]).mean(1)
    else:
        val = run.out_acc[:, held_out if name == "oracle" else sources].mean(axis=1)
    if name in ("oracle", "last"):
        val, test = val[-1:], test[-1:]
    val = np.where(np.isnan(test), np.nan, val)
    if np.isnan(val).all():
        return None
    at = int(np.nanargmax(val))  # the earliest of equals
    # The in-domain test is on record only for the models that our runner selects.
    same = run.selections.get("last") if name == "oracle" else None
    return Pick(float(val[at]), float(test[at]), same["id_acc"] if same else None, tuple(used))
