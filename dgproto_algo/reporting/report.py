"""The results below a folder, in every form that users ask for."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dgproto_algo.errors import UserError, unknown
from dgproto_algo.reporting import formats, paper
from dgproto_algo.reporting.cells import METRICS, SPREADS, TEST_METRICS, Row, build_rows
from dgproto_algo.reporting.figures import figures_text
from dgproto_algo.reporting.finding import Found, find_runs
from dgproto_algo.reporting.selection import SELECTIONS, select
from dgproto_algo.reporting.tables import Style, grouped, standard_tables
from dgproto_algo.reporting.tidy import flat, tidy_rows
from dgproto_algo.text import write_csv

Folder = str | os.PathLike[str]
DEFAULT_SELECTIONS = tuple(name for name in SELECTIONS if name != "last")  # and any plugin's


@dataclass(frozen=True)
class Report:
    """All tables or, with ``table``, one of the paper's; ``with_paper`` adds its figures."""

    found: Found
    rows: list[Row]
    style: Style
    table: int | None = None
    with_paper: bool = False

    @classmethod
    def of(
        cls,
        input_dirs: Sequence[Folder],
        selections: Sequence[str],
        style: Style,
        table: int | None = None,
        with_paper: bool = False,
        metrics: Sequence[str] = TEST_METRICS,
        tune: Sequence[str] = (),
    ) -> "Report":
        if style.spread not in SPREADS:
            raise unknown("spread", style.spread, SPREADS)
        metrics = [full for name in metrics for full in _metrics_named(name)]
        for name in metrics:
            if name not in METRICS:
                raise unknown("metric", name, METRICS)
        found, where = (
            find_runs(input_dirs, any("_" in name for name in metrics)),
            ", ".join(map(str, input_dirs)),
        )
        if not found.runs:
            raise UserError(f"there is no finished run in {where}")
        others = sorted({name for run in found.runs for name in run.selections} - {*SELECTIONS})
        selections = [*selections, *others] if selections is DEFAULT_SELECTIONS else selections
        for name in selections:
            if name not in (*SELECTIONS, *others):
                raise unknown("selection", name, [*SELECTIONS, *others])
        rows = build_rows(select(found.runs, tune), metrics)
        rows = [row for row in rows if row.selection in selections]
        if not rows:
            raise UserError(
                f"no run in {where} has {' or '.join(metrics)} for {', '.join(selections)}"
            )
        if table and not with_paper and not paper.matches(table, rows):
            raise UserError(f"no run in {where} belongs to Table {table} ({paper.TITLES[table]})")
        return cls(found, rows, style, table, with_paper)

    def records(self) -> list[dict[str, Any]]:
        if self.table is None:
            return [record for row in self.rows for record in tidy_rows(row, self.style.spread)]
        return [
            tidy_rows(row, self.style.spread)[-1]
            | ({"paper_mean": cell.mean, "paper_spread": cell.spread} if self.with_paper else {})
            for row, cell in paper.matches(self.table, self.rows)
        ]

    def render(self, format: str) -> str:
        if format == "runs":
            return figures_text(run.path for run in self.found.runs)
        if format == "json":
            return json.dumps(self.records(), indent=1, ensure_ascii=False) + "\n"
        if format == "csv":
            records, text = self.records(), io.StringIO()
            lines = [list(map(flat, record.values())) for record in records]
            write_csv(text, list(records[0]) if records else [], lines)
            return text.getvalue()
        if self.table is None:
            tables = standard_tables(self.rows, self.style)
        else:
            tables = paper.paper_tables(self.table, self.rows, self.style, self.with_paper)
        preface = [self._census(), self.style.legend]
        if format == "html":
            return formats.as_html(tables, preface, self._figures())
        writers = {"text": formats.as_text, "markdown": formats.as_markdown}
        return writers.get(format, formats.as_latex)(tables, preface)

    def _census(self) -> str:
        found = self.found
        left_out = {
            "unfinished": found.unfinished,
            "damaged": found.damaged,
            "copied": found.copies,
        }
        counts = " and ".join(f"{len(runs)} {kind}" for kind, runs in left_out.items() if runs)
        return f"{len(self.found.runs)} finished runs" + (
            f"; {counts} left out." if counts else "."
        )

    def _figures(self) -> list[tuple[str, str]]:
        from dgproto_algo.reporting import plots

        rows = [r for r, _ in paper.matches(self.table, self.rows)] if self.table else self.rows
        figures = []
        for (dataset, selection), view in views(rows).items():
            drawn = {
                "Accuracy against noise rate": plots.noise_figure(view, self.style.spread),
                "Difference from ERM": plots.difference_figure(view),
            }
            figures += [
                (f"{name}: {dataset}, {selection}", plots.data_url(figure))
                for name, figure in drawn.items()
                if figure is not None
            ]
        return figures


def _metrics_named(name: str) -> list[str]:
    """``balanced`` stands for OOD's and ID's, and a summary's key for its metric."""
    both = [f"{part}_{name}" for part in TEST_METRICS]
    return both if both[0] in METRICS else [name.removesuffix("_acc")]


def views(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    return grouped(rows, lambda row: (row.setting.dataset, row.selection))
