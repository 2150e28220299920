"""From selected results to the cells of tables: means, spreads and paired differences, in %."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pstdev, stdev

from dgproto_algo.caveats import tally
from dgproto_algo.hparams.spec import Role
from dgproto_algo.reporting.reading import OPTIMISER_KEYS
from dgproto_algo.reporting.selection import SELECTIONS, HeldOut, Pick, Picks
from dgproto_algo.spec.catalog import ALGORITHMS
from dgproto_algo.spec.identity import Noise, Setting, pairs_text
from dgproto_algo.spec.shared import shared_defaults

SPREADS = {
    "domainbed": "DomainBed's error (population standard deviation / sqrt(n))",
    "sem": "standard error (sample standard deviation / sqrt(n))",
    "std": "sample standard deviation",
}
_KINDS = {"balanced": "balanced accuracy", "worst": "worst-domain accuracy", "by_class": "accuracy"}
METRICS = (
    "ood",
    "id",
    "val",
    *(f"{part}_{kind}" for kind in _KINDS for part in ("ood", "id")),
    "val_balanced",
)
TEST_METRICS = METRICS[:2]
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
    """A figure for each trial, and the runs behind it.

    Attributes:
        missing: the runs that comparable cells have and this one lacks, in words.
        versus_erm: its difference from ERM on the same data, labels and recipe, cleaned alike.
        versus_plain: its difference from the same algorithm, uncleaned and at its own defaults.
        drop: its difference from the same setting on clean labels.
    """

    trials: dict[int, float]
    runs: dict[int, list[str]]
    missing: list[str]
    versus_erm: Difference | None = None
    drop: Difference | None = None
    versus_plain: Difference | None = None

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
    caveats: list[str]

    def cells(self) -> dict[str | None, Cell]:
        return {**self.by_domain, None: self.average}  # type: ignore[dict-item]


def metric_title(metric: str) -> str:
    part, _, kind = metric.partition("_")
    return f"{part.upper()} {_KINDS.get(kind, 'accuracy')}"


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


def average_of(cells: list[Cell], combine: Callable[[Iterable[float]], float] = fmean) -> Cell:
    """Average within each trial that all of the cells have."""
    whole = [trial for trial in cells[0].trials if all(trial in cell.trials for cell in cells)]
    return Cell(
        {trial: combine(cell.trials[trial] for cell in cells) for trial in whole},
        {trial: [run for cell in cells for run in cell.runs[trial]] for trial in whole},
        [what for cell in cells for what in cell.missing],
    )


def build_rows(picks: Picks, metrics: Sequence[str] = TEST_METRICS) -> list[Row]:
    # A row is expected to have every trial and held-out domain of any run that it compares with.
    # So all averages that are ever subtracted from one another are over the same domains.
    slots: dict[object, set[tuple[int, HeldOut]]] = defaultdict(set)
    for (setting, _), chosen in picks.items():
        slots[_experiment(setting)] |= chosen.keys()
    rows = {
        (setting, name, metric): _row(setting, name, metric, chosen, slots[_experiment(setting)])
        for (setting, name), chosen in picks.items()
        for metric in metrics
        if any(_has(pick, metric) for pick in chosen.values())
        and (name, metric[:3]) != ("oracle", "val")  # which is on the held-out domain
    }
    # ERM's revision has nothing to do with another algorithm's. The latest is the control.
    controls = {
        (_without_revision(setting, "algorithm"), name, metric): rows[setting, name, metric]
        for setting, name, metric in sorted(rows, key=lambda key: _recency(key[0]))
        if setting.algorithm == "ERM"
    }
    of_erm = {key for setting, _, _ in controls for key, _ in setting.method}  # its callbacks'
    for (setting, name, metric), row in rows.items():
        found = (controls.get((control, name, metric)) for control in _controls(setting, of_erm))
        erm = next(filter(None, found), None)
        clean = rows.get((replace(setting, noise=Noise()), name, metric))
        averaging = setting.keys_of(Role.AVERAGING)
        uncleaned = replace(_without_revision(setting, "judge"), method=averaging)
        plain = rows.get((uncleaned, name, metric))
        if metric.endswith("by_class"):  # a class that only some rows have is not compared
            others = (
                other if other and other.by_domain.keys() == row.by_domain.keys() else None
                for other in (plain, erm, clean)
            )
            plain, erm, clean = others
        for domain, cell in row.cells().items():
            if plain and plain is not row:
                cell.versus_plain = paired(cell, plain.cells()[domain])
            if erm and erm is not row:
                cell.versus_erm = paired(cell, erm.cells()[domain])
            if clean and clean is not row:
                cell.drop = paired(cell, clean.cells()[domain])
    return sorted(rows.values(), key=_order)


def _has(pick: Pick, metric: str) -> bool:
    return pick.figure(metric) is not None or any(k.startswith(f"{metric}/") for k in pick.more)


def _experiment(setting: Setting) -> object:
    return setting.dataset, setting.domains, setting.data, setting.recipe


def _controls(setting: Setting, of_erm: set[str]) -> list[Setting]:
    """Return the ERM settings, cleaned alike, to compare with: one that averages alike first."""
    callbacks = setting.keys_of(Role.CALLBACK, Role.AVERAGING)
    alike = [p for p in setting.method if p[0] != "members" and (p in callbacks or p[0] in of_erm)]
    methods = [tuple(alike), setting.keys_of(Role.CALLBACK)]
    setting = _without_revision(setting, "algorithm")
    return [replace(setting, algorithm="ERM", method=method) for method in methods]


def _without_revision(setting: Setting, part: str) -> Setting:
    kept = tuple(pair for pair in setting.revisions if not pair[0].startswith(f"{part} "))
    return replace(setting, revisions=kept)


def _recency(setting: Setting) -> int:
    """Return the algorithm's revision, or 0 if it is mixed."""
    text = dict(setting.revisions).get("algorithm revision", "1")
    return int(text) if text.isdecimal() else 0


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
    by_domain, chosen = {}, {slot: pick for slot, pick in chosen.items() if _has(pick, metric)}
    for held_out in columns:
        name = "+".join(setting.domains[env] for env in held_out) or "none"
        found = {trial: chosen[trial, held_out] for trial in trials if (trial, held_out) in chosen}
        by_domain[name] = Cell(
            {trial: 100 * (pick.figure(metric) or 0) for trial, pick in found.items()},
            {trial: [run.path for run in pick.runs] for trial, pick in found.items()},
            [f"{name} trial {trial}" for trial in trials if trial not in found],
        )
    average = average_of(list(by_domain.values()), min if metric == "ood_worst" else fmean)
    if metric.endswith("by_class"):
        by_domain = _by_class(metric, chosen, average)
        average = replace(average_of(list(by_domain.values())), missing=average.missing)
    return Row(setting, selection, metric, by_domain, average, _caveats(setting, selection, chosen))


def _by_class(metric: str, chosen: dict[tuple[int, HeldOut], Pick], whole: Cell) -> dict[str, Cell]:
    """Average each class over the held-out domains that have it, in the trials of ``whole``."""
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (trial, _), pick in chosen.items():
        for key, value in pick.more.items():
            if key.startswith(f"{metric}/"):
                found[key.partition("/")[2]][trial].append(100 * value)
    return {
        name: Cell({t: fmean(v) for t, v in trials.items() if t in whole.trials}, whole.runs, [])
        for name, trials in sorted(found.items())
    }


def _caveats(
    setting: Setting, selection: str, chosen: dict[tuple[int, HeldOut], Pick]
) -> list[str]:
    counts = [pick.candidates for pick in chosen.values()]
    runs = list({run.path: run for pick in chosen.values() for run in pick.runs}.values())
    caveats = tally([[c for c in run.caveats if c.selection in (None, selection)] for run in runs])
    if any(pick.clean_validation for pick in chosen.values()):
        caveats.append("the runs have noisy_val, but this selection validates on clean labels")
    number = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else max(counts)
    if any(pick.tuned for pick in chosen.values()):
        caveats.append(f"each figure is the best on validation among {number} tuned settings")
    elif max(counts) > 1:
        caveats.append(f"each figure is selected from {number} hyper-parameter draws")
    elif any(run.hparams_seed for run in runs):
        caveats.append("the hyper-parameters are random draws, not the defaults")
    else:  # DomainBed's defaults are not the paper's
        expected = shared_defaults(setting.dataset) | dict(setting.recipe)
        used = zip(OPTIMISER_KEYS, runs[0].optimiser, strict=True)
        if other := tuple((k, value) for k, value in used if value not in (None, expected[k])):
            caveats.append(f"its defaults differ from the paper's in {pairs_text(other)}")
    return caveats


def _order(row: Row) -> tuple[object, ...]:
    setting, known = row.setting, list(ALGORITHMS)
    return (
        setting.dataset,
        [*SELECTIONS, row.selection].index(row.selection),
        row.selection,
        METRICS.index(row.metric),
        setting.data,
        repr(setting.recipe),
        setting.noise,
        known.index(setting.algorithm) if setting.algorithm in known else len(known),
        setting.algorithm,
        -len(setting.method) if setting.variant != setting.algorithm else len(setting.method),
        repr(setting.method),
        setting.revisions,
    )
