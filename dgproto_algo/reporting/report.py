"""The results below a folder, selected once, in every form that users ask for."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dgproto_algo.errors import UserError, unknown, warn
from dgproto_algo.reporting import formats, naming, paper
from dgproto_algo.reporting.cells import METRICS, TEST_METRICS, Row
from dgproto_algo.reporting.finding import Found, find_runs
from dgproto_algo.reporting.order import row_order
from dgproto_algo.reporting.pivot import Pivot, pivot_tables
from dgproto_algo.reporting.pooling import build_rows
from dgproto_algo.reporting.runs_file import runs_text
from dgproto_algo.reporting.selection import SELECTIONS, grouped, select
from dgproto_algo.reporting.significance import BEST, Contender, compare, is_called
from dgproto_algo.reporting.style import Style, Table
from dgproto_algo.reporting.tables import standard_tables
from dgproto_algo.reporting.tidy import as_csv, tidy_rows

_WRITERS = {"text": formats.as_text, "markdown": formats.as_markdown, "latex": formats.as_latex}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The flags that shape tables, under their names.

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
    """The rows that every table and plot shows."""

    found: Found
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
    ) -> "Report":
        """Without ``selections``, take all but ``last``. Either name of a renamed row calls it."""
        metrics = [metric for name in metrics or TEST_METRICS for metric in _metrics_named(name)]
        found = find_runs(input_dirs, from_logits=any("_" in metric for metric in metrics))
        where = ", ".join(map(str, input_dirs))
        if not found.runs:
            raise UserError(f"there is no finished run in {where}")
        if any("id_given" in each for run in found.runs for each in run.selections.values()):
            given = [f"{metric}_given" for metric in metrics if metric in TEST_METRICS]
            metrics = list(dict.fromkeys(metrics + given))
        others = {name for run in found.runs for name in run.selections} - {*SELECTIONS}
        known = [*SELECTIONS, *sorted(others)]
        selections = selections or [name for name in known if name != "last"]
        for name in selections:
            if name not in known:
                raise unknown("selection", name, known)
        rows = [
            r for r in build_rows(select(found.runs, tune), metrics) if r.selection in selections
        ]
        if not rows:
            wanted = f"{' or '.join(metrics)} for {', '.join(selections)}"
            raise UserError(f"no run in {where} has {wanted}")
        for row in rows:
            row.rank = {
                "selection": known.index(row.selection),
                "metric": METRICS.index(row.metric),
            }
        naming.name_rows(rows)
        names = {naming.in_full(old, rows): new for old, new in (rename or {}).items()}
        methods = [naming.in_full(name, rows) for name in methods]
        baseline = baseline and naming.in_full(baseline, rows)
        naming.rename(rows, names)
        before = [row.name for row in rows]
        for kind, asked in (("dataset", datasets), ("method", methods)):
            rows = naming.chosen(rows, kind, [names.get(name, name) for name in asked])
        rows.sort(key=row_order)
        if baseline is not None:
            baseline = names.get(baseline, baseline)
            is_left_out = not any(is_called(row.name, baseline, True) for row in rows)
            if is_left_out and any(is_called(name, baseline, True) for name in before):
                raise UserError(f"the baseline {baseline} is not among --methods or --dataset")
            _add_comparisons(rows, baseline)
        return cls(found, rows, baseline)

    @property
    def main_selection(self) -> str:
        """Of the selections that most rows have, the one by which most runs would predict."""
        usual = Counter(run.record.default_selection for run in self.found.runs if run.record)
        counts = Counter(row.selection for row in self.rows if row.metric == self.rows[0].metric)
        return max(counts, key=lambda name: (counts[name], usual[name]))

    def main(self, selection: bool, metric: bool) -> "Report":
        """Keep only the main selection, or only the first metric, or both."""
        rows, main = self.rows, self.main_selection
        if selection:
            rows = [row for row in rows if row.selection == main]
        if metric:
            first = min(rows, key=lambda row: row.rank["metric"]).metric
            rows = [row for row in rows if row.metric in (first, f"{first}_given")]
        return replace(self, rows=rows)

    def records(self, layout: Layout) -> list[dict[str, Any]]:
        spread = layout.style.spread
        if layout.table is None:
            return [record for row in self.rows for record in tidy_rows(row, spread)]
        return [
            tidy_rows(row, spread)[-1]
            | ({"paper_mean": cell.mean, "paper_spread": cell.spread} if layout.paper else {})
            for row, cell in paper.matches(layout.table, self.rows)
        ]

    def render(self, format: str, layout: Layout = Layout()) -> str:
        if layout.table and not layout.paper and not paper.matches(layout.table, self.rows):
            raise UserError(
                f"no run belongs to Table {layout.table} ({paper.TITLES[layout.table]})"
            )
        if format == "runs":
            return runs_text(self.found.runs)
        if format == "json":
            return json.dumps(self.records(layout), indent=1, ensure_ascii=False) + "\n"
        if format == "csv":
            return as_csv(self.records(layout))
        if format == "html":
            return self._page(layout)
        preface = [] if layout.fragment else self._preface(layout)
        return _WRITERS[format](self._tables(layout), preface)

    def _preface(self, layout: Layout) -> list[str]:
        return [self.found.census(), *([] if layout.columns else [layout.style.legend])]

    def _tables(self, layout: Layout) -> list[Table]:
        style = layout.style
        if layout.columns:
            pivot = Pivot.of(self.rows, layout.columns, self.baseline)
            tables = pivot_tables(pivot, style, self.baseline, layout.paper)
        elif layout.table:
            rows = [row for row, _ in paper.matches(layout.table, self.rows)]
            tables = paper.paper_tables(layout.table, rows, style, layout.paper)
        else:
            tables = standard_tables(self.rows, style)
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
            for note in dict.fromkeys(n for table in tables for n in table.notes if n[0] != "*"):
                warn(f"left out of the table: {note}")
            return [replace(t, notes=[n for n in t.notes if n[0] == "*"]) for t in tables]
        return tables

    def _page(self, layout: Layout) -> str:
        from dgproto_algo.reporting import page, plots  # which load matplotlib

        if layout.columns or layout.table:
            view = page.View(self._tables(layout))
            if layout.columns:
                figure = plots.methods_figure(Pivot.of(self.rows, layout.columns), notes=False)
                view.figures["Each method's mean and trials"] = figure
            return page.as_html(iter([((), view)]), {}, self._preface(layout))
        cells = (cell for row in self.rows for cell in (*row.by_domain.values(), row.average))
        layout = replace(layout, style=layout.style.counting_once(cells))
        controls = page.controls_of(self.rows, self.main_selection)
        views = page.views_of(self.rows, controls, layout.style, self.baseline)
        options = {name: list(options) for name, options in controls.items()}
        return page.as_html(views, options, self._preface(layout))


def _add_comparisons(rows: list[Row], baseline: str) -> None:
    """Fill in ``versus``. Each column of rows on the same data and labels is a family of tests."""
    if baseline != BEST and not any(is_called(row.name, baseline, True) for row in rows):
        raise unknown("baseline", baseline, dict.fromkeys([*(row.name for row in rows), BEST]))
    for same in grouped(rows, lambda r: (r.task, r.setting.noise, r.selection, r.metric)).values():
        for domain in [*dict.fromkeys(name for row in same for name in row.by_domain), None]:
            having = [row for row in same if domain is None or domain in row.by_domain]
            column = [Contender(r.name, r.setting.recipe, r.cell(domain).trials) for r in having]
            for row, found in zip(having, compare(column, baseline), strict=True):
                row.baseline, row.versus[domain] = baseline, found


def _metrics_named(name: str) -> list[str]:
    """``balanced`` stands for OOD's and ID's, and a summary's key for its metric."""
    if f"ood_{name}" in METRICS:
        return [f"{part}_{name}" for part in TEST_METRICS]
    if (metric := name.removesuffix("_acc")) not in METRICS:
        raise unknown("metric", metric, METRICS)
    return [metric]
