"""Lay rows of cells out as tables: by held-out domain, by noise, and the ablation."""

from dgproto_algo.reporting.cells import TEST_METRICS, Row
from dgproto_algo.reporting.notes import (
    comparison_explained,
    labelled,
    marks_explained,
    row_notes,
    setting_notes,
)
from dgproto_algo.reporting.order import method_order, noise_order
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.reporting.style import ABSENT, Style, Table
from dgproto_algo.spec.rows import ABLATED

TERMS = ("main", *ABLATED.values())  # of ProtoCollab
_PLAIN = "Plain is the same algorithm without cleaning and with its own keys at their defaults."
_CLEANED = "A cleaned row's ERM is cleaned too."


def views(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    return grouped(rows, lambda row: (row.setting.dataset, row.selection))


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
