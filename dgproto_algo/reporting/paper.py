"""The paper's Tables 1 to 6, filled with your runs. ``paper_results.csv`` holds its own results."""

import csv
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from statistics import fmean
from typing import NamedTuple

from dgproto_algo.reporting.cells import Cell, Difference, Row, average_of
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.notes import marks_explained, row_notes, with_dagger
from dgproto_algo.reporting.table import ABSENT, Column, Line, Style, Table
from dgproto_algo.spec.protocols import PAPER
from dgproto_algo.spec.rows import ABLATED, Noise, Pairs, pairs_text

TITLES = {
    1: "ablation, with SWAD",
    2: "collaborative attention under label noise, with SWAD",
    3: "ID accuracy, with SWAD",
    4: "OOD accuracy, without SWAD",
    5: "OOD accuracy, with SWAD",
    6: "label noise, with SWAD",
}
TRIALS = 3
TERMS = ("main", *ABLATED.values())  # of ProtoCollab's loss
_BY_DATASET = (3, 4, 5)
SOURCE = (
    "The paper's figures are copied from Kuo, Yang and Hsu (BMVC 2022), not measured here; "
    "it does not say which spread it gives."
)
_MISPRINT = "It prints ARM's average as 72.71; its columns give 82.71."
_EOA = (("eoa", True), ("members", 6))


class Place(NamedTuple):
    """What a column of the paper's tables measures: a metric on a dataset, under some noise."""

    dataset: str
    metric: str
    noise: Noise


@dataclass(eq=False, kw_only=True)
class PaperCell(Cell):
    """A result that the paper prints. It has no trials."""

    printed_mean: float
    printed_spread: float | None = None
    selection: str = ""

    @property
    def mean(self) -> float:
        """The mean accuracy as the paper prints it."""
        return self.printed_mean

    def spread(self, kind: str) -> float | None:
        """Return the spread that the paper prints, whatever ``kind`` is asked for."""
        return self.printed_spread


@functools.cache
def _printed(number: int) -> dict[str, dict[Place, PaperCell]]:
    """Return the cells of one of the paper's tables, by method and place."""
    text = resources.files(__package__).joinpath("paper_results.csv").read_text("utf-8")
    methods: dict[str, dict[Place, PaperCell]] = {}
    for row in csv.DictReader(text.splitlines()):
        if int(row["table"]) == number:
            noise = Noise(row["noise_type"], float(row["noise_rate"]))
            selection = "swad" if row["swad"] == "true" else "iid"
            cells = methods.setdefault(row["method"], {})
            cells[Place(row["dataset"], row["metric"], noise)] = PaperCell(
                printed_mean=float(row["mean"]),
                printed_spread=float(row["spread"]) if row["spread"] else None,
                selection="eoa" if row["method"] == "EoA" else selection,
            )
    return methods


def _place(row: Row) -> Place:
    """Return the row's dataset, metric and noise, which pick a column of the paper's tables."""
    return Place(row.setting.dataset, row.metric, replace(row.setting.noise, revision=""))


def _datasets(number: int) -> list[str]:
    """Return the datasets on which the paper measured that table."""
    return ["PACS", "VLCS"] if number in _BY_DATASET else ["PACS"]


def _is_published(number: int, row: Row) -> bool:
    """Say whether the row is of our loop, the paper's protocol and a dataset of this table."""
    is_our_loop = "harness" not in dict(row.setting.shared)
    is_papers = is_our_loop and row.setting.protocol == PAPER
    return is_papers and row.setting.dataset in _datasets(number)


def _belongs(number: int, row: Row) -> bool:
    """Say whether the paper's table has the row's method, metric, noise and selection."""
    cell = _printed(number).get(row.setting.variant, {}).get(_place(row)._replace(dataset="PACS"))
    return cell is not None and cell.selection == row.selection


def matches(number: int, rows: list[Row]) -> list[tuple[Row, PaperCell | None]]:
    """Return the rows that fill a cell of the paper's table, each with any printed result."""
    rows = [row for row in rows if _belongs(number, row)]
    if number not in _BY_DATASET:  # the runs of Table 3 alone are no study of another dataset
        settings = [row.setting for row in rows]
        studied = {s.dataset for s in settings if s.noise.rate or s.variant != s.algorithm}
        rows = [row for row in rows if row.setting.dataset in {"PACS", *studied}]
    # EoA's members are runs of ERM too. They fill ERM's cells only where no plain run does.
    slots = {row: (row.setting.variant, _place(row), row.setting.shared) for row in rows}
    filled = {slots[row] for row in rows if not row.setting.tuning}
    pairs = []
    for row in rows:
        if row.setting.tuning != _EOA[:1] or slots[row] not in filled:
            printed = _printed(number)[row.setting.variant]
            pairs.append(
                (
                    _requiring_all_domains(row),
                    printed[_place(row)] if _is_published(number, row) else None,
                )
            )
    return pairs


def _requiring_all_domains(row: Row) -> Row:
    """Return the row, with its average emptied if a domain was never held out."""
    if not row.is_partial:
        return row
    lacking = [d for env, d in enumerate(row.setting.domains) if (env,) not in row.held_out]
    return replace(row, average=Cell(missing=lacking + row.average.missing))


def printed_cell(row: Row) -> PaperCell | None:
    """Return the paper's result that compares with the row's average, or None if it has none."""
    if row.setting.tuning or row.is_partial or len(row.held_out[0]) != 1:
        return None
    cells = (cell for number in (3, 4, 5, 6, 2, 1) for _, cell in matches(number, [row]))
    return next(filter(None, cells), None)


def term_marks(variant: str, terms: Sequence[str]) -> list[str]:
    """Return, for each loss term, "x" if this variant of ProtoCollab uses it, and else ""."""
    return ["x" if variant == "ProtoCollab" or term in variant.split("+") else "" for term in terms]


def paper_tables(number: int, rows: list[Row], style: Style, with_paper: bool) -> list[Table]:
    """Return the paper's table ``number`` with these rows, once per shared settings and data copy.

    The paper's results stand only in a table of its own datasets and protocol.
    """

    def table_of(row: Row) -> tuple[Pairs, str, bool]:
        """Return the key of the row's table: shared settings, dataset, and if the paper shows."""
        dataset = "" if number in _BY_DATASET else row.setting.dataset
        return row.setting.shared, dataset, with_paper and _is_published(number, row)

    tables = []
    parts = group_by(rows, table_of) or {((), "", with_paper): []}
    for (shared, _, has_paper_results), members in parts.items():
        copies = {(row.setting.dataset, row.setting.data) for row in members}
        if len(copies) == len({dataset for dataset, _ in copies}):
            tables.append(_table(number, members, shared, style, has_paper_results))
            continue
        for data, of_copy in group_by(members, lambda row: row.setting.data).items():
            tables.append(
                _table(number, of_copy, (*shared, ("data", data)), style, has_paper_results)
            )
    if with_paper and not any(has_paper_results for *_, has_paper_results in parts):
        tables[-1].notes.append("The paper has no figures for this dataset and protocol.")
    return tables


def _label(row: Row) -> str:
    """Return the row's label: its method, with any non-default keys and revisions in brackets."""
    setting = row.setting
    extras = [p for p in setting.tuning if setting.algorithm != "EoA" or p not in _EOA]
    extras += setting.revisions
    if setting.noise.revision:
        extras.append(("noise revision", setting.noise.revision))
    return f"{setting.variant} ({pairs_text(tuple(extras))})" if extras else setting.variant


def _table(number: int, rows: list[Row], shared: Pairs, style: Style, with_paper: bool) -> Table:
    """Return one of the paper's tables, with a line for each of its methods even if not run."""
    datasets = list(dict.fromkeys(row.setting.dataset for row in rows))
    if {*datasets} <= {*_datasets(number)}:
        datasets = _datasets(number)
    lines, terms = [], TERMS if number == 1 else ()
    for method, printed in _printed(number).items():
        marks = term_marks(method, terms)
        by_label = group_by([row for row in rows if row.setting.variant == method], _label)
        for label, members in (by_label or {method: []}).items():
            cells: dict[Hashable, Cell] = {_place(row): row.average for row in members}
            if number in _BY_DATASET and len(cells) == len(datasets):
                cells["Avg"] = average_of(list(cells.values()))
            lines.append(Line([with_dagger(label, members), *marks], cells))
        if with_paper:
            lines.append(Line([f"{method}, paper's figures", *marks], _with_derived(printed)))
    title = f"Table {number}: {TITLES[number]}"
    if number not in _BY_DATASET:
        title += f", on {datasets[0]}"
    if protocol := dict(shared).get("protocol"):
        title += f"; {protocol} protocol"
    columns, notes = _columns(number, datasets), _notes(number, rows, shared, with_paper)
    return Table(title, ["Method", *terms], columns, lines, style, notes, marks_explained(rows))


def _columns(number: int, datasets: list[str]) -> list[Column]:
    """Return the columns of one of the paper's tables, in its order."""
    printed = list(next(iter(_printed(number).values())))
    if number in _BY_DATASET:
        columns = [Column(name, printed[0]._replace(dataset=name)) for name in datasets]
        return [*columns, Column("Avg", "Avg")] if len(columns) > 1 else columns
    places = [place._replace(dataset=datasets[0]) for place in printed]
    if number == 1:
        return [Column(place.metric.upper(), place) for place in places]
    if number == 6:  # the paper repeats the clean results for each kind of noise
        places = [
            Place(datasets[0], metric, Noise(kind, rate) if rate else Noise())
            for kind in ("symm_inc", "symm_exc")
            for metric in ("id", "ood")
            for rate in (0, 0.2, 0.4)
        ]
    columns = []
    for place in places:
        columns.append(Column(f"{place.metric.upper()} {place.noise}", place))
        if number == 2 and place.noise.rate:
            columns.append(Column("drop", place, "drop"))
    return columns


def _with_derived(printed: dict[Place, PaperCell]) -> dict[Hashable, Cell]:
    """Return a method's printed cells, each with its drop from clean labels, and their average."""
    cells: dict[Hashable, Cell] = {}
    for place, cell in printed.items():
        drop = cell.mean - printed[place._replace(noise=Noise())].mean
        cells[place] = replace(cell, differences={"drop": Difference("clean", drop, n=0)})
    return cells | {"Avg": PaperCell(printed_mean=fmean(cell.mean for cell in printed.values()))}


def _notes(number: int, rows: list[Row], shared: Pairs, with_paper: bool) -> list[str]:
    """Return a table's footnotes: missing runs, changed settings, trials, caveats and source."""
    notes = [f"{ABSENT} stands where there is no finished run."]
    if shared:
        notes.append(f"Departures from the paper's protocol: {pairs_text(shared)}.")
    if any(row.average.trials and len(row.average.trials) != TRIALS for row in rows):
        notes.append(f"The paper has {TRIALS} trials in each cell.")
    rows = [replace(row, name=_label(row)) for row in rows]
    labels = {row: f"{row.name}, {row.setting.dataset}, {row.setting.noise}" for row in rows}
    notes += row_notes(rows, labels)
    if with_paper:
        notes.append(f"{SOURCE} {_MISPRINT}" if number == 5 else SOURCE)
    return notes
