"""Tell the user which finished runs a table or plot leaves out, why, and what to do instead."""

from collections import defaultdict

from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.reporting import paper
from dgproto_algo.reporting.cells import TEST_METRICS, Row
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.reading import FinishedRun
from dgproto_algo.reporting.rules import LeaveOneOut
from dgproto_algo.reporting.selection import Pick
from dgproto_algo.text import counted

_FITTED_ON_ALL = (
    "A head that was fitted to all images has no test accuracy. Its estimates for new domains are "
    'at the end of its out.txt, and under "generalization" in its summary.json. For a row here, '
    "train again with --test_envs DOMAIN"
)
_UNUSED_PAIR = (
    "A run that holds out two domains only serves the selection leave_one_out. These serve no "
    "result: the other runs that it needs are missing, or runs without noisy_val fill its cell. "
    "Finish the sweep, or collect them from a folder of their own"
)
_NO_ACCURACY = (
    "Tables need a run that was tested and did not diverge. Look in its out.txt, and train again "
    "with --test_envs DOMAIN or a lower lr"
)


def warn_of_omitted_runs(runs: list[FinishedRun], picks: list[Pick], rows: list[Row]) -> None:
    """Print a warning for the runs that are behind none of the rows, grouped by the reason."""
    shown = _paths(rows)
    picks_by_path = defaultdict(list)
    for pick in picks:
        if pick.result.accuracies:
            for path in pick.paths:
                picks_by_path[path].append(pick)
    omitted = [run for run in runs if run.path not in shown]
    for reason, same in group_by(
        omitted, lambda run: _reason(run, picks_by_path[run.path])
    ).items():
        paths = some((run.path for run in same), 3)
        warn(f"leaving out {len(same)} of {counted(len(runs), 'finished run')}: {paths}. {reason}")


def check_paper_table(number: int, rows: list[Row], with_paper: bool) -> None:
    """Warn of the runs that the paper's table leaves out; refuse a table that would be empty."""
    table = f"Table {number} ({paper.TITLES[number]})"
    advice = (
        "only the paper's methods, noise and selection for that table. For a table of any runs, "
        "replace --table with --columns, as in --columns metric"
    )
    shown = _paths([row for row, _ in paper.matches(number, rows)])
    if not shown and not with_paper:
        raise UserError(f"no run belongs to {table}, which has {advice}")
    if omitted := sorted(_paths(rows) - shown):
        runs = counted(len(omitted), "finished run")
        warn(f"leaving out {runs}: {some(omitted, 3)}. {table} has {advice}")


def _paths(rows: list[Row]) -> set[str]:
    """Return the paths of the runs behind these rows."""
    return {path for row in rows for pick in row.picks for path in pick.paths}


def _reason(run: FinishedRun, picks: list[Pick]) -> str:
    """Return the reason why a run is not shown, given the picks in which it took part."""
    if picks:
        accuracies = picks[0].result.accuracies
        metric = next((metric for metric in TEST_METRICS if metric in accuracies), "val")
        return (
            "They lack the selection or the metric that is shown. To see them, pass "
            f"--selection {picks[0].selection} --metric {metric}"
        )
    if not run.spec.steps and not run.held_out:
        return _FITTED_ON_ALL
    return _UNUSED_PAIR if LeaveOneOut.is_pair(run) else _NO_ACCURACY
