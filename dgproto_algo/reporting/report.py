"""The results below a folder, in every form that users ask for."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dgproto_algo.errors import UserError, unknown
from dgproto_algo.reporting import formats, paper
from dgproto_algo.reporting.cells import METRICS, TEST_METRICS, Row, build_rows
from dgproto_algo.reporting.finding import Found, find_runs
from dgproto_algo.reporting.runs_file import runs_text
from dgproto_algo.reporting.selection import SELECTIONS, select
from dgproto_algo.reporting.tables import Style, standard_tables
from dgproto_algo.reporting.tidy import as_csv, tidy_rows

_WRITERS = {"text": formats.as_text, "markdown": formats.as_markdown, "latex": formats.as_latex}


@dataclass(frozen=True)
class Report:
    """All tables or, with ``table``, one of the paper's; ``with_paper`` adds its results."""

    found: Found
    rows: list[Row]
    style: Style
    table: int | None
    with_paper: bool

    @classmethod
    def of(
        cls,
        input_dirs: Sequence[str | os.PathLike[str]],
        selections: Sequence[str] | None = None,
        style: Style = Style(),  # noqa: B008
        *,
        table: int | None = None,
        with_paper: bool = False,
        metrics: Sequence[str] = TEST_METRICS,
        tune: Sequence[str] = (),
    ) -> "Report":
        """Without ``selections``, take all but ``last``."""
        metrics = [metric for name in metrics for metric in _metrics_named(name)]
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
            return runs_text(self.found.runs)
        if format == "json":
            return json.dumps(self.records(), indent=1, ensure_ascii=False) + "\n"
        if format == "csv":
            return as_csv(self.records())
        rows = self.rows
        if self.table is None:
            tables = standard_tables(rows, self.style)
        else:
            rows = [row for row, _ in paper.matches(self.table, rows)]
            tables = paper.paper_tables(self.table, rows, self.style, self.with_paper)
        preface = [self.found.census(), self.style.legend]
        if format == "html":
            from dgproto_algo.reporting.plots import embedded_figures  # loads matplotlib

            return formats.as_html(tables, preface, embedded_figures(rows, self.style.spread))
        return _WRITERS[format](tables, preface)


def _metrics_named(name: str) -> list[str]:
    """``balanced`` stands for OOD's and ID's, and a summary's key for its metric."""
    if f"ood_{name}" in METRICS:
        return [f"{part}_{name}" for part in TEST_METRICS]
    if (metric := name.removesuffix("_acc")) not in METRICS:
        raise unknown("metric", metric, METRICS)
    return [metric]
