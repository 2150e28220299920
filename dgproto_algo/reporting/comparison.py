"""Choose each row's baselines, and store the paired differences from them in its cells.

The kinds of baseline have the names of their columns in the CSV:

- ``vs_baseline``: the row that ``--baseline`` names, or the best other row.
- ``vs_erm``: ERM on the same data, labels and protocol, cleaned alike.
- ``vs_plain``: the same algorithm, uncleaned and at its own defaults.
- ``drop``: the same setting on clean labels.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from dgproto_algo.errors import UserError, some
from dgproto_algo.hparams.spec import Role
from dgproto_algo.reporting.cells import CONFIDENCE, Cell, Difference, Row
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.naming import matches_name
from dgproto_algo.spec.rows import Setting

BEST = "best"


def add_differences(rows: list[Row], all_rows: list[Row], baseline: str | None) -> None:
    """Store in the cells of ``rows`` their paired differences from each kind of baseline.

    The baselines that need no flag may be any of ``all_rows``, even those that are not shown.
    """
    for row, kind, control in _automatic_baselines(rows, all_rows):
        for domain, cell in row.cells.items():
            cell.differences[kind] = paired_difference(cell, control.cells[domain], control.name)
    if baseline:
        tables = group_by(rows, lambda r: (r.data_title, r.setting.noise, r.selection_and_metric))
        for table in tables.values():
            for domain in dict.fromkeys(domain for row in table for domain in row.cells):
                compare({row: row.cells[domain] for row in table if domain in row.cells}, baseline)


def compare(column: dict[Row, Cell], baseline: str) -> None:
    """Store in each cell of a column its t-test against the baseline's cell, as ``vs_baseline``.

    ``baseline`` is a method's name, or ``best`` for the best other cell. Holm's correction is for
    every test that could have been shown, which for ``best`` means all pairs of rows.
    """
    rivals = {}
    for row in column:
        named = _baseline_rows(baseline, row, list(column))
        rivals[row] = [other for other in named if other is not row and column[other].trials]
    gaps = {
        (row, rival): paired_difference(column[row], column[rival], rival.name)
        for row in column
        for rival in rivals[row]
    }
    p_values = {
        frozenset(pair): gap.p_uncorrected
        for pair, gap in gaps.items()
        if gap and gap.p_uncorrected is not None
    }
    corrected = dict(zip(p_values, holm(list(p_values.values())), strict=True))
    for row, cell in column.items():
        best = max(rivals[row], key=lambda r: fmean(column[r].trials.values()), default=None)
        if best and (gap := gaps[row, best]):
            p_value = corrected.get(frozenset((row, best)))
            cell.differences["vs_baseline"] = replace(gap, p_value=p_value)


def paired_difference(cell: Cell, other: Cell, baseline: str) -> Difference | None:
    """Return the paired t-test of ``cell`` minus ``other``, or None if they share no trial."""
    gaps = [x - other.trials[trial] for trial, x in cell.trials.items() if trial in other.trials]
    if len(gaps) < 2:
        return Difference(baseline, gaps[0], n=1) if gaps else None
    from scipy.special import stdtr, stdtrit  # scipy.stats.t, which takes a second to import

    n, mean = len(gaps), fmean(gaps)
    standard_error = stdev(gaps) / math.sqrt(n)
    half_width = float(stdtrit(n - 1, (1 + CONFIDENCE) / 2)) * standard_error
    p = 2 * float(stdtr(n - 1, -abs(mean) / standard_error)) if standard_error else float(mean == 0)
    low, high = mean - half_width, mean + half_width
    return Difference(baseline, mean, n, low=low, high=high, p_uncorrected=p)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values after Holm's correction for multiple tests, in the same order."""
    corrected, highest_so_far = [0.0] * len(p_values), 0.0
    lowest_first = sorted(range(len(p_values)), key=lambda index: p_values[index])
    for rank, index in enumerate(lowest_first):
        bonferroni = min(1.0, (len(p_values) - rank) * p_values[index])
        corrected[index] = highest_so_far = max(highest_so_far, bonferroni)
    return corrected


def _baseline_rows(baseline: str, row: Row, column: list[Row]) -> list[Row]:
    """Return the rows of the column that ``--baseline`` names, to compare ``row`` with.

    If several have that name, the one with the same shared settings as ``row`` is meant.
    """
    if baseline == BEST:
        return column
    named = [other for other in column if matches_name(other.name, baseline, with_keys=False)]
    named = named or [other for other in column if matches_name(other.name, baseline)]
    if len(named) < 2:
        return named
    alike = [other for other in named if other.setting.shared == row.setting.shared]
    if len(alike) > 1:
        names = some(repr(other.name) for other in alike)
        raise UserError(
            f"--baseline {baseline} could be {names}; give one of these names in full, "
            "or let --tune KEY choose among them"
        )
    if alike and alike != [row]:
        return alike
    return [other for other in named if other.name == baseline]


def _automatic_baselines(rows: list[Row], all_rows: list[Row]) -> Iterator[tuple[Row, str, Row]]:
    """Yield ``(row, kind, baseline row)`` for the kinds ``vs_erm``, ``vs_plain`` and ``drop``."""
    by_setting = {(row.setting, row.selection_and_metric): row for row in all_rows}
    # ERM's revision has nothing to do with another algorithm's. The latest is the control.
    erm = {
        (_without_revision(row.setting, "algorithm"), row.selection_and_metric): row
        for row in sorted(all_rows, key=_algorithm_revision)
        if row.setting.algorithm == "ERM"
    }
    erm_keys = {key for setting, _ in erm for key, _ in setting.method}  # its callbacks'
    for row in rows:
        setting = row.setting
        averaged_alike, cleaned_alike = _matching_erm_settings(setting, erm_keys)
        plain = replace(_without_revision(setting, "judge"), method=setting.keys_of(Role.AVERAGING))
        view = row.selection_and_metric
        controls = {
            "vs_erm": erm.get((averaged_alike, view)) or erm.get((cleaned_alike, view)),
            "vs_plain": by_setting.get((plain, view)),
            "drop": by_setting.get((row.without_noise, view)),
        }
        for kind, control in controls.items():
            # Averages over different classes are not compared.
            if control and control is not row and control.cells.keys() == row.cells.keys():
                yield row, kind, control


def _matching_erm_settings(setting: Setting, erm_keys: set[str]) -> tuple[Setting, Setting]:
    """Return ERM's settings to compare with: cleaned and averaged alike, and only cleaned alike."""
    keys = erm_keys | dict(setting.keys_of(Role.CALLBACK, Role.AVERAGING)).keys()
    alike = [(key, value) for key, value in setting.method if key in keys and key != "members"]
    erm = replace(_without_revision(setting, "algorithm"), algorithm="ERM")
    return replace(erm, method=tuple(alike)), replace(erm, method=setting.keys_of(Role.CALLBACK))


def _without_revision(setting: Setting, part: str) -> Setting:
    """Return the setting without the revision of one part, such as ``algorithm``."""
    kept = tuple(pair for pair in setting.revisions if not pair[0].startswith(f"{part} "))
    return replace(setting, revisions=kept)


def _algorithm_revision(row: Row) -> int:
    """Return the revision of the row's algorithm, or 0 if it is mixed."""
    text = dict(row.setting.revisions).get("algorithm revision", "1")
    return int(text) if text.isdecimal() else 0
