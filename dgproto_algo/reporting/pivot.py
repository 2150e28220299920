"""One table for a paper: a line for each method, and the columns that the user chooses."""

from collections.abc import Sequence
from dataclasses import dataclass

from dgproto_algo.reporting import paper
from dgproto_algo.reporting.cells import Cell, Row, average_of
from dgproto_algo.reporting.naming import noise_title
from dgproto_algo.reporting.notes import (
    comparison_explained,
    marked,
    marks_explained,
    row_notes,
    setting_notes,
)
from dgproto_algo.reporting.order import method_order, noise_order
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.reporting.significance import BEST, Comparison, Contender, compare
from dgproto_algo.reporting.style import ABSENT, Style, Table

FACETS = ("dataset", "noise", "selection", "metric", "domain")
_SELECTIONS = {"iid": "best checkpoint", "swad": "SWAD", "eoa": "EoA", "last": "last step"}
_UNDER_NOISE = "Mean under noise"
_MOST_INLINE = 2  # columns whose differences fit beside them

Key = tuple[str, ...]


@dataclass
class Entry:
    """A cell, with its place by facet. A mean over other cells has the first one's ``row``."""

    row: Row
    place: dict[str, str]
    cell: Cell
    is_mean: bool = False
    comparison: Comparison | None = None


@dataclass
class Pivot:
    """``entries`` are by line and column. A line's key is its group's, and then its method."""

    rows: list[Row]
    across: Sequence[str]
    down: Sequence[str]  # the other facets that vary, and so divide the lines into groups
    columns: list[Key]
    entries: dict[Key, dict[Key, Entry]]

    @classmethod
    def of(cls, rows: list[Row], across: Sequence[str], baseline: str | None = None) -> "Pivot":
        entries = _entries(rows, "domain" in across)
        noisy = {row.setting.noise for row in rows if row.setting.noise.rate}
        if "noise" in across and len({noise.noisy_val for noise in noisy}) == 1:
            under_noise = [entry for entry in entries if entry.row.setting.noise.rate]
            entries += _means(under_noise, "noise", _UNDER_NOISE)
        if "dataset" in across:
            averages = [entry for entry in entries if entry.place["domain"] == _last(entry.row)]
            entries += _means(averages, "dataset", "Avg")
        for column in grouped(entries, lambda entry: (*entry.place.values(),)).values():
            contenders = [
                Contender(e.row.name, e.row.setting.recipe, e.cell.trials) for e in column
            ]
            for entry, found in zip(
                column, compare(contenders, baseline) if baseline else (), strict=False
            ):
                entry.comparison = found
        ranks = _ranks(entries)
        down = [f for f in FACETS[:-1] if f not in across and len(ranks[f]) > 1]

        def key(entry: Entry, facets: Sequence[str]) -> Key:
            return tuple(entry.place[facet] for facet in facets)

        def order(entry: Entry, facets: Sequence[str]) -> list[int]:
            return [ranks[facet].index(entry.place[facet]) for facet in facets]

        by_column = sorted(entries, key=lambda entry: order(entry, across))
        lines: dict[Key, dict[Key, Entry]] = {}
        for entry in sorted(entries, key=lambda e: (order(e, down), method_order(e.row))):
            line = lines.setdefault((*key(entry, down), entry.row.name), {})
            line[key(entry, across)] = entry
        return cls(
            rows, across, down, list(dict.fromkeys(key(e, across) for e in by_column)), lines
        )

    def title(self) -> str:
        """Say what all cells have in common."""
        row, varying = self.rows[0], {*self.across, *self.down}
        kinds = {row.metric_title for row in self.rows}
        what = row.metric_title if len(kinds) == 1 else "Accuracy"
        parts = [what if len({r.task for r in self.rows}) > 1 else f"{what} on {row.task}"]
        if "noise" not in varying and row.setting.noise.rate:
            parts.append(f"noise: {noise_title(row.setting.noise, False)}")
        if "selection" not in varying:
            parts.append(row.selection_title)
        return "; ".join(parts)

    def label(self, line: Key) -> str:
        return marked(line[-1], [entry.row for entry in self.entries[line].values()])


def _last(row: Row) -> str:
    return "Worst" if row.metric == "ood_worst" else "Avg"


def _entries(rows: list[Row], by_domain: bool) -> list[Entry]:
    is_mixed = len({row.setting.noise.noisy_val for row in rows if row.setting.noise.rate}) > 1
    entries = []
    for row in rows:
        place = {
            "dataset": row.task,
            "noise": noise_title(row.setting.noise, is_mixed),
            "selection": _SELECTIONS.get(row.selection, row.selection),
            "metric": row.metric_title.removesuffix(" accuracy"),
        }
        cells = {}
        for domain, heading in row.headings.items() if by_domain else ():
            cells[f"{heading} " if heading == _last(row) else heading] = row.by_domain[domain]
        cells[_last(row)] = row.average
        entries += [Entry(row, place | {"domain": name}, cell) for name, cell in cells.items()]
    return entries


def _means(entries: list[Entry], facet: str, title: str) -> list[Entry]:
    """Average over a facet within each trial, for the methods that have all of its values."""
    means, count = [], len({entry.place[facet] for entry in entries})
    for same in grouped(entries, lambda e: (*(e.place | {facet: title}).values(),)).values():
        for own in grouped(same, lambda entry: entry.row.name).values():
            if len(own) == count > 1:
                cell = average_of([entry.cell for entry in own])
                means.append(Entry(own[0].row, own[0].place | {facet: title}, cell, is_mean=True))
    return means


def _ranks(entries: list[Entry]) -> dict[str, list[str]]:
    """Return each facet's values in order, with any mean last."""
    orders = {
        "dataset": lambda e: (e.is_mean, e.row.rank.get("dataset", 0)),
        "noise": lambda e: (e.is_mean, noise_order(e.row.setting.noise)),
        "selection": lambda e: e.row.rank["selection"],
        "metric": lambda e: e.row.rank["metric"],
        "domain": lambda e: e.place["domain"] == _last(e.row),
    }
    return {
        facet: list(dict.fromkeys(entry.place[facet] for entry in sorted(entries, key=order)))
        for facet, order in orders.items()
    }


def pivot_tables(
    pivot: Pivot, style: Style, baseline: str | None, with_paper: bool = False
) -> list[Table]:
    """Return the table and, if they do not fit into it, another with the differences."""
    style = style.counting_once(e.cell for line in pivot.entries.values() for e in line.values())
    is_inline = baseline and len(pivot.columns) <= _MOST_INLINE
    rival = "the best other" if baseline == BEST else baseline
    table = _frame(pivot, pivot.title())
    gaps = _frame(pivot, f"Difference from {rival}: {pivot.title()}")
    for line, found in pivot.entries.items():
        own, labels = list(map(found.get, pivot.columns)), [*line[:-1], pivot.label(line)]
        cells = [style.cell(entry.cell if entry else None) for entry in own]
        compared = [style.comparison(entry.comparison if entry else None) for entry in own]
        table.add([*labels, *cells, *(compared if is_inline else ())], line[:-1])
        if {*compared} != {ABSENT}:
            gaps.add([*labels, *compared], line[:-1])
        printed = [
            e and not e.is_mean and e.cell is e.row.average and paper.printed_cell(e.row)
            for e in own
        ]
        if with_paper and any(printed):
            texts = [style.number(cell.mean, cell.spread) if cell else ABSENT for cell in printed]
            blanks = [ABSENT] * len(own) if is_inline else []
            table.add([*line[:-1], f"{line[-1]}, paper's figures", *texts, *blanks], line[:-1])
    table.notes = [style.cells_explained, *_notes(pivot), *([paper.SOURCE] if with_paper else [])]
    table.marks = marks_explained(pivot.rows)
    gaps.notes = [comparison_explained(baseline or "")]
    if is_inline:
        table.header = table.flat_header()
        if len(names := table.header[table.left :]) > 1:
            table.above = [""] * len(table.header) + [f"Minus {rival}"] * len(names)
        table.header += names if table.above else [f"Minus {rival}"]
        table.notes += gaps.notes
    return [table, gaps] if gaps.body and not is_inline else [table]


def _frame(pivot: Pivot, title: str) -> Table:
    left = [*(facet.capitalize() for facet in pivot.down), "Method"]
    # A facet with one value is in the title, and needs no level of headings.
    levels = [i for i in range(len(pivot.across)) if len({c[i] for c in pivot.columns}) > 1]
    columns = [[column[i] for i in levels or [-1]] for column in pivot.columns]
    above = [", ".join(column[:-1]) for column in columns]
    table = Table(title, [*left, *(column[-1] for column in columns)], [], [], left=len(left))
    table.above = [""] * len(left) + above if any(above) else []
    return table


def _notes(pivot: Pivot) -> list[str]:
    rows, notes = pivot.rows, []
    noisy = [row.setting.noise for row in rows if row.setting.noise.rate]
    if noisy and len({noise.noisy_val for noise in noisy}) == 1:
        notes.append(f"Validation labels are {'noisy too' if noisy[0].noisy_val else 'clean'}.")
    by_task = grouped(rows, lambda row: row.task)
    each = {task: setting_notes(members) for task, members in by_task.items()}
    for note in dict.fromkeys(note for own in each.values() for note in own):
        tasks = [task for task in each if note in each[task]]
        notes.append(note if len(tasks) == len(each) else f"{'; '.join(tasks)}: {note}")
    places = {
        id(e.row): e.place
        for line in pivot.entries.values()
        for e in line.values()
        if not e.is_mean
    }
    facets = [facet for facet in FACETS[:3] if len({place[facet] for place in places.values()}) > 1]
    return notes + row_notes(
        rows, lambda row: ", ".join([row.name, *(places[id(row)][f] for f in facets)])
    )
