"""Paired t-tests against a baseline, corrected by Holm's method. The unit is the trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from dgproto_algo.errors import UserError, some
from dgproto_algo.spec.rows import Pairs

CONFIDENCE = 0.95
BEST = "best"

Trials = dict[int, float]


@dataclass(frozen=True)
class Difference:
    """A mean of differences within trials. Two or more have Student's interval, and a p-value."""

    mean: float
    low: float | None
    high: float | None
    n: int
    p: float | None


class Contender(NamedTuple):
    """A method's results in one column. ``protocol`` is what all algorithms could share."""

    name: str
    protocol: Pairs
    trials: Trials


class Comparison(NamedTuple):
    baseline: str
    difference: Difference
    p_value: float | None  # corrected


def paired(trials: Trials, base: Trials) -> Difference | None:
    gaps = [x - base[trial] for trial, x in trials.items() if trial in base]
    if len(gaps) < 2:
        return Difference(gaps[0], None, None, 1, None) if gaps else None
    from scipy.special import stdtr, stdtrit  # scipy.stats.t, which takes a second to import

    n, mean = len(gaps), fmean(gaps)
    error = stdev(gaps) / math.sqrt(n)
    half = float(stdtrit(n - 1, (1 + CONFIDENCE) / 2)) * error
    p = 2 * float(stdtr(n - 1, -abs(mean) / error)) if error else float(mean == 0)
    return Difference(mean, mean - half, mean + half, n, p)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values that keep the chance of any false rejection at their level."""
    corrected, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[index] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[index]))
    return corrected


def is_called(name: str, wanted: str, with_keys: bool = False) -> bool:
    """``ERM`` also calls ``ERM, lr=0.1`` and, ``with_keys``, ``ERM (eoa=true)``."""
    endings = (", ", " (") if with_keys else (", ",)
    forms = wanted, f"{wanted} recipe"
    return any(name == form or name.startswith(tuple(form + e for e in endings)) for form in forms)


def compare(column: Sequence[Contender], baseline: str) -> list[Comparison | None]:
    """Compare each contender with the one named, or with the best of the others.

    The correction is for every test that could have been shown. The best is known only from the
    results, so for it that means all pairs.
    """
    rivals = [_rivals(index, column, baseline) for index in range(len(column))]
    pairs = sorted({(min(a, b), max(a, b)) for a, others in enumerate(rivals) for b in others})
    gaps = {(a, b): paired(column[a].trials, column[b].trials) for a, b in pairs}
    tested = {pair: gap.p for pair, gap in gaps.items() if gap and gap.p is not None}
    corrected = dict(zip(tested, holm(list(tested.values())), strict=True))
    found: list[Comparison | None] = [None] * len(column)
    for a, others in enumerate(rivals):
        if others:
            b = max(others, key=lambda other: fmean(column[other].trials.values()))
            if gap := paired(column[a].trials, column[b].trials):
                found[a] = Comparison(column[b].name, gap, corrected.get((min(a, b), max(a, b))))
    return found


def _rivals(index: int, column: Sequence[Contender], baseline: str) -> list[int]:
    """Of several rows with the baseline's name, take the one under the same protocol."""
    everyone = range(len(column))
    if baseline == BEST:
        found = list(everyone)
    else:
        found = [i for i in everyone if is_called(column[i].name, baseline)]
        found = found or [i for i in everyone if is_called(column[i].name, baseline, True)]
        if len(found) > 1:
            alike = [i for i in found if column[i].protocol == column[index].protocol]
            if len(alike) > 1:
                names = some(repr(column[i].name) for i in alike)
                raise UserError(f"--baseline {baseline} could be {names}; name one, or use --tune")
            exact = [i for i in found if column[i].name == baseline]
            found = exact if alike in ([], [index]) else alike
    return [i for i in found if i != index and column[i].trials]
