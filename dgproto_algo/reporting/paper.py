"""The paper's Tables 1 to 6, filled with your runs. ``paper_results.csv`` holds its own figures."""

import csv
import functools
from dataclasses import dataclass, replace
from importlib import resources
from statistics import fmean

from dgproto_algo.reporting.cells import Cell, Row, average_of
from dgproto_algo.reporting.tables import ABSENT, Style, Table, grouped, row_notes, term_marks
from dgproto_algo.spec.identity import ABLATED, Noise, Pairs, pairs_text

TITLES = {
    1: "ablation on PACS, with SWAD",
    2: "collaborative attention under label noise on PACS, with SWAD",
    3: "ID accuracy, with SWAD",
    4: "OOD accuracy, without SWAD",
    5: "OOD accuracy, with SWAD",
    6: "label noise on PACS, with SWAD",
}
TRIALS = 3
_EOA = (("eoa", True), ("members", 6))


@dataclass(frozen=True)
class Column:
    dataset: str
    metric: str
    noise: Noise


@dataclass(frozen=True)
class PaperCell:
    table: int
    method: str
    selection: str
    column: Column
    mean: float
    spread: float | None


@functools.cache
def paper_cells() -> list[PaperCell]:
    text = resources.files(__package__).joinpath("paper_results.csv").read_text("utf-8")
    return [
        PaperCell(
            int(row["table"]),
            row["method"],
            "eoa" if row["method"] == "EoA" else "swad" if row["swad"] == "true" else "iid",
            Column(
                row["dataset"], row["metric"], Noise(row["noise_type"], float(row["noise_rate"]))
            ),
            float(row["mean"]),
            float(row["spread"]) if row["spread"] else None,
        )
        for row in csv.DictReader(text.splitlines())
    ]


def _column(row: Row) -> Column:
    return Column(row.setting.dataset, row.metric, replace(row.setting.noise, revision=""))


def matches(number: int, rows: list[Row]) -> list[tuple[Row, PaperCell]]:
    """Return the rows that fill a cell of that table, whatever their recipe, each with its cell."""
    cells = {(c.method, c.selection, c.column): c for c in paper_cells() if c.table == number}
    keys = [(row.setting.variant, row.selection, _column(row)) for row in rows]
    found = [(row, cells[key]) for row, key in zip(rows, keys, strict=True) if key in cells]
    # EoA's members are runs of ERM too. They fill ERM's cells only where no plain run does.
    plain = {(cell, row.setting.recipe) for row, cell in found if not row.setting.tuning}
    return [
        (row, cell)
        for row, cell in found
        if row.setting.tuning != _EOA[:1] or (cell, row.setting.recipe) not in plain
    ]


def paper_tables(number: int, rows: list[Row], style: Style, with_paper: bool) -> list[Table]:
    """Return the table once for each recipe, and each copy of the data, among ``rows``."""
    rows = [row for row, _ in matches(number, rows)]
    tables = []
    for recipe, members in (grouped(rows, lambda row: row.setting.recipe) or {(): []}).items():
        copies = {(row.setting.dataset, row.setting.data) for row in members}
        if len(copies) == len({dataset for dataset, _ in copies}):
            tables.append(_table(number, members, recipe, style, with_paper))
            continue
        for data, same in grouped(members, lambda row: row.setting.data).items():
            tables.append(_table(number, same, (*recipe, ("data", data)), style, with_paper))
    return tables


def _tuning(row: Row) -> Pairs:
    """Return what sets a row apart from the others of its method, and so gives it its own line."""
    setting, noise = row.setting, row.setting.noise.revision
    own = tuple(p for p in setting.tuning if setting.algorithm != "EoA" or p not in _EOA)
    return own + setting.revisions + (("noise revision", noise),) * bool(noise)


def _line(method: str, tuning: Pairs) -> str:
    return f"{method} ({pairs_text(tuning)})" if tuning else method


def _table(number: int, rows: list[Row], recipe: Pairs, style: Style, with_paper: bool) -> Table:
    cells = [cell for cell in paper_cells() if cell.table == number]
    columns = list(dict.fromkeys(cell.column for cell in cells))
    if number == 6:  # the paper repeats the clean figures for each protocol
        columns = [
            Column("PACS", metric, Noise(kind, rate) if rate else Noise())
            for kind in ("symm_inc", "symm_exc")
            for metric in ("id", "ood")
            for rate in (0, 0.2, 0.4)
        ]
    lines = grouped(rows, lambda row: (row.setting.variant, _tuning(row)))
    body = []
    for method in dict.fromkeys(cell.method for cell in cells):
        marks = term_marks(method) if number == 1 else []
        for tuning in [tuning for name, tuning in lines if name == method] or [()]:
            ours = {_column(row): row.average for row in lines.get((method, tuning), [])}
            texts = _our_texts(number, [ours.get(column) for column in columns], style)
            body.append([_line(method, tuning), *marks, *texts])
        if with_paper:
            printed = {cell.column: cell for cell in cells if cell.method == method}
            texts = _printed_texts(number, [printed[column] for column in columns], style)
            body.append([f"{method}, paper's figures", *marks, *texts])
    terms = ["main", *ABLATED.values()] if number == 1 else []
    header = ["Method", *terms, *_headings(number, columns)]
    notes = _notes(number, rows, recipe, with_paper)
    return Table(f"Table {number}: {TITLES[number]}", header, body, notes, left=1 + len(terms))


def _headings(number: int, columns: list[Column]) -> list[str]:
    if number in (3, 4, 5):
        return [*(column.dataset for column in columns), "Avg"]
    names = [c.metric.upper() + (f" {c.noise}" if number > 1 else "") for c in columns]
    return [*names[:2], "drop", *names[2:], "drop"] if number == 2 else names


def _our_texts(number: int, cells: list[Cell | None], style: Style) -> list[str]:
    """Add the columns that the paper derives, the average and the drops, within each trial."""
    texts = list(map(style.cell, cells))
    if number in (3, 4, 5):
        known = [cell for cell in cells if cell]
        return [*texts, style.cell(average_of(known) if len(known) == len(cells) else None)]
    if number == 2:
        drops = [style.difference(cell.drop if cell else None) for cell in cells[1::2]]
        return [*texts[:2], drops[0], *texts[2:], drops[1]]
    return texts


def _printed_texts(number: int, cells: list[PaperCell], style: Style) -> list[str]:
    texts, means = [style.figure(c.mean, c.spread) for c in cells], [c.mean for c in cells]
    if number in (3, 4, 5):
        return [*texts, style.figure(fmean(means))]
    if number == 2:
        drops = [style.signed(noisy - clean) for clean, noisy in (means[:2], means[2:])]
        return [*texts[:2], drops[0], *texts[2:], drops[1]]
    return texts


def _notes(number: int, rows: list[Row], recipe: Pairs, with_paper: bool) -> list[str]:
    notes = [f"{ABSENT} stands where there is no finished run."]
    if recipe:
        notes.append(f"Departures from the paper's recipe: {pairs_text(recipe)}.")
    if any(row.average.trials and len(row.average.trials) != TRIALS for row in rows):
        notes.append(f"The paper has {TRIALS} trials in each cell.")
    notes += row_notes(
        rows,
        lambda r: f"{_line(r.setting.variant, _tuning(r))}, {r.setting.dataset}, {r.setting.noise}",
    )
    if with_paper:
        notes.append(
            "The paper's figures are copied from Kuo, Yang and Hsu (BMVC 2022), not measured here; "
            "it does not say which spread it gives."
            + " It prints ARM's average as 72.71; its columns give 82.71."
            * (number == 5)
        )
    return notes
