"""The labels, marks and notes that tables and plots give their rows."""

from collections.abc import Mapping, Sequence

from dgproto_algo.errors import some
from dgproto_algo.reporting.cells import CONFIDENCE, Row
from dgproto_algo.reporting.comparison import BEST
from dgproto_algo.reporting.edges import edges_note
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.spec.rows import Pairs, pairs_text


def baseline_note(baseline: str) -> str:
    """Return the note that explains the differences of ``--baseline``."""
    rival = "the other method with the highest mean" if baseline == BEST else baseline
    family = "all pairs of methods in the column" if baseline == BEST else "the column's tests"
    return (
        f"Differences are from {rival} on the same data and labels. The unit of the pairing is the "
        "trial, after averaging within it. p is a two-sided t-test's, corrected by Holm's method "
        f"for {family}; the {CONFIDENCE:.0%} interval in brackets is not corrected."
    )


def with_dagger(label: str, rows: Sequence[Row]) -> str:
    """Return the label, with a † if one of the rows brings outside knowledge."""
    return f"{label}†" if any(row.outside_knowledge for row in rows) else label


def marks_explained(rows: Sequence[Row]) -> list[str]:
    """Return the footnotes of †: each kind of outside knowledge, and the methods that use it."""
    kinds = dict.fromkeys((kind, row.name) for row in rows for kind in row.outside_knowledge)
    return [
        f"† Brings outside knowledge, {kind}: {'; '.join(name for _, name in pairs)}."
        for kind, pairs in group_by(kinds, lambda pair: pair[0]).items()
    ]


def _common_keys(rows: Sequence[Row]) -> Pairs:
    """Return the keys, with their values, that all of the rows leave out of their names."""
    return tuple(pair for pair in rows[0].shared_keys if all(pair in r.shared_keys for r in rows))


def row_labels(rows: Sequence[Row], with_noise: bool = True) -> dict[Row, str]:
    """Return each row's label: its name, and whatever else tells it from the other rows."""
    common = _common_keys(rows)
    one_noise = len({row.setting.noise for row in rows}) == 1
    one_data = len({row.setting.data for row in rows}) == 1
    labels = {}
    for row in rows:
        parts = [
            with_dagger(row.name, [row]),
            str(row.setting.noise) if with_noise and not one_noise else "",
            pairs_text(tuple(pair for pair in row.shared_keys if pair not in common)),
            "" if one_data else f"data={row.setting.data}",
        ]
        labels[row] = ", ".join(filter(None, parts))
    return labels


def setting_notes(rows: Sequence[Row]) -> list[str]:
    """Return notes on what the names leave out: shared settings, and a recipe's keys."""
    notes = []
    if common := _common_keys(rows):
        notes.append(f"Non-default settings: {pairs_text(common)}.")
    for name, own in group_by(rows, lambda row: row.name).items():
        if pairs := tuple(dict.fromkeys(pair for row in own for pair in row.abridged_keys)):
            notes.append(f"{name}: {pairs_text(pairs)}.")
    return notes


def row_notes(rows: Sequence[Row], labels: Mapping[Row, str]) -> list[str]:
    """Return the notes on missing runs, on caveats, and on picks at the edge of a search range."""
    by_name = group_by(rows, lambda row: row.name)
    incomplete = [row for row in rows if row.average.missing]
    notes = [f"* {labels[row]} lacks {some(row.average.missing, 12)}." for row in incomplete]
    for caveat in dict.fromkeys(caveat for row in rows for caveat in row.caveats):
        concerned = [row for row in rows if caveat in row.caveats]
        whole_methods = {name for name, own in by_name.items() if {*own} <= {*concerned}}
        names = dict.fromkeys(r.name if r.name in whole_methods else labels[r] for r in concerned)
        subject = "All rows" if len(concerned) == len(rows) else "; ".join(names)
        notes.append(f"{subject}: {caveat}.")
    for name, own in by_name.items():
        # The rows of a setting's several metrics have the same picks, which count once.
        picks = {(row.setting, row.selection): row.picks for row in own}
        if text := edges_note([pick.edges for each in picks.values() for pick in each]):
            notes.append(f"{name}: {text}.")
    return list(dict.fromkeys(notes))
