"""The cells and rows of result tables: accuracies by trial, and their differences, in %."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev, stdev

from dgproto_algo.reporting.rules import SELECTIONS
from dgproto_algo.reporting.selection import Pick
from dgproto_algo.spec.rows import Noise, Pairs, Setting
from dgproto_algo.spec.run import RunSpec

CONFIDENCE = 0.95
SPREADS = {
    "domainbed": "DomainBed's error (population standard deviation / sqrt(n))",
    "sem": "standard error (sample standard deviation / sqrt(n))",
    "std": "sample standard deviation",
}
_METRIC_TITLES = {
    "balanced": "balanced accuracy",
    "worst": "worst-domain accuracy",
    "by_class": "accuracy by class",
    "given": "accuracy on the labels as given, without fixes",
}
TEST_METRICS = ("ood", "id")
_DETAILED_METRICS = [f"{part}_{kind}" for kind in _METRIC_TITLES for part in TEST_METRICS]
METRICS = (*TEST_METRICS, "val", *_DETAILED_METRICS, "val_balanced")


@dataclass(frozen=True)
class Difference:
    """The mean of ``n`` differences between a method and a baseline, one for each shared trial.

    Attributes:
        baseline: the name of the row that was subtracted.
        low, high, p_uncorrected: Student's interval and the two-sided p-value, if ``n`` > 1.
        p_value: the p-value after Holm's correction, which only ``--baseline`` asks for.
    """

    baseline: str
    mean: float
    n: int
    low: float | None = None
    high: float | None = None
    p_uncorrected: float | None = None
    p_value: float | None = None


@dataclass(eq=False)
class Cell:
    """One cell of a table: a method's accuracy in % in each trial.

    Attributes:
        runs: the paths of the runs behind each trial.
        missing: the domains and trials that comparable cells have and this one lacks.
        differences: the difference from each kind of baseline, as ``comparison.py`` lists them.
    """

    trials: dict[int, float] = field(default_factory=dict)
    runs: dict[int, list[str]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    differences: dict[str, Difference | None] = field(default_factory=dict)

    @property
    def mean(self) -> float | None:
        """The mean accuracy over the trials, or None without any."""
        return fmean(self.trials.values()) if self.trials else None

    def spread(self, kind: str) -> float | None:
        """Return the spread over trials, of a kind in ``SPREADS``, or None for under two trials."""
        values, n = list(self.trials.values()), len(self.trials)
        if n < 2:
            return None
        deviation = pstdev(values) if kind == "domainbed" else stdev(values)
        return deviation if kind == "std" else deviation / math.sqrt(n)


@dataclass(eq=False)
class Row:
    """A table's row: one setting, selection and metric, with a cell for each held-out domain.

    Attributes:
        held_out: the domains held out in each column that the average is over.
        spec: the spec of one of its runs.
        outside_knowledge: what its runs know beyond their own labels and backbone, in words.
        picks: the selected result of each trial and held-out domain.
        headings: the column heading of each key of ``by_domain``.
        data_title: the title of its dataset and held-out domains, such as ``PACS, photo held out``.
        name: the name of its method, such as ``GCE (gce_q=0.5)``.
        shared_keys: the keys that the name leaves out, because all rows of that title have them.
        abridged_keys: the other keys that it leaves out: a recipe's keys, and any revision or
            searched range that tells it from no other row. A note lists them.
        rank: its position among the methods, datasets, selections and metrics, for sorting.
    """

    setting: Setting
    selection: str
    metric: str
    by_domain: dict[str, Cell]
    average: Cell
    caveats: list[str]
    held_out: tuple[tuple[int, ...], ...]
    spec: RunSpec
    picks: list[Pick]
    outside_knowledge: list[str]
    headings: dict[str, str] = field(default_factory=dict)
    data_title: str = ""
    name: str = ""
    shared_keys: Pairs = ()
    abridged_keys: Pairs = ()
    rank: dict[str, int] = field(default_factory=dict)

    @property
    def cells(self) -> dict[str | None, Cell]:
        """The cell of each domain and, under None, their average."""
        return dict([*self.by_domain.items(), (None, self.average)])

    @property
    def selection_and_metric(self) -> tuple[str, str]:
        """The selection and the metric, which rows must share to be compared."""
        return self.selection, self.metric

    @property
    def without_noise(self) -> Setting:
        """The row's setting, with clean labels."""
        return replace(self.setting, noise=Noise())

    @property
    def is_single_source(self) -> bool:
        """Whether its runs train on one domain, and hold out several."""
        return is_single_source(self.setting, self.held_out[0])

    @property
    def is_partial(self) -> bool:
        """Whether the row lacks a column: some domain is never held out, or never the source."""
        is_rotated = len(self.held_out[0]) == 1 or self.is_single_source
        return is_rotated and len(self.held_out) < len(self.setting.domains)

    @property
    def metric_title(self) -> str:
        """The metric's name for a title, such as "OOD accuracy"."""
        part, _, kind = self.metric.partition("_")
        return f"{part.upper()} {_METRIC_TITLES.get(kind, 'accuracy')}"

    @property
    def selection_title(self) -> str:
        """The selection's name for a title, such as "selection: SWAD"."""
        return f"selection: {SELECTIONS.get(self.selection, self.selection)}"

    @property
    def average_heading(self) -> str:
        """The heading of the column that sums up the domains: "Avg", or "Worst"."""
        return "Worst" if self.metric == "ood_worst" else "Avg"


def is_single_source(setting: Setting, held_out: tuple[int, ...]) -> bool:
    """Return whether holding out these domains, at least two, leaves only one to train on."""
    return len(held_out) > 1 and len(held_out) == len(setting.domains) - 1


def average_of(cells: list[Cell], combine: Callable[[Iterable[float]], float] = fmean) -> Cell:
    """Return a cell that averages, or else ``combine``s, the cells in each trial that all have."""
    complete = [trial for trial in cells[0].trials if all(trial in cell.trials for cell in cells)]
    return Cell(
        {trial: combine(cell.trials[trial] for cell in cells) for trial in complete},
        {trial: [run for cell in cells for run in cell.runs[trial]] for trial in complete},
        [what for cell in cells for what in cell.missing],
    )
