"""Choose one result for each setting, trial and held-out domain, by each selection method."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.reporting.reading import FinishedRun
from dgproto_algo.spec.identity import Pairs as Values
from dgproto_algo.spec.identity import Setting

SELECTIONS = {
    "iid": "training-domain validation set",
    "leave_one_out": "leave-one-domain-out cross-validation",
    "oracle": "test-domain validation set (oracle)",
    "swad": "SWAD",
    "eoa": "moving average (EoA)",
    "last": "last step",
}
_FROM_RECORDS = ("iid", "leave_one_out", "oracle", "last")

HeldOut = tuple[int, ...]
# By trial, search seed, tuned values and held-out pair. Repeats differ in ``--seed``.
Pairs = dict[tuple[int, int, Values, HeldOut], list[FinishedRun]]


@dataclass(frozen=True)
class Pick:
    """A selected model's accuracies from 0 to 1, the runs behind them, and its rivals' number.

    ``clean_validation`` marks a pick that clean labels made, though its runs have ``noisy_val``.
    """

    val: float
    ood: float | None
    id: float | None
    runs: tuple[FinishedRun, ...]
    candidates: int = 1
    clean_validation: bool = False
    more: dict[str, float] = field(default_factory=dict)
    tuned: bool = False

    def figure(self, metric: str) -> float | None:
        return getattr(self, metric) if metric in ("val", "ood", "id") else self.more.get(metric)

    @property
    def criterion(self) -> float:
        balanced = ("select_by", "balanced") in self.runs[0].setting.recipe
        return self.more.get("val_balanced", self.val) if balanced else self.val


# For a setting and a selection method: the pick of each trial and held-out domain.
Picks = dict[tuple[Setting, str], dict[tuple[int, HeldOut], Pick]]


def selection_title(name: str) -> str:
    """A plugin's callback goes by its name."""
    return SELECTIONS.get(name, name)


def select(runs: list[FinishedRun], tune: Collection[str] = ()) -> Picks:
    """Runs that differ only in the keys of ``tune`` share a row, and validation picks one."""
    picks: Picks = defaultdict(dict)
    runs = _tuning(runs, tune) if tune else runs
    for setting, members in _by_setting(runs):
        paired = [run for run in members if len(run.held_out) == 2 and run.every_step]
        others = [run for run in members if len(run.held_out) != 2 or not run.every_step]
        pairs: Pairs = defaultdict(list)
        for run in paired:
            pairs[run.trial, run.hparams_seed, run.tuned, run.held_out].append(run)
        if "leave_one_out" not in _select_among(others, setting, dict(pairs), picks):
            _select_among(paired, setting, {}, picks)  # the pairs are an experiment of their own
    return dict(picks)


def _tuning(runs: list[FinishedRun], keys: Collection[str]) -> list[FinishedRun]:
    known = {key for run in runs for key, _ in (*run.setting.method, *run.setting.recipe)}
    if idle := sorted({*keys} - known):
        raise UserError(f"no run sets {some(idle)}, so there is nothing to tune there")
    tuned = []
    for run in runs:
        own = tuple(pair for pair in (*run.setting.method, *run.setting.recipe) if pair[0] in keys)
        tuned.append(replace(run, setting=run.setting.without(own), tuned=own))
    return sorted(tuned, key=lambda run: repr(run.tuned))  # so that no tie goes by a folder's name


def _select_among(
    runs: list[FinishedRun], setting: Setting, pairs: Pairs, picks: Picks
) -> set[str]:
    """Add to ``picks``, and return the selection methods that found a result."""
    noisy_pairs = all(run.noisy_in_acc is not None for repeats in pairs.values() for run in repeats)
    on_clean_labels = ("oracle",) if noisy_pairs else ("oracle", "leave_one_out")
    found = set()
    slots: dict[tuple[int, HeldOut], list[FinishedRun]] = defaultdict(list)
    for run in runs:
        slots[run.trial, run.held_out].append(run)
    for (trial, held_out), candidates in slots.items():
        own = setting
        if len(held_out) != 1:  # other numbers of held-out domains get rows of their own
            own = replace(setting, recipe=(*setting.recipe, ("domains_held_out", len(held_out))))
        groups = _repeats(candidates)
        for name in dict.fromkeys([*SELECTIONS, *(n for r in candidates for n in r.selections)]):
            pick = _best(groups, partial(_pick, name, pairs=pairs, noisy_pairs=noisy_pairs))
            if pick is None:
                continue
            found.add(name)
            if own.noise.noisy_val and name in on_clean_labels:
                # noisy_val leaves training alone, so this measures the setting without it.
                true = replace(own, noise=replace(own.noise, noisy_val=False))
                moved = replace(pick, clean_validation=True)
                picks[true, name].setdefault((trial, held_out), moved)
            else:
                picks[own, name][trial, held_out] = pick
    return found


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
        groups[(run.hparams_seed, run.tuned), run.optimiser].append(run)
    if len(groups) > len({asked for asked, _ in groups}):
        paths = some((group[0].path for group in groups.values()), 3)
        warn(f"the same flags gave different hyper-parameters; selecting among {paths}")
    return list(groups.values())


def _best(groups: list[list[FinishedRun]], of: Callable[[FinishedRun], Pick | None]) -> Pick | None:
    """Average repeats, since choosing among seeds would favour whoever ran more; then choose."""
    rivals = [
        pick
        for group in groups
        if (pick := _mean(_mean(map(of, reruns)) for reruns in _by_seed(group)))
    ]
    if not rivals:
        return None
    best, tuned = max(rivals, key=lambda pick: pick.criterion), any(g[0].tuned for g in groups)
    return replace(best, candidates=len(rivals), tuned=tuned)


def _by_seed(runs: list[FinishedRun]) -> list[list[FinishedRun]]:
    """A seed counts once, even if it was run again, as on another machine or with ``swad``."""
    return [[run for run in runs if run.seed == s] for s in dict.fromkeys(r.seed for r in runs)]


def _mean(candidates: Iterable[Pick | None]) -> Pick | None:
    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    if not (picks := list(filter(None, candidates))):
        return None
    return Pick(
        fmean(pick.val for pick in picks),
        mean([pick.ood for pick in picks]),
        mean([pick.id for pick in picks]),
        tuple(run for pick in picks for run in pick.runs),
        more={
            key: fmean(pick.more[key] for pick in picks)
            for key in picks[0].more
            if all(key in pick.more for pick in picks)
        },
    )


def _held_out_curve(
    repeats: list[FinishedRun], env: int, steps: list[int], noisy: bool
) -> NDArray[np.float64]:
    """Return the mean accuracy on a held-out domain at these steps; NaN where a run has none."""

    def curve(run: FinishedRun) -> list[float]:
        table = run.noisy_in_acc if noisy and run.noisy_in_acc is not None else run.in_acc
        by_step = dict(zip(run.steps, table[:, env], strict=True))
        return [by_step.get(step, np.nan) for step in steps]

    return np.mean([np.mean([*map(curve, runs)], axis=0) for runs in _by_seed(repeats)], axis=0)


def _pick(name: str, run: FinishedRun, pairs: Pairs, noisy_pairs: bool) -> Pick | None:
    if chosen := run.selections.get(name):
        return Pick(
            chosen["val_acc"],
            chosen["ood_acc"],
            chosen["id_acc"],
            (run,),
            more=run.metrics.get(name, {}),
        )
    if not run.steps or not run.held_out or name not in _FROM_RECORDS:
        return None
    held_out = list(run.held_out)
    sources = [env for env in range(run.in_acc.shape[1]) if env not in held_out]
    test, used = run.in_acc[:, held_out].mean(axis=1), [run]
    if name == "leave_one_out":
        asked = run.trial, run.hparams_seed, run.tuned
        keys = [(*asked, tuple(sorted([env, *held_out]))) for env in sources]
        if not run.every_step or not all(key in pairs for key in keys):
            return None
        used += [pair for key in keys for pair in pairs[key]]
        curves = [
            _held_out_curve(pairs[key], env, run.steps, noisy_pairs)
            for env, key in zip(sources, keys, strict=True)
        ]
        val = np.stack(curves, axis=1).mean(axis=1)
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
    more = {k: v for k, v in run.metrics.get("last", {}).items() if same and k[:3] != "val"}
    id_acc = same["id_acc"] if same else None
    return Pick(float(val[at]), float(test[at]), id_acc, tuple(used), more=more)
