"""Lay rows of cells out as tables: by held-out domain, by noise, and the ablation."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from dgproto_algo.errors import some, unknown
from dgproto_algo.reporting.cells import SPREADS, TEST_METRICS, Cell, Row, method_order, noise_order
from dgproto_algo.reporting.edges import edges_text
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.reporting.significance import BEST, CONFIDENCE, Comparison, Difference
from dgproto_algo.spec.rows import ABLATED, Setting, pairs_text

TERMS = ("main", *ABLATED.values())  # of ProtoCollab
ABSENT = "-"
_PLAIN = "Plain is the same algorithm without cleaning and with its own keys at their defaults."
_CLEANED = "A cleaned row's ERM is cleaned too."


class Score(str):
    """The text of a cell that may be its column's best, with its ``mean`` as shown."""

    mean: float


@dataclass
class Table:
    """Text in cells. The first ``left`` columns are labels, and only the others break lines.

    Attributes:
        above: if not empty, a further heading over each column.
        groups: for each line, what it shares with those that it competes with.
        marks: notes without which a sign in the table cannot be read.
    """

    title: str
    header: list[str]
    body: list[list[str]]
    notes: list[str]
    left: int = 1
    above: list[str] = field(default_factory=list)
    groups: list[Hashable] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    label: str = ""

    def add(self, line: list[str], group: Hashable) -> None:
        self.body.append(line)
        self.groups.append(group)

    def spans(self) -> list[tuple[str, int]]:
        return [(text, len(list(same))) for text, same in itertools.groupby(self.above)]

    def flat_header(self) -> list[str]:
        pairs = itertools.zip_longest(self.above, self.header)
        return [", ".join(filter(None, pair)) for pair in pairs]

    def lines(self) -> Iterator[tuple[bool, list[tuple[str, bool]]]]:
        """Yield whether a line begins another group, and whether each cell is its group's best."""
        groups = self.groups or [None] * len(self.body)
        scores = defaultdict(list)
        for group, line in zip(groups, self.body, strict=True):
            for column, cell in enumerate(line):
                if isinstance(cell, Score):
                    scores[group, column].append(cell.mean)

        def is_best(cell: str, rivals: list[float]) -> bool:
            return isinstance(cell, Score) and len(rivals) > 1 and cell.mean == max(rivals)

        for index, (group, line) in enumerate(zip(groups, self.body, strict=True)):
            cells = [(cell, is_best(cell, scores[group, at])) for at, cell in enumerate(line)]
            yield index > 0 and group != groups[index - 1], cells


@dataclass(frozen=True)
class Style:
    """``trials`` is the number that every cell has, if the legend is to say it once for all."""

    spread: str = "domainbed"
    digits: int = 1
    trials: int | None = None

    def __post_init__(self) -> None:
        if self.spread not in SPREADS:
            raise unknown("spread", self.spread, SPREADS)

    def counting_once(self, cells: Iterable[Cell]) -> "Style":
        counts = {len(cell.trials) for cell in cells if cell.trials}
        return replace(self, trials=counts.pop() if len(counts) == 1 else None)

    @property
    def cells_explained(self) -> str:
        if self.trials == 1:
            return "Accuracy in %, of one trial."
        over = f"over {self.trials} trials" if self.trials else "(n) over n trials"
        return f"Accuracy in %: mean ± spread {over}. The spread is {SPREADS[self.spread]}."

    @property
    def legend(self) -> str:
        return (
            f"{self.cells_explained} Avg is taken within each trial that has all of its columns. "
            f"Differences are paired within trials, with a {CONFIDENCE:.0%} t interval "
            "in brackets. * marks a cell with runs missing."
        )

    def number(self, mean: float | None, spread: float | None = None) -> str:
        text = ABSENT if mean is None else f"{mean:.{self.digits}f}"
        return text if spread is None else f"{text} ± {spread:.{self.digits}f}"

    def _count(self, n: int) -> str:
        return "" if n in (0, self.trials) else f" ({n})"

    def cell(self, cell: Cell | None) -> str:
        if cell is None:
            return ABSENT
        text = self.number(cell.mean, cell.spread(self.spread)) + self._count(len(cell.trials))
        if cell.missing:
            text += "*"
        if cell.mean is None:
            return text
        score = Score(text)
        score.mean = round(cell.mean, self.digits)
        return score

    def signed(self, value: float) -> str:
        return f"{value:+z.{self.digits}f}"

    def difference(self, gap: Difference | None) -> str:
        if gap is None:
            return ABSENT
        text = self.signed(gap.mean)
        if gap.low is not None and gap.high is not None:
            text += f" [{self.signed(gap.low)}, {self.signed(gap.high)}]"
        return text + self._count(gap.n)

    def comparison(self, found: Comparison | None) -> str:
        text = self.difference(found.difference if found else None)
        if found is None or found.p_value is None:
            return text
        return f"{text}\np < 0.001" if found.p_value < 0.001 else f"{text}\np = {found.p_value:.3f}"


def comparison_explained(baseline: str) -> str:
    rival, family = baseline, "the column's tests"
    if baseline == BEST:
        rival, family = (
            "the other method with the highest mean",
            "all pairs of methods in the column",
        )
    return (
        f"Differences are from {rival} on the same data and labels. The unit of the pairing is the "
        "trial, after averaging within it. p is a two-sided t-test's, corrected by Holm's method "
        f"for {family}; the {CONFIDENCE:.0%} interval in brackets is not corrected."
    )


def views(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    return grouped(rows, lambda row: (row.setting.dataset, row.selection))


def marked(label: str, rows: Sequence[Row]) -> str:
    return f"{label}†" if any(row.outside_knowledge for row in rows) else label


def marks_explained(rows: Sequence[Row]) -> list[str]:
    kinds = dict.fromkeys((kind, row.name) for row in rows for kind in row.outside_knowledge)
    return [
        f"† Brings outside knowledge, {kind}: {'; '.join(name for _, name in pairs)}."
        for kind, pairs in grouped(kinds, lambda pair: pair[0]).items()
    ]


def labelled(rows: Sequence[Row], with_noise: bool = True) -> dict[Setting, str]:
    """Add to each row's name whatever else tells it from these others."""
    common = set.intersection(*({*row.shared} for row in rows))
    one_noise = len({row.setting.noise for row in rows}) == 1
    one_data = len({row.setting.data for row in rows}) == 1
    labels = {}
    for row in rows:
        parts = [
            marked(row.name, [row]),
            str(row.setting.noise) if with_noise and not one_noise else "",
            pairs_text(tuple(pair for pair in row.shared if pair not in common)),
            "" if one_data else f"data={row.setting.data}",
        ]
        labels[row.setting] = ", ".join(filter(None, parts))
    return labels


def setting_notes(rows: Sequence[Row]) -> list[str]:
    """Say what the names leave out: the settings that all rows share, and a recipe's keys."""
    notes = []
    if common := tuple(pair for pair in rows[0].shared if all(pair in r.shared for r in rows)):
        notes.append(f"Non-default settings: {pairs_text(common)}.")
    for name, own in grouped(rows, lambda row: row.name).items():
        if pairs := tuple(dict.fromkeys(pair for row in own for pair in row.abridged)):
            notes.append(f"{name}: {pairs_text(pairs)}.")
    return notes


def row_notes(rows: Sequence[Row], label: Callable[[Row], str]) -> list[str]:
    """Say which runs are missing, and each caveat once, with the rows or methods it concerns."""
    by_name = grouped(rows, lambda row: row.name)
    concerned: dict[str, list[Row]] = defaultdict(list)
    notes: dict[str, None] = {}
    for row in rows:
        if row.average.missing:
            notes[f"* {label(row)} lacks {some(row.average.missing, 12)}."] = None
        for caveat in row.caveats:
            concerned[caveat].append(row)
    for caveat, those in concerned.items():
        whole = {
            n for n, own in grouped(those, lambda r: r.name).items() if len(own) == len(by_name[n])
        }
        labels = dict.fromkeys(row.name if row.name in whole else label(row) for row in those)
        notes[f"{'All rows' if len(those) == len(rows) else '; '.join(labels)}: {caveat}."] = None
    for name, own in by_name.items():
        picks = {(r.setting, r.selection): r.edges for r in own}  # which all metrics share
        if text := edges_text([edges for each in picks.values() for edges in each]):
            notes[f"{name}: {text}."] = None
    return list(notes)


def _table(rows: list[Row], what: str, header: list[str], left: int = 1) -> Table:
    """Return a table with its notes, and no line yet."""
    labels, noises = labelled(rows), {row.setting.noise for row in rows}
    notes = [f"Labels: {noise}." for noise in noises if noise.rate and len(noises) == 1]
    notes += setting_notes(rows) + row_notes(rows, lambda row: labels[row.setting])
    data = rows[0].task if len({row.task for row in rows}) == 1 else rows[0].setting.dataset
    title = f"{data}: {what}; {rows[0].selection_title}"
    return Table(title, header, [], notes, left, marks=marks_explained(rows))


def domain_table(rows: list[Row], style: Style) -> Table:
    first, labels = rows[0], labelled(rows)
    if first.baseline:
        gaps = {f"Avg - {first.baseline}": [style.comparison(row.versus[None]) for row in rows]}
    else:
        gaps = {
            "Avg - ERM": [style.difference(row.difference("vs_erm")) for row in rows],
            "Avg - plain": [style.difference(row.difference("vs_plain")) for row in rows],
        }
    gaps = {heading: column for heading, column in gaps.items() if {*column} != {ABSENT}}
    columns = "source domain" if first.is_single_source else "held-out domain"
    if first.metric.endswith("by_class"):
        columns = "class"
    last = "Worst" if first.metric == "ood_worst" else "Avg"
    header = ["Algorithm", *first.headings.values(), last, *gaps]
    table = _table(rows, f"{first.metric_title} by {columns}", header)
    for row, *own in zip(rows, *gaps.values(), strict=True):
        cells = map(style.cell, [*row.by_domain.values(), row.average])
        table.add([labels[row.setting], *cells, *own], (row.task, row.setting.noise))
    if first.baseline and gaps:
        table.notes.insert(0, comparison_explained(first.baseline))
    elif "Avg - plain" in gaps:
        table.notes.insert(0, f"{_PLAIN} {_CLEANED}" if "Avg - ERM" in gaps else _PLAIN)
    return table


def noise_table(rows: list[Row], style: Style) -> Table:
    labels = labelled(rows, with_noise=False)
    levels = sorted({row.setting.noise for row in rows}, key=noise_order)
    header = [text for n in levels for text in ([str(n), "drop"] if n.rate else [str(n)])]
    table = _table(rows, f"{rows[0].metric_title} by noise, and its drop", ["Algorithm", *header])
    in_order = sorted(rows, key=lambda row: (row.task, method_order(row)))
    for label, members in grouped(in_order, lambda row: labels[row.setting]).items():
        line = [label]
        for level in levels:
            row = next((row for row in members if row.setting.noise == level), None)
            line.append(style.cell(row.average if row else None))
            if level.rate:
                line.append(style.difference(row.difference("drop") if row else None))
        table.add(line, members[0].task)
    return table


def term_marks(variant: str) -> list[str]:
    used = TERMS if variant == "ProtoCollab" else variant.split("+")
    return ["x" if term in used else "" for term in TERMS]


def ablation_tables(rows: list[Row], style: Style) -> list[Table]:
    """Return ProtoCollab's ablation, if there is one among the rows of one selection."""
    rows = [r for r in rows if r.setting.algorithm == "ProtoCollab" and r.metric in TEST_METRICS]
    if all(row.setting.variant == "ProtoCollab" for row in rows):
        return []
    labels = labelled(rows)
    table = _table(rows, "ablation", ["Algorithm", *TERMS, "ID", "OOD"], left=1 + len(TERMS))
    for setting, members in grouped(rows, lambda row: row.setting).items():
        cells = {row.metric: row.average for row in members}
        texts = [style.cell(cells.get(metric)) for metric in ("id", "ood")]
        line = [labels[setting], *term_marks(setting.variant), *texts]
        table.add(line, (members[0].task, setting.noise))
    return [table]


def standard_tables(rows: list[Row], style: Style) -> list[Table]:
    tables = []
    for view in views(rows).values():
        for members in grouped(view, lambda r: (r.metric, r.held_out, *r.by_domain)).values():
            tables.append(domain_table(members, style))
            if len({row.setting.noise for row in members}) > 1:
                tables.append(noise_table(members, style))
        tables += ablation_tables(view, style)
    return tables
