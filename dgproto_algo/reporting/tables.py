"""Lay rows of cells out as tables: by held-out domain, by noise, and the ablation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dgproto_algo.errors import some, unknown
from dgproto_algo.hparams.spec import Role
from dgproto_algo.reporting.cells import CONFIDENCE, SPREADS, TEST_METRICS, Cell, Difference, Row
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.spec.rows import ABLATED, Setting, pairs_text

TERMS = ("main", *ABLATED.values())  # of ProtoCollab
ABSENT = "-"
_PLAIN = "Plain is the same algorithm without cleaning and with its own keys at their defaults."
_CLEANED = "A cleaned row's ERM is cleaned too."


@dataclass
class Table:
    """Text in cells. The first ``left`` columns are labels; ``±`` is the only markup."""

    title: str
    header: list[str]
    body: list[list[str]]
    notes: list[str]
    left: int = 1


@dataclass(frozen=True)
class Style:
    spread: str = "domainbed"
    digits: int = 1

    def __post_init__(self) -> None:
        if self.spread not in SPREADS:
            raise unknown("spread", self.spread, SPREADS)

    @property
    def legend(self) -> str:
        return (
            f"Accuracy in %: mean ± spread (n) over n trials. "
            f"The spread is {SPREADS[self.spread]}. "
            "Avg is taken within each trial that has every held-out domain. "
            f"Differences are paired within trials, with a {CONFIDENCE:.0%} t interval "
            "in brackets. * marks a cell with runs missing."
        )

    def number(self, mean: float | None, spread: float | None = None) -> str:
        text = ABSENT if mean is None else f"{mean:.{self.digits}f}"
        return text if spread is None else f"{text} ± {spread:.{self.digits}f}"

    def cell(self, cell: Cell | None) -> str:
        if cell is None:
            return ABSENT
        text = self.number(cell.mean, cell.spread(self.spread))
        if cell.trials:
            text += f" ({len(cell.trials)})"
        return f"{text}*" if cell.missing else text

    def signed(self, value: float) -> str:
        return f"{value:+z.{self.digits}f}"

    def difference(self, gap: Difference | None) -> str:
        if gap is None:
            return ABSENT
        if gap.low is None or gap.high is None:
            return f"{self.signed(gap.mean)} (1)"
        interval = f"[{self.signed(gap.low)}, {self.signed(gap.high)}]"
        return f"{self.signed(gap.mean)} {interval} ({gap.n})"


def views(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    return grouped(rows, lambda row: (row.setting.dataset, row.selection))


def method_label(setting: Setting) -> str:
    name = setting.algorithm
    if setting.variant != name:
        name += f" {setting.variant}"
    tuning = tuple(pair for pair in setting.tuning if pair[0] != "clean_labels")
    if tuning != setting.tuning:
        name += " + cleaning"
    tuning += setting.revisions
    return f"{name} ({pairs_text(tuning)})" if tuning else name


def labelled(settings: Sequence[Setting]) -> tuple[dict[Setting, str], list[str]]:
    """Name each setting by what tells it from the others, and say in notes what all share."""
    shared = tuple(pair for pair in settings[0].recipe if all(pair in s.recipe for s in settings))
    averaging = settings[0].keys_of(Role.AVERAGING) if len(settings) > 1 else ()
    shared += tuple(pair for pair in averaging if all(pair in s.method for s in settings))
    one_noise = len({setting.noise for setting in settings}) == 1
    one_data = len({setting.data for setting in settings}) == 1
    labels = {}
    for setting in settings:
        parts = [
            method_label(setting.without(shared)),
            "" if one_noise else str(setting.noise),
            pairs_text(tuple(pair for pair in setting.recipe if pair not in shared)),
            "" if one_data else f"data={setting.data}",
        ]
        labels[setting] = ", ".join(filter(None, parts))
    notes = [f"Labels: {settings[0].noise}."] if one_noise and settings[0].noise.rate else []
    return labels, notes + ([f"Non-default settings: {pairs_text(shared)}."] if shared else [])


def row_notes(rows: list[Row], label: Callable[[Row], str]) -> list[str]:
    """Say which runs are missing, and each caveat once, with the rows it concerns."""
    concerned: dict[str, dict[str, None]] = defaultdict(dict)
    notes: dict[str, None] = {}
    for row in rows:
        if row.average.missing:
            notes[f"* {label(row)} lacks {some(row.average.missing, 12)}."] = None
        for caveat in row.caveats:
            concerned[caveat][label(row)] = None
    for caveat, labels in concerned.items():
        everywhere = len(labels) == len(set(map(label, rows)))
        notes[f"{'All rows' if everywhere else '; '.join(labels)}: {caveat}."] = None
    return list(notes)


def _title(row: Row, what: str) -> str:
    return f"{row.setting.dataset}: {what}; {row.selection_title}"


def domain_table(rows: list[Row], style: Style) -> Table:
    labels, notes = labelled([row.setting for row in rows])
    gaps = {
        "Avg - ERM": [row.difference("vs_erm") for row in rows],
        "Avg - plain": [row.difference("vs_plain") for row in rows],
    }
    gaps = {heading: column for heading, column in gaps.items() if any(column)}
    body = []
    for row, *own in zip(rows, *gaps.values(), strict=True):
        cells = map(style.cell, [*row.by_domain.values(), row.average])
        body.append([labels[row.setting], *cells, *map(style.difference, own)])
    metric = rows[0].metric
    header = ["Algorithm", *rows[0].by_domain, "Worst" if metric == "ood_worst" else "Avg", *gaps]
    if "Avg - plain" in gaps:
        notes.append(f"{_PLAIN} {_CLEANED}" if "Avg - ERM" in gaps else _PLAIN)
    columns = "class" if metric.endswith("by_class") else "held-out domain"
    title = _title(rows[0], f"{rows[0].metric_title} by {columns}")
    return Table(title, header, body, notes + row_notes(rows, lambda row: labels[row.setting]))


def noise_table(rows: list[Row], style: Style) -> Table:
    by_method = grouped(rows, lambda row: row.without_noise)
    labels, notes = labelled(list(by_method))
    levels = sorted({row.setting.noise for row in rows})
    header, body = ["Algorithm"], [[labels[setting]] for setting in by_method]
    for level in levels:
        header += [str(level), "drop"] if level.rate else [str(level)]
        for line, members in zip(body, by_method.values(), strict=True):
            row = next((row for row in members if row.setting.noise == level), None)
            line.append(style.cell(row.average if row else None))
            if level.rate:
                line.append(style.difference(row.difference("drop") if row else None))
    notes += row_notes(rows, lambda row: f"{labels[row.without_noise]}, {row.setting.noise}")
    return Table(_title(rows[0], f"{rows[0].metric_title} by noise"), header, body, notes)


def term_marks(variant: str) -> list[str]:
    used = TERMS if variant == "ProtoCollab" else variant.split("+")
    return ["x" if term in used else "" for term in TERMS]


def ablation_table(rows: list[Row], style: Style) -> Table:
    by_setting = grouped(rows, lambda row: row.setting)
    labels, notes = labelled(list(by_setting))
    body = []
    for setting, members in by_setting.items():
        cells = {row.metric: row.average for row in members}
        texts = [style.cell(cells.get(metric)) for metric in ("id", "ood")]
        body.append([labels[setting], *term_marks(setting.variant), *texts])
    header = ["Algorithm", *TERMS, "ID", "OOD"]
    notes += row_notes(rows, lambda row: labels[row.setting])
    return Table(_title(rows[0], "ablation"), header, body, notes, left=1 + len(TERMS))


def standard_tables(rows: list[Row], style: Style) -> list[Table]:
    tables = []
    for view in views(rows).values():
        for members in grouped(view, lambda row: (row.metric, tuple(row.by_domain))).values():
            tables.append(domain_table(members, style))
            if len({row.setting.noise for row in members}) > 1:
                tables.append(noise_table(members, style))
        ours = [
            r for r in view if r.setting.algorithm == "ProtoCollab" and r.metric in TEST_METRICS
        ]
        if any(row.setting.variant != "ProtoCollab" for row in ours):
            tables.append(ablation_table(ours, style))
    return tables
