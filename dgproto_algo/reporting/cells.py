"""The cells and rows of tables: means, spreads and paired differences, in %."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev, stdev

from dgproto_algo.reporting.edges import Edge
from dgproto_algo.reporting.selection import SELECTIONS
from dgproto_algo.reporting.significance import Comparison, Difference, paired
from dgproto_algo.spec.rows import Noise, Pairs, Setting
from dgproto_algo.spec.run import RunSpec

SPREADS = {
    "domainbed": "DomainBed's error (population standard deviation / sqrt(n))",
    "sem": "standard error (sample standard deviation / sqrt(n))",
    "std": "sample standard deviation",
}
_KINDS = {
    "balanced": "balanced accuracy",
    "worst": "worst-domain accuracy",
    "by_class": "accuracy",
    "given": "accuracy on the labels as given, without fixes",
}
TEST_METRICS = ("ood", "id")
_FURTHER = [f"{part}_{kind}" for kind in _KINDS for part in TEST_METRICS]
METRICS = (*TEST_METRICS, "val", *_FURTHER, "val_balanced")


@dataclass
class Cell:
    """A result for each trial, the runs behind it, and those that comparable cells have too."""

    trials: dict[int, float]
    runs: dict[int, list[str]]
    missing: list[str]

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
    """One setting, selection and metric: a cell for each held-out domain, and their average.

    Attributes:
        held_out: the domains held out in each column that the average is over.
        spec: that of one of its runs.
        edges: those of each pick, which is one trial's on one column.
        baselines: the rows to compare with, if they were run. ``vs_erm`` is ERM on the same data,
            labels and recipe, cleaned alike. ``vs_plain`` is the same algorithm, uncleaned and at
            its own defaults. ``drop`` is the same setting on clean labels.
        headings: what tables call each key of ``by_domain``.
        task, name: what they call its data and held-out domains, and its method.
        shared, abridged: what the name leaves out, as the task's other rows have it too, or as it
            is a recipe's key, or a revision or searched range that tells it from no other row.
        rank: its place in the order of methods, datasets, selections and metrics.
        versus: its comparison with the user's ``baseline``, by domain and, under None, on average.
    """

    setting: Setting
    selection: str
    metric: str
    by_domain: dict[str, Cell]
    average: Cell
    caveats: list[str]
    held_out: tuple[tuple[int, ...], ...]
    spec: RunSpec
    edges: list[Sequence[Edge]]
    outside_knowledge: list[str]
    baselines: dict[str, "Row"] = field(default_factory=dict)
    headings: dict[str, str] = field(default_factory=dict)
    task: str = ""
    name: str = ""
    shared: Pairs = ()
    abridged: Pairs = ()
    rank: dict[str, int] = field(default_factory=dict)
    baseline: str | None = None
    versus: dict[str | None, Comparison | None] = field(default_factory=dict)

    @property
    def without_noise(self) -> Setting:
        return replace(self.setting, noise=Noise())

    @property
    def is_single_source(self) -> bool:
        return len(self.held_out[0]) == len(self.setting.domains) - 1 > 1

    @property
    def is_partial(self) -> bool:
        """Whether some domain is never the one held out, or never the single source."""
        is_rotated = len(self.held_out[0]) == 1 or self.is_single_source
        return is_rotated and len(self.held_out) < len(self.setting.domains)

    def target(self, held_out: tuple[int, ...]) -> str:
        return target_of(self.setting, held_out)

    def source(self, held_out: tuple[int, ...]) -> str:
        return "+".join(d for env, d in enumerate(self.setting.domains) if env not in held_out)

    @property
    def metric_title(self) -> str:
        part, _, kind = self.metric.partition("_")
        return f"{part.upper()} {_KINDS.get(kind, 'accuracy')}"

    @property
    def selection_title(self) -> str:
        return f"selection: {SELECTIONS.get(self.selection, self.selection)}"

    def cell(self, domain: str | None) -> Cell:
        return self.average if domain is None else self.by_domain[domain]

    def difference(self, baseline: str, domain: str | None = None) -> Difference | None:
        base = self.baselines.get(baseline)
        return paired(self.cell(domain).trials, base.cell(domain).trials) if base else None


def average_of(cells: list[Cell], combine: Callable[[Iterable[float]], float] = fmean) -> Cell:
    """Average within each trial that all of the cells have."""
    whole = [trial for trial in cells[0].trials if all(trial in cell.trials for cell in cells)]
    return Cell(
        {trial: combine(cell.trials[trial] for cell in cells) for trial in whole},
        {trial: [run for cell in cells for run in cell.runs[trial]] for trial in whole},
        [what for cell in cells for what in cell.missing],
    )


def target_of(setting: Setting, held_out: tuple[int, ...]) -> str:
    return "+".join(setting.domains[env] for env in held_out) or "none"
