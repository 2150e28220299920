"""Arrange the cells of rows in a grid, with a line for each method, for tables and plots.

A facet is one of the ways in which cells differ: dataset, noise, selection, metric or domain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dgproto_algo.reporting.cells import Cell, Row, average_of
from dgproto_algo.reporting.comparison import compare
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.naming import noise_title
from dgproto_algo.reporting.notes import with_dagger
from dgproto_algo.reporting.order import method_order, noise_order
from dgproto_algo.reporting.table import Line

_ROW_FACETS = ("dataset", "noise", "selection", "metric")  # "domain" varies within a row
_SHORT_NAMES = {"iid": "best checkpoint", "swad": "SWAD", "eoa": "EoA", "last": "last step"}

Key = tuple[str, ...]  # the values of some facets


@dataclass
class Entry:
    """A cell, and its value of each facet. A mean over other cells has the first one's ``row``."""

    row: Row
    facets: dict[str, str]
    cell: Cell
    is_mean: bool = False

    def key(self, names: Sequence[str]) -> Key:
        """Return the entry's values of these facets."""
        return tuple(self.facets[name] for name in names)


class Pivot:
    """A grid of cells, with the facets ``across`` as its columns.

    Attributes:
        down: the other facets that vary, and so divide the lines into groups.
        columns: the first entry of each column, by its values of ``across``.
        lines: the entries by line and column. A line's key is its values of ``down``, and its name.
    """

    def __init__(self, rows: list[Row], across: Sequence[str], baseline: str | None = None) -> None:
        entries = _entries(rows, by_domain="domain" in across)
        noisy = [entry for entry in entries if entry.row.setting.noise.rate]
        if "noise" in across and len({entry.row.setting.noise.noisy_val for entry in noisy}) == 1:
            entries += _means(noisy, "noise", "Mean under noise", baseline)
        if "dataset" in across:
            averages = [e for e in entries if e.facets["domain"] == e.row.average_heading]
            entries += _means(averages, "dataset", "Avg", baseline)
        values = _facet_values(entries)

        def order(entry: Entry, facets: Sequence[str]) -> list[int]:
            return [values[facet].index(entry.facets[facet]) for facet in facets]

        self.rows, self.across = rows, across
        self.down = [f for f in _ROW_FACETS if f not in across and len(values[f]) > 1]
        self.columns: dict[Key, Entry] = {}
        for entry in sorted(entries, key=lambda entry: order(entry, across)):
            self.columns.setdefault(entry.key(across), entry)
        self.lines: dict[Key, dict[Key, Entry]] = {}
        for entry in sorted(entries, key=lambda e: (order(e, self.down), method_order(e.row))):
            line = self.lines.setdefault((*entry.key(self.down), entry.row.name), {})
            line[entry.key(across)] = entry

    @property
    def entries(self) -> list[Entry]:
        """The entries of all lines, in one list."""
        return [entry for line in self.lines.values() for entry in line.values()]

    def title(self) -> str:
        """Return a title with the metric, dataset, noise and selection that all cells share."""
        row, varying = self.rows[0], {*self.across, *self.down}
        kinds = {row.metric_title for row in self.rows}
        what = row.metric_title if len(kinds) == 1 else "Accuracy"
        has_one_dataset = len({row.data_title for row in self.rows}) == 1
        parts = [f"{what} on {row.data_title}" if has_one_dataset else what]
        if "noise" not in varying and row.setting.noise.rate:
            parts.append(f"noise: {noise_title(row.setting.noise, with_validation=False)}")
        if "selection" not in varying:
            parts.append(row.selection_title)
        return "; ".join(parts)

    def line(self, key: Key, labels: list[str] | None = None) -> Line:
        """Return the table line at ``key``. Its default labels are the key, with any † mark."""
        entries = self.lines[key]
        labels = labels or [*key[:-1], with_dagger(key[-1], [e.row for e in entries.values()])]
        return Line(labels, {column: e.cell for column, e in entries.items()}, group=key[:-1])


def _entries(rows: list[Row], by_domain: bool) -> list[Entry]:
    """Return an entry for each row's average and, with ``by_domain``, for each of its domains."""
    noises = {row.setting.noise for row in rows}
    is_mixed = len({noise.noisy_val for noise in noises if noise.rate}) > 1
    titles = {noise: noise_title(noise, with_validation=is_mixed) for noise in noises}
    if len({*titles.values()}) < len(noises):  # as for symm_exc and a plugin's "symmetric"
        titles = {noise: str(noise) for noise in noises}
    entries = []
    for row in rows:
        facets = {
            "dataset": row.data_title,
            "noise": titles[row.setting.noise],
            "selection": _SHORT_NAMES.get(row.selection, row.selection),
            "metric": row.metric_title.removesuffix(" accuracy"),
        }
        if by_domain:
            for domain, heading in row.headings.items():
                # A space keeps a domain or class called "Avg" apart from the average.
                unique = f"{heading} " if heading == row.average_heading else heading
                entries.append(Entry(row, facets | {"domain": unique}, row.by_domain[domain]))
        entries.append(Entry(row, facets | {"domain": row.average_heading}, row.average))
    return entries


def _means(entries: list[Entry], facet: str, heading: str, baseline: str | None) -> list[Entry]:
    """Return entries that average over a facet, for each method that has all of its values."""
    means, count = [], len({entry.facets[facet] for entry in entries})
    other_facets = [other for other in (*_ROW_FACETS, "domain") if other != facet]
    for same in group_by(entries, lambda entry: entry.key(other_facets)).values():
        column = {
            own[0].row: average_of([entry.cell for entry in own])
            for own in group_by(same, lambda entry: entry.row.name).values()
            if count > 1 and len(own) == count
        }
        if baseline:
            compare(column, baseline)
        facets = same[0].facets | {facet: heading}
        means += [Entry(row, facets, cell, is_mean=True) for row, cell in column.items()]
    return means


def _facet_values(entries: list[Entry]) -> dict[str, list[str]]:
    """Return each facet's values in order, with any mean last."""
    orders = {
        "dataset": lambda e: (e.is_mean, e.row.rank.get("dataset", 0)),
        "noise": lambda e: (e.is_mean, noise_order(e.row.setting.noise)),
        "selection": lambda e: e.row.rank["selection"],
        "metric": lambda e: e.row.rank["metric"],
        "domain": lambda e: e.facets["domain"] == e.row.average_heading,
    }
    return {
        facet: list(dict.fromkeys(entry.facets[facet] for entry in sorted(entries, key=order)))
        for facet, order in orders.items()
    }
