"""From selected results to the cells of tables: means, spreads and paired differences, in %."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev, stdev

from dgproto_algo.catalog import ALGORITHMS
from dgproto_algo.results.selection import SELECTIONS, HeldOut, Pick, Picks
from dgproto_algo.results.setting import AVERAGING, Noise, Setting

SPREADS = {
    "domainbed": "DomainBed's error (population standard deviation / sqrt(n))",
    "sem": "standard error (sample standard deviation / sqrt(n))",
    "std": "sample standard deviation",
}
METRICS = ("ood", "id")
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """A mean of differences within trials, with Student's t interval if there are two or more."""

    mean: float
    low: float | None
    high: float | None
    n: int


@dataclass
class Cell:
    """A figure for each trial.

    Attributes:
        missing: the trials that other cells of its row have and this one lacks, in words.
        versus_erm: its difference from ERM on the same data, labels and recipe.
        drop: its difference from the same setting on clean labels.
    """

    trials: dict[int, float]
    runs: list[str]
    missing: list[str]
    versus_erm: Difference | None = None
    drop: Difference | None = None

    @property
    def mean(self) -> float | None:
        return fmean(self.trials.values()) if self.trials else None

    def spread(self, kind: str) -> float | None:
        """One trial has no spread, which is not the same as a spread of 0."""
        values, n = list(self.trials.values()), len(self.trials)
        if n < 2:
            return None
        deviation = pstdev(values) if kind == "domainbed" else stdev(values)
        return deviation if kind == "std" else deviation / math.sqrt(n)


@dataclass
class Row:
    """One setting, selection and metric: a cell for each held-out domain, and their average."""

    setting: Setting
    selection: str
    metric: str
    by_domain: dict[str, Cell]
    average: Cell
    candidates: tuple[int, int]  # the fewest and the most draws of a random search behind a figure
    caveats: list[str] = field(default_factory=list)

    def cells(self) -> dict[str | None, Cell]:
        return {**self.by_domain, None: self.average}  # type: ignore[dict-item]


def paired(cell: Cell, base: Cell) -> Difference | None:
    gaps = [
        value - base.trials[trial] for trial, value in cell.trials.items() if trial in base.trials
    ]
    if len(gaps) < 2:
        return Difference(gaps[0], None, None, 1) if gaps else None
    from scipy.special import stdtrit

    n, mean = len(gaps), fmean(gaps)
    half = float(stdtrit(n - 1, (1 + CONFIDENCE) / 2)) * stdev(gaps) / math.sqrt(n)
    return Difference(mean, mean - half, mean + half, n)


def build_rows(picks: Picks) -> list[Row]:
    # What a row is expected to have: any trial that some selection found for its setting.
    slots: dict[Setting, set[tuple[int, HeldOut]]] = defaultdict(set)
    for (setting, _), chosen in picks.items():
        slots[setting] |= chosen.keys()
    rows = {
        (setting, selection, metric): _row(setting, selection, metric, chosen, slots[setting])
        for (setting, selection), chosen in picks.items()
        for metric in METRICS
        if any(getattr(pick, metric) is not None for pick in chosen.values())
    }
    for (setting, selection, metric), row in rows.items():
        erm = next(
            filter(None, (rows.get((s, selection, metric)) for s in _controls(setting))), None
        )
        clean = rows.get((replace(setting, noise=Noise()), selection, metric))
        for domain, cell in row.cells().items():
            if erm and erm is not row and domain in erm.cells():
                cell.versus_erm = paired(cell, erm.cells()[domain])
            if clean and clean is not row and domain in clean.cells():
                cell.drop = paired(cell, clean.cells()[domain])
    return sorted(rows.values(), key=_order)


def _controls(setting: Setting) -> list[Setting]:
    """Return the ERM settings to compare with: one that averages alike, or else the plain one."""
    alike = tuple(pair for pair in setting.method if pair[0] in AVERAGING and pair[0] != "members")
    return [replace(setting, algorithm="ERM", method=method) for method in (alike, ())]


def _row(
    setting: Setting,
    selection: str,
    metric: str,
    chosen: dict[tuple[int, HeldOut], Pick],
    slots: set[tuple[int, HeldOut]],
) -> Row:
    trials, columns = sorted({trial for trial, _ in slots}), sorted({held for _, held in slots})
    if len(columns[0]) == 1:
        columns = [(env,) for env in range(len(setting.domains))]
    by_domain = {}
    for held_out in columns:
        name = "+".join(setting.domains[env] for env in held_out) or "none"
        found = {trial: chosen[trial, held_out] for trial in trials if (trial, held_out) in chosen}
        by_domain[name] = Cell(
            {trial: 100 * getattr(pick, metric) for trial, pick in found.items()},
            [run.path for pick in found.values() for run in pick.runs],
            [f"{name} trial {trial}" for trial in trials if trial not in found],
        )
    whole = [trial for trial in trials if all(trial in cell.trials for cell in by_domain.values())]
    average = Cell(
        {trial: fmean(cell.trials[trial] for cell in by_domain.values()) for trial in whole},
        [run.path for trial in whole for held in columns for run in chosen[trial, held].runs],
        [what for cell in by_domain.values() for what in cell.missing],
    )
    counts = [pick.candidates for pick in chosen.values()]
    runs = [run for pick in chosen.values() for run in pick.runs]
    row = Row(setting, selection, metric, by_domain, average, (min(counts), max(counts)))
    if runs[0].differences:
        row.caveats.append(f"not the complete {setting.dataset}: {'; '.join(runs[0].differences)}")
    if stuck := sum(run.selections.get(selection, {}).get("converged") is False for run in runs):
        row.caveats.append(f"SWAD found no valley in {stuck} of {len(runs)} runs")
    if max(counts) > 1:
        number = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else max(counts)
        row.caveats.append(f"each figure is selected from {number} hyper-parameter draws")
    return row


def _order(row: Row) -> tuple[object, ...]:
    setting, known = row.setting, list(ALGORITHMS)
    return (
        setting.dataset,
        list(SELECTIONS).index(row.selection),
        METRICS.index(row.metric),
        setting.data,
        repr(setting.recipe),
        setting.noise,
        known.index(setting.algorithm) if setting.algorithm in known else len(known),
        setting.algorithm,
        -len(setting.method) if setting.variant != setting.algorithm else len(setting.method),
        repr(setting.method),
    )
