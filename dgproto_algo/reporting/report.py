"""Turn the runs below some folders into a report, and write it in each format."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dgproto_algo.errors import UserError, unknown, warn
from dgproto_algo.reporting import formats, naming, paper
from dgproto_algo.reporting.cells import METRICS, TEST_METRICS, Row
from dgproto_algo.reporting.comparison import BEST, add_differences
from dgproto_algo.reporting.finding import FoundRuns, find_runs
from dgproto_algo.reporting.layouts import columns_tables, default_tables
from dgproto_algo.reporting.omissions import check_paper_table, warn_of_omitted_runs
from dgproto_algo.reporting.order import row_order
from dgproto_algo.reporting.pivot import Pivot
from dgproto_algo.reporting.pooling import build_rows
from dgproto_algo.reporting.reading import FinishedRun
from dgproto_algo.reporting.rules import SELECTIONS
from dgproto_algo.reporting.selection import Pick, select
from dgproto_algo.reporting.table import Style, Table
from dgproto_algo.reporting.tidy import as_csv, tidy_rows

_WRITERS = {"text": formats.as_text, "markdown": formats.as_markdown, "latex": formats.as_latex}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The values of the flags that shape tables.

    With neither ``columns`` nor ``table``, there is a table for each dataset, selection and metric.
    """

    style: Style = Style()  # noqa: RUF009 (it is frozen)
    columns: Sequence[str] = ()
    table: int | None = None
    paper: bool = False
    caption: str | None = None
    label: str = "tab:results"
    fragment: bool = False
    no_notes: bool = False


@dataclass(frozen=True)
class Report:
    """The runs that were found, and the rows of results that tables and plots show."""

    found: FoundRuns
    rows: list[Row]
    baseline: str | None

    @classmethod
    def of(
        cls,
        input_dirs: Sequence[str | os.PathLike[str]],
        selections: Sequence[str] | None = None,
        *,
        metrics: Sequence[str] | None = None,
        tune: Sequence[str] = (),
        methods: Sequence[str] = (),
        datasets: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        baseline: str | None = None,
        columns: Sequence[str] | None = None,
    ) -> "Report":
        """Read the runs, and make the rows that ``dgproto collect`` shows with these flags.

        ``columns`` are the facets across a single table or plot. It has only the main selection and
        the first metric, unless it has those across or the caller names others.
        """
        all_metrics = [m for name in metrics or TEST_METRICS for m in _metrics_named(name)]
        found = find_runs(input_dirs, from_logits=any("_" in metric for metric in all_metrics))
        picks = select(found.runs, tune)
        all_rows = _ranked_rows(found.runs, picks, selections, all_metrics)

        naming.name_rows(all_rows)
        names = {naming.expand_recipe(old, all_rows): new for old, new in (rename or {}).items()}
        methods = [naming.expand_recipe(name, all_rows) for name in methods]
        baseline = baseline and naming.expand_recipe(baseline, all_rows)
        naming.rename(all_rows, names)

        rows = all_rows
        for kind, asked in (("dataset", datasets), ("method", methods)):
            rows = naming.keep_named(rows, kind, [names.get(name, name) for name in asked])
        rows.sort(key=row_order)
        excluded_by_user = list({*all_rows} - {*rows})
        if baseline is not None:
            baseline = names.get(baseline, baseline)
            _check_baseline(baseline, rows, all_rows)
        add_differences(rows, all_rows, baseline)

        if columns is not None and not selections and "selection" not in columns:
            main = _main_selection(found.runs, rows)
            rows = [row for row in rows if row.selection == main]
        if columns is not None and not metrics and "metric" not in columns:
            first = min(rows, key=lambda row: row.rank["metric"]).metric
            rows = [row for row in rows if row.metric in (first, f"{first}_given")]
        warn_of_omitted_runs(found.runs, picks, rows + excluded_by_user)
        return cls(found, rows, baseline)

    def records(self, layout: Layout) -> list[dict[str, Any]]:
        """Return the records of the CSV, JSON and DataFrame: one for each cell."""
        spread = layout.style.spread
        if layout.table is None:
            return [r for row in self.rows for r in tidy_rows(row, spread, bool(self.baseline))]
        records = []
        for row, printed in paper.matches(layout.table, self.rows):
            records.append(tidy_rows(row, spread)[-1])
            if layout.paper:
                records[-1] |= {
                    "paper_mean": printed and printed.mean,
                    "paper_spread": printed and printed.printed_spread,
                }
        return records

    def render(self, format: str, layout: Layout = Layout()) -> str:
        """Return the report as text in a format: text, markdown, latex, html, csv or json."""
        if layout.table:
            check_paper_table(layout.table, self.rows, layout.paper)
        if format == "json":
            return json.dumps(self.records(layout), indent=1, ensure_ascii=False) + "\n"
        if format == "csv":
            return as_csv(self.records(layout))
        if format == "html":
            return self._page(layout)
        preface = [] if layout.fragment else self._preface(layout)
        return _WRITERS[format](self._tables(layout), preface)

    def _preface(self, layout: Layout) -> list[str]:
        """Return the lines above the tables: the count of runs, and the legend."""
        return [self.found.summary_line(), *([] if layout.columns else [layout.style.legend])]

    def _tables(self, layout: Layout) -> list[Table]:
        """Return the tables that the layout asks for, with its caption, label and notes."""
        style = layout.style
        if layout.columns:
            pivot = Pivot(self.rows, layout.columns, self.baseline)
            tables = columns_tables(pivot, style, self.baseline, layout.paper)
        elif layout.table:
            rows = [row for row, _ in paper.matches(layout.table, self.rows)]
            tables = paper.paper_tables(layout.table, rows, style, layout.paper)
        else:
            tables = default_tables(self.rows, style, self.baseline)
        for number, table in enumerate(tables, 1):
            table.label = layout.label if number == 1 else f"{layout.label}-{number}"
            if layout.fragment and not layout.columns:
                table.notes.insert(0, style.legend)
            if layout.caption and (len(tables) == 1 or (layout.columns and number == 1)):
                table.notes.insert(0, f"{table.title}.")
                table.title = layout.caption
            elif layout.caption and not layout.columns:
                table.title = f"{layout.caption} {table.title}"
        if layout.no_notes:  # but those that explain a mark
            for note in dict.fromkeys(note for table in tables for note in table.notes):
                if not note.startswith("*"):
                    warn(f"left out of the table: {note}")
            for table in tables:
                table.notes = [note for note in table.notes if note.startswith("*")]
        return tables

    def _page(self, layout: Layout) -> str:
        """Return the HTML report. It has menus unless the layout asks for one table."""
        from dgproto_algo.reporting import page, plots  # which load matplotlib

        if layout.columns or layout.table:
            view = page.View(self._tables(layout))
            if layout.columns:
                figure = plots.methods_figure(Pivot(self.rows, layout.columns), notes=False)
                view.figures["Each method's mean and trials"] = figure
            return page.as_html([((), view)], {}, self._preface(layout))
        cells = (cell for row in self.rows for cell in row.cells.values())
        layout = replace(layout, style=layout.style.with_common_trial_count(cells))
        controls = page.controls_of(self.rows, _main_selection(self.found.runs, self.rows))
        views = page.views_of(self.rows, controls, layout.style, self.baseline)
        return page.as_html(views, controls, self._preface(layout))


def _ranked_rows(
    runs: list[FinishedRun], picks: list[Pick], selections: Sequence[str] | None, metrics: list[str]
) -> list[Row]:
    """Return the rows of these selections and metrics, each with its rank among them."""
    if any("id_given" in accuracies for run in runs for accuracies in run.selections.values()):
        metrics = metrics + [f"{metric}_given" for metric in metrics if metric in TEST_METRICS]
    from_callbacks = {name for run in runs for name in run.selections} - {*SELECTIONS}
    known = [*SELECTIONS, *sorted(from_callbacks)]
    selections = selections or [name for name in known if name != "last"]
    for name in selections:
        if name not in known:
            raise unknown("selection", name, known)
    rows = [row for row in build_rows(picks, metrics) if row.selection in selections]
    if not rows:
        warn_of_omitted_runs(runs, picks, rows)
        raise UserError(
            f"no run has the metric {' or '.join(metrics)} "
            f"for the selection {' or '.join(selections)}"
        )
    for row in rows:
        row.rank["selection"] = known.index(row.selection)
        row.rank["metric"] = METRICS.index(row.metric)
    return rows


def _main_selection(runs: list[FinishedRun], rows: list[Row]) -> str:
    """Return the selection that most rows have. A tie goes to the one that ``predict`` uses."""
    records = [run.record for run in runs if run.record and any(run.selections.values())]
    used_to_predict = Counter(record.default_selection for record in records)
    row_counts = Counter(row.selection for row in rows if row.metric == rows[0].metric)
    return max(row_counts, key=lambda name: (row_counts[name], used_to_predict[name]))


def _check_baseline(baseline: str, shown: list[Row], all_rows: list[Row]) -> None:
    """Raise a ``UserError`` unless the baseline is ``best`` or the name of a shown row."""
    if baseline == BEST or any(naming.matches_name(row.name, baseline) for row in shown):
        return
    if any(naming.matches_name(row.name, baseline) for row in all_rows):
        raise UserError(f"the baseline {baseline} is not among --methods or --dataset; add it")
    raise unknown("baseline", baseline, dict.fromkeys([*(row.name for row in shown), BEST]))


def _metrics_named(name: str) -> list[str]:
    """Return the metrics that a name means: ``balanced`` is two, and ``ood_acc`` is ``ood``."""
    if f"ood_{name}" in METRICS:
        return [f"{part}_{name}" for part in TEST_METRICS]
    if (metric := name.removesuffix("_acc")) not in METRICS:
        raise unknown("metric", metric, METRICS)
    return [metric]
