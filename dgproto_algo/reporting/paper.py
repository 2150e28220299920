"""The paper's Tables 1 to 6, filled with your runs. ``paper_results.csv`` holds its own figures."""

import csv
import functools
from dataclasses import replace
from importlib import resources
from statistics import fmean
from typing import NamedTuple

from dgproto_algo.reporting.cells import Cell, Row, average_of
from dgproto_algo.reporting.notes import marked, marks_explained, row_notes
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.reporting.style import ABSENT, Style, Table
from dgproto_algo.reporting.tables import TERMS, term_marks
from dgproto_algo.spec.rows import Noise, Pairs, pairs_text

TITLES = {
    1: "ablation on PACS, with SWAD",
    2: "collaborative attention under label noise on PACS, with SWAD",
    3: "ID accuracy, with SWAD",
    4: "OOD accuracy, without SWAD",
    5: "OOD accuracy, with SWAD",
    6: "label noise on PACS, with SWAD",
}
TRIALS = 3
_BY_DATASET = (3, 4, 5)
SOURCE = (
    "The paper's figures are copied from Kuo, Yang and Hsu (BMVC 2022), not measured here; "
    "it does not say which spread it gives."
)
_MISPRINT = "It prints ARM's average as 72.71; its columns give 82.71."
_EOA = (("eoa", True), ("members", 6))


class Column(NamedTuple):
    dataset: str
    metric: str
    noise: Noise


class PaperCell(NamedTuple):
    selection: str
    mean: float
    spread: float | None


@functools.cache
def _printed(number: int) -> dict[tuple[str, Column], PaperCell]:
    """Return the cells of one of the paper's tables, by method and column."""
    text = resources.files(__package__).joinpath("paper_results.csv").read_text("utf-8")
    cells = {}
    for row in csv.DictReader(text.splitlines()):
        if int(row["table"]) == number:
            noise = Noise(row["noise_type"], float(row["noise_rate"]))
            cells[row["method"], Column(row["dataset"], row["metric"], noise)] = PaperCell(
                "eoa" if row["method"] == "EoA" else "swad" if row["swad"] == "true" else "iid",
                float(row["mean"]),
                float(row["spread"]) if row["spread"] else None,
            )
    return cells


def _column(row: Row) -> Column:
    return Column(row.setting.dataset, row.metric, replace(row.setting.noise, revision=""))


def matches(number: int, rows: list[Row]) -> list[tuple[Row, PaperCell]]:
    """Return the rows that fill a cell of that table, whatever their recipe, each with its cell."""
    cells = [(row, _printed(number).get((row.setting.variant, _column(row)))) for row in rows]
    found = [(_whole(row), cell) for row, cell in cells if cell and cell.selection == row.selection]
    # EoA's members are runs of ERM too. They fill ERM's cells only where no plain run does.
    plain = {_place(row) for row, _ in found if not row.setting.tuning}
    return [
        (r, cell) for r, cell in found if r.setting.tuning != _EOA[:1] or _place(r) not in plain
    ]


def _whole(row: Row) -> Row:
    """The paper's cells are over all domains, so an average over fewer fills none."""
    if not row.is_partial:
        return row
    lacking = [d for env, d in enumerate(row.setting.domains) if (env,) not in row.held_out]
    return replace(row, average=Cell({}, {}, lacking + row.average.missing), baselines={})


def printed_cell(row: Row) -> PaperCell | None:
    """Return what the paper gives for the row's average, preferring its main tables."""
    if row.setting.tuning or row.is_partial or len(row.held_out[0]) != 1:
        return None
    found = (cell for number in (3, 4, 5, 6, 2, 1) for _, cell in matches(number, [row]))
    return next(found, None)


def _place(row: Row) -> object:
    return row.setting.variant, _column(row), row.setting.recipe


def paper_tables(number: int, rows: list[Row], style: Style, with_paper: bool) -> list[Table]:
    """Return the table once for each recipe, and each copy of the data, among its matches."""
    tables = []
    for recipe, members in (grouped(rows, lambda row: row.setting.recipe) or {(): []}).items():
        copies = {(row.setting.dataset, row.setting.data) for row in members}
        if len(copies) == len({dataset for dataset, _ in copies}):
            tables.append(_table(number, members, recipe, style, with_paper))
            continue
        for data, same in grouped(members, lambda row: row.setting.data).items():
            tables.append(_table(number, same, (*recipe, ("data", data)), style, with_paper))
    return tables


def _label(row: Row) -> str:
    """What sets a row apart from the others of its method gives it a line of its own."""
    setting = row.setting
    own = [p for p in setting.tuning if setting.algorithm != "EoA" or p not in _EOA]
    own += setting.revisions
    if setting.noise.revision:
        own.append(("noise revision", setting.noise.revision))
    return f"{setting.variant} ({pairs_text(tuple(own))})" if own else setting.variant


def _table(number: int, rows: list[Row], recipe: Pairs, style: Style, with_paper: bool) -> Table:
    printed = _printed(number)
    columns = list(dict.fromkeys(column for _, column in printed))
    if number == 6:  # the paper repeats the clean figures for each protocol
        columns = [
            Column("PACS", metric, Noise(kind, rate) if rate else Noise())
            for kind in ("symm_inc", "symm_exc")
            for metric in ("id", "ood")
            for rate in (0, 0.2, 0.4)
        ]
    body = []
    for method in dict.fromkeys(method for method, _ in printed):
        marks = term_marks(method) if number == 1 else []
        lines = grouped([row for row in rows if row.setting.variant == method], _label)
        for label, members in (lines or {method: []}).items():
            ours = {_column(row): row for row in members}
            texts = _our_texts(number, [*map(ours.get, columns)], style)
            body.append([marked(label, members), *marks, *texts])
        if with_paper:
            texts = _printed_texts(number, [printed[method, column] for column in columns], style)
            body.append([f"{method}, paper's figures", *marks, *texts])
    terms = TERMS if number == 1 else ()
    header = ["Method", *terms, *_headings(number, columns)]
    notes = _notes(number, rows, recipe, with_paper)
    title = f"Table {number}: {TITLES[number]}"
    return Table(title, header, body, notes, left=1 + len(terms), marks=marks_explained(rows))


def _laid_out(number: int, texts: list[str], average: str, drops: list[str]) -> list[str]:
    """Add to a line what the paper derives from it: the average, or the drop after each pair."""
    if number in _BY_DATASET:
        return [*texts, average]
    return [*texts[:2], drops[0], *texts[2:], drops[1]] if number == 2 else texts


def _headings(number: int, columns: list[Column]) -> list[str]:
    names = [c.metric.upper() + (f" {c.noise}" if number > 1 else "") for c in columns]
    if number in _BY_DATASET:
        names = [column.dataset for column in columns]
    return _laid_out(number, names, "Avg", ["drop", "drop"])


def _our_texts(number: int, rows: list[Row | None], style: Style) -> list[str]:
    cells = [row.average if row else None for row in rows]
    average = average_of([cell for cell in cells if cell]) if all(cells) else None
    drops = [style.difference(row.difference("drop") if row else None) for row in rows[1::2]]
    return _laid_out(number, [*map(style.cell, cells)], style.cell(average), drops)


def _printed_texts(number: int, cells: list[PaperCell], style: Style) -> list[str]:
    texts, means = [style.number(c.mean, c.spread) for c in cells], [c.mean for c in cells]
    drops = [style.signed(means[noisy] - means[noisy - 1]) for noisy in range(1, len(means), 2)]
    return _laid_out(number, texts, style.number(fmean(means)), drops)


def _notes(number: int, rows: list[Row], recipe: Pairs, with_paper: bool) -> list[str]:
    notes = [f"{ABSENT} stands where there is no finished run."]
    if recipe:
        notes.append(f"Departures from the paper's recipe: {pairs_text(recipe)}.")
    if any(row.average.trials and len(row.average.trials) != TRIALS for row in rows):
        notes.append(f"The paper has {TRIALS} trials in each cell.")
    rows = [replace(row, name=_label(row)) for row in rows]
    notes += row_notes(
        rows, lambda row: f"{_label(row)}, {row.setting.dataset}, {row.setting.noise}"
    )
    if with_paper:
        notes.append(f"{SOURCE} {_MISPRINT}" if number == 5 else SOURCE)
    return notes
