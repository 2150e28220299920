"""The labels, marks and notes that tables and figures give their rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from dgproto_algo.errors import some
from dgproto_algo.reporting.cells import Row
from dgproto_algo.reporting.edges import edges_text
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.reporting.significance import BEST, CONFIDENCE
from dgproto_algo.spec.rows import Setting, pairs_text


def comparison_explained(baseline: str) -> str:
    rival, family = baseline, "the column's tests"
    if baseline == BEST:
        rival, family = (
            "the other method with the highest mean",
            "all pairs of methods in the column",
        )
    return (
        f"Differences are from {rival} on the same data and labels. The unit of the pairing is the "
        "trial, after averaging within it. p is a two-sided t-test's, corrected by Holm's method "
        f"for {family}; the {CONFIDENCE:.0%} interval in brackets is not corrected."
    )


def marked(label: str, rows: Sequence[Row]) -> str:
    return f"{label}†" if any(row.outside_knowledge for row in rows) else label


def marks_explained(rows: Sequence[Row]) -> list[str]:
    kinds = dict.fromkeys((kind, row.name) for row in rows for kind in row.outside_knowledge)
    return [
        f"† Brings outside knowledge, {kind}: {'; '.join(name for _, name in pairs)}."
        for kind, pairs in grouped(kinds, lambda pair: pair[0]).items()
    ]


def labelled(rows: Sequence[Row], with_noise: bool = True) -> dict[Setting, str]:
    """Add to each row's name whatever else tells it from these others."""
    common = set.intersection(*({*row.shared} for row in rows))
    one_noise = len({row.setting.noise for row in rows}) == 1
    one_data = len({row.setting.data for row in rows}) == 1
    labels = {}
    for row in rows:
        parts = [
            marked(row.name, [row]),
            str(row.setting.noise) if with_noise and not one_noise else "",
            pairs_text(tuple(pair for pair in row.shared if pair not in common)),
            "" if one_data else f"data={row.setting.data}",
        ]
        labels[row.setting] = ", ".join(filter(None, parts))
    return labels


def setting_notes(rows: Sequence[Row]) -> list[str]:
    """Say what the names leave out: the settings that all rows share, and a recipe's keys."""
    notes = []
    if common := tuple(pair for pair in rows[0].shared if all(pair in r.shared for r in rows)):
        notes.append(f"Non-default settings: {pairs_text(common)}.")
    for name, own in grouped(rows, lambda row: row.name).items():
        if pairs := tuple(dict.fromkeys(pair for row in own for pair in row.abridged)):
            notes.append(f"{name}: {pairs_text(pairs)}.")
    return notes


def row_notes(rows: Sequence[Row], label: Callable[[Row], str]) -> list[str]:
    """Say which runs are missing, and each caveat once, with the rows or methods it concerns."""
    by_name = grouped(rows, lambda row: row.name)
    concerned: dict[str, list[Row]] = defaultdict(list)
    notes: dict[str, None] = {}
    for row in rows:
        if row.average.missing:
            notes[f"* {label(row)} lacks {some(row.average.missing, 12)}."] = None
        for caveat in row.caveats:
            concerned[caveat].append(row)
    for caveat, those in concerned.items():
        whole = {
            n for n, own in grouped(those, lambda r: r.name).items() if len(own) == len(by_name[n])
        }
        labels = dict.fromkeys(row.name if row.name in whole else label(row) for row in those)
        notes[f"{'All rows' if len(those) == len(rows) else '; '.join(labels)}: {caveat}."] = None
    for name, own in by_name.items():
        picks = {(r.setting, r.selection): r.edges for r in own}  # which all metrics share
        if text := edges_text([edges for each in picks.values() for edges in each]):
            notes[f"{name}: {text}."] = None
    return list(notes)
