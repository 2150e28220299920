"""Arrange rows into the default tables, and into the single table of ``--columns``."""

from collections.abc import Sequence

from dgproto_algo.reporting import paper
from dgproto_algo.reporting.cells import TEST_METRICS, Row
from dgproto_algo.reporting.comparison import BEST
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.notes import (
    baseline_note,
    marks_explained,
    row_labels,
    row_notes,
    setting_notes,
)
from dgproto_algo.reporting.pivot import Key, Pivot
from dgproto_algo.reporting.table import Column, Line, Style, Table

_MAX_INLINE_COLUMNS = 2  # columns whose differences fit beside them
_PLAIN = "Plain is the same algorithm without cleaning and with its own keys at their defaults."
_CLEANED = "A cleaned row's ERM is cleaned too."


def default_tables(rows: list[Row], style: Style, baseline: str | None) -> list[Table]:
    """Return each dataset's and selection's tables: by domain, by noise, and the ablation."""
    tables = []
    for own in group_by(rows, lambda row: (row.setting.dataset, row.selection)).values():
        with_same_columns = group_by(own, lambda row: (row.metric, row.held_out, *row.by_domain))
        for members in with_same_columns.values():
            tables.append(domain_table(members, style, baseline))
            if len({row.setting.noise for row in members}) > 1:
                tables.append(noise_table(members, style))
        tables += ablation_tables(own, style)
    return tables


def domain_table(rows: list[Row], style: Style, baseline: str | None) -> Table:
    """Return a table with a column for each domain, their average, and its differences."""
    first, pivot = rows[0], Pivot(rows, ["domain"])
    columns = [Column(key[0], key) for key in pivot.columns]
    baselines = {"vs_baseline": baseline} if baseline else {"vs_erm": "ERM", "vs_plain": "plain"}
    kinds = [kind for kind in baselines if any(row.average.differences.get(kind) for row in rows)]
    columns += [Column(f"Avg - {baselines[kind]}", columns[-1].key, kind) for kind in kinds]
    subject = first.metric_title
    if not first.metric.endswith("by_class"):
        subject += " by source domain" if first.is_single_source else " by held-out domain"
    table = _default_table(pivot, subject, columns, style)
    if baseline and kinds:
        table.notes.insert(0, baseline_note(baseline))
    elif "vs_plain" in kinds:
        table.notes.insert(0, f"{_PLAIN} {_CLEANED}" if "vs_erm" in kinds else _PLAIN)
    return table


def noise_table(rows: list[Row], style: Style) -> Table:
    """Return a table with a column for each noise, and one for its drop from clean labels."""
    pivot, columns = Pivot(rows, ["noise"]), []
    for key, entry in pivot.columns.items():
        if not entry.is_mean:
            columns.append(Column(str(entry.row.setting.noise), key))
            if entry.row.setting.noise.rate:
                columns.append(Column("drop", key, "drop"))
    return _default_table(pivot, f"{rows[0].metric_title} by noise, and its drop", columns, style)


def ablation_tables(rows: list[Row], style: Style) -> list[Table]:
    """Return the table of ProtoCollab's ablation, or none if the rows have no ablated variant."""
    rows = [r for r in rows if r.setting.algorithm == "ProtoCollab" and r.metric in TEST_METRICS]
    if all(row.setting.variant == "ProtoCollab" for row in rows):
        return []
    columns = [Column("ID", ("ID",)), Column("OOD", ("OOD",))]
    return [_default_table(Pivot(rows, ["metric"]), "ablation", columns, style, paper.TERMS)]


def _default_table(
    pivot: Pivot, subject: str, columns: list[Column], style: Style, terms: Sequence[str] = ()
) -> Table:
    """Return a table with a line for each method, and the default tables' title and notes.

    For an ablation, ``terms`` of ProtoCollab's loss each get a column that marks where it is on.
    """
    rows = pivot.rows
    titles = {row.data_title for row in rows}
    data = titles.pop() if len(titles) == 1 else rows[0].setting.dataset
    labels, lines = row_labels(rows, with_noise="noise" not in pivot.across), []
    for key, entries in pivot.lines.items():
        # --rename may have merged methods, and one † marks the whole line.
        row = max((e.row for e in entries.values()), key=lambda row: bool(row.outside_knowledge))
        lines.append(pivot.line(key, [labels[row], *paper.term_marks(row.setting.variant, terms)]))
    title = f"{data}: {subject}; {rows[0].selection_title}"
    table = Table(title, ["Algorithm", *terms], columns, lines, style, marks=marks_explained(rows))
    if rows[0].setting.noise.rate and len({row.setting.noise for row in rows}) == 1:
        table.notes.append(f"Labels: {rows[0].setting.noise}.")
    table.notes += setting_notes(rows) + row_notes(rows, row_labels(rows))
    return table


def columns_tables(
    pivot: Pivot, style: Style, baseline: str | None, with_paper: bool = False
) -> list[Table]:
    """Return the table of ``--columns`` and, if its differences do not fit into it, a second."""
    style = style.with_common_trial_count(e.cell for e in pivot.entries)
    label_headings = [*(facet.capitalize() for facet in pivot.down), "Method"]
    lines = []
    for key in pivot.lines:
        lines.append(pivot.line(key))
        if with_paper and (printed := _papers_line(pivot, key)).cells:
            lines.append(printed)
    baseline_name = "the best other" if baseline == BEST else baseline
    is_inline = len(pivot.columns) <= _MAX_INLINE_COLUMNS
    columns = _headed_columns(pivot, is_flat=bool(baseline) and is_inline)
    differences = [column._replace(difference="vs_baseline") for column in columns]
    if baseline and len(columns) == 1:
        columns.append(differences[0]._replace(heading=f"Minus {baseline_name}"))
    elif baseline and is_inline:
        columns += [column._replace(above=f"Minus {baseline_name}") for column in differences]
    notes = [style.cell_legend, *_columns_notes(pivot), *([paper.SOURCE] if with_paper else [])]
    marks = marks_explained(pivot.rows)
    tables = [Table(pivot.title(), label_headings, columns, lines, style, notes, marks)]
    compared = [
        line for line in lines if any("vs_baseline" in c.differences for c in line.cells.values())
    ]
    if compared and not is_inline:
        title = f"Difference from {baseline_name}: {pivot.title()}"
        tables.append(Table(title, label_headings, differences, compared, style))
    if baseline and (is_inline or compared):
        tables[-1].notes.append(baseline_note(baseline))
    return tables


def _headed_columns(pivot: Pivot, is_flat: bool) -> list[Column]:
    """Return the pivot's columns, headed by the facets that vary, on one line if ``is_flat``."""
    values_by_facet = zip(*pivot.columns, strict=True)
    varying = [index for index, values in enumerate(values_by_facet) if len({*values}) > 1]
    columns = []
    for key in pivot.columns:
        values = [key[i] for i in varying or [-1]]
        if is_flat:
            columns.append(Column(", ".join(values), key))
        else:
            columns.append(Column(values[-1], key, above=", ".join(values[:-1])))
    return columns


def _papers_line(pivot: Pivot, key: Key) -> Line:
    """Return a line with the paper's published results for the pivot's line at ``key``."""
    cells = {
        column: cell
        for column, entry in pivot.lines[key].items()
        if entry.cell is entry.row.average and (cell := paper.printed_cell(entry.row))
    }
    return Line([*key[:-1], f"{key[-1]}, paper's figures"], cells, group=key[:-1])


def _columns_notes(pivot: Pivot) -> list[str]:
    """Return the notes on validation labels, on each dataset's settings, and on single rows."""
    rows, notes = pivot.rows, []
    noisy = [row.setting.noise for row in rows if row.setting.noise.rate]
    if len({noise.noisy_val for noise in noisy}) == 1:
        notes.append(f"Validation labels are {'noisy too' if noisy[0].noisy_val else 'clean'}.")
    groups = group_by(rows, lambda row: row.data_title)
    by_title = {title: setting_notes(own) for title, own in groups.items()}
    for note in dict.fromkeys(note for own in by_title.values() for note in own):
        titles = [title for title in by_title if note in by_title[title]]
        notes.append(note if len(titles) == len(by_title) else f"{'; '.join(titles)}: {note}")
    entries = [e for e in pivot.entries if not e.is_mean]
    facets = ["dataset", "noise", "selection"]
    varying = [facet for facet in facets if len({entry.facets[facet] for entry in entries}) > 1]
    labels = {entry.row: ", ".join([entry.row.name, *entry.key(varying)]) for entry in entries}
    return notes + row_notes(rows, labels)
