"""The tables that the README and the docs print, made from the runs files in this folder."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

from dgproto_algo.reporting.cells import Cell, Row, average_of, build_rows, paired
from dgproto_algo.reporting.finding import find_runs
from dgproto_algo.reporting.paper import matches
from dgproto_algo.reporting.reading import FinishedRun
from dgproto_algo.reporting.selection import select
from dgproto_algo.reporting.tables import Style

RESULTS = Path(__file__).parent
TUNED = (
    *("weight_decay", "sam_rho", "gce_q", "sce_alpha", "elr_lambda", "nlnl_negatives"),
    *("forget_rate", "dividemix_lambda_u", "lambda_margin"),
)
RECIPE = "`--recipe robust`"
NOISE = {
    "none": "Clean",
    "symm_exc": "40% symmetric",
    "pair": "40% pair",
    "instance": "40% instance",
}
SELECTIONS = {"iid": "best checkpoint", "swad": "SWAD", "eoa": "EoA"}
STYLE = Style("sem")

Cells = dict[str, dict[str, Cell]]  # by row and column


@functools.cache
def runs_of(grid: str) -> list[FinishedRun]:
    return find_runs(RESULTS.glob(f"{grid}.runs.jsonl*")).runs


def rows_of(grid: str, selection: str | None, metric: str, tuned: bool = False) -> list[Row]:
    """Refuse a grid that lacks runs."""
    runs = runs_of(grid)
    keys = {key for run in runs for key, _ in (*run.setting.method, *run.setting.recipe)}
    rows = build_rows(select(runs, keys & {*TUNED} if tuned else ()), [metric])
    rows = [row for row in rows if selection in (None, row.selection)]
    lacking = [what for row in rows for what in row.average.missing]
    if lacking:
        raise ValueError(f"{grid} lacks runs: {lacking[0]}")
    return rows


def arranged(rows: list[Row], name: Callable[[Row], str], column: Callable[[Row], str]) -> Cells:
    cells: Cells = {}
    for row in rows:
        if cells.setdefault(name(row), {}).setdefault(column(row), row.average) is not row.average:
            raise ValueError(f"two settings would share the cell {name(row)}, {column(row)}")
    return cells


def markdown(corner: str, lines: Mapping[str, Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(column for line in lines.values() for column in line))
    body = [[name, *(line.get(c, "") for c in columns)] for name, line in lines.items()]
    rows = [f"| {' | '.join(row)} |\n" for row in [[corner, *columns], *body]]
    return "".join([rows[0], "|---" + "|--:" * len(columns) + "|\n", *rows[1:]])


def figure(cell: Cell) -> str:
    return STYLE.number(cell.mean, cell.spread(STYLE.spread))


def gap(cell: Cell, base: Cell) -> str:
    return STYLE.difference(paired(cell, base)).rpartition(" (")[0]


def texts(cells: Cells) -> dict[str, dict[str, str]]:
    return {name: {c: figure(cell) for c, cell in line.items()} for name, line in cells.items()}


def is_cleaned(row: Row) -> bool:
    return ("clean_labels", True) in row.setting.method


def method_name(row: Row) -> str:
    return RECIPE if is_cleaned(row) else row.setting.algorithm


def comparison(grid: str, metric: str, selection: str = "eoa") -> Cells:
    """Return each tuned method's cells by noise, and their mean over the noisy settings."""
    rows = rows_of(grid, selection, metric, tuned=True)
    rows.sort(key=lambda row: (is_cleaned(row), list(NOISE).index(row.setting.noise.type)))
    cells = arranged(rows, method_name, lambda row: NOISE[row.setting.noise.type])
    for line in cells.values():
        line["Mean under noise"] = average_of([line[c] for c in line if c != NOISE["none"]])
    return cells


def human_labels() -> Cells:
    def column(row: Row) -> str:
        return f"`{dict(row.setting.recipe)['label_column']}`"

    rows = sorted(rows_of("noise_cifar10n", "eoa", "id", tuned=True), key=is_cleaned)
    return arranged(rows, method_name, column)


def ranked(cells: Cells, with_gaps: bool = True) -> str:
    """Mark each column's best, and compare the recipe with that column's best baseline."""
    lines, last = texts(cells), {}
    for column in cells[RECIPE]:
        order = sorted(cells, key=lambda name: -fmean(cells[name][column].trials.values()))
        lines[order[0]][column] = f"**{lines[order[0]][column]}**"
        rival = next(name for name in order if name != RECIPE)
        last[column] = gap(cells[RECIPE][column], cells[rival][column])
    return markdown("Method", lines | ({"Recipe minus best baseline": last} if with_gaps else {}))


def ablation() -> str:
    terms = {"main": "CBAM", "main+margin": "CBAM and margin", "main+collab": "CBAM and collab"}
    terms |= {"main+collab+margin": "CBAM, margin and collab", "ERM": "ERM"}
    found = {
        terms[row.setting.variant]: row.average for row in rows_of("noise_ablation", "eoa", "ood")
    }
    lines = {
        name: {"OOD": figure(cell), "Minus ERM": "" if name == "ERM" else gap(cell, found["ERM"])}
        for name, cell in found.items()
    }
    return markdown("Trained with", lines)


def selection_cost() -> str:
    """Keep a row with ``swad_loss`` for SWAD alone: the other selections do not depend on it."""
    found = {}
    for row in rows_of("noise_selection", None, "ood") + rows_of("noise_selection", None, "id"):
        by_error = ("swad_loss", "error") in row.setting.method
        if row.selection == "swad" or (row.selection in SELECTIONS and not by_error):
            key = row.setting.algorithm, row.selection, by_error, row.metric
            found[*key, row.setting.noise.noisy_val] = row.average
    lines: dict[str, dict[str, str]] = {}
    for (algorithm, selection, by_error, metric, noisy), cell in sorted(found.items()):
        if noisy:
            name = f"{algorithm}, {SELECTIONS[selection]}"
            if by_error:
                name += " by the error"
            change = gap(cell, found[algorithm, selection, False, metric, False])
            lines[name] = lines.get(name, {}) | {
                metric.upper(): figure(cell),
                f"Change in {metric.upper()} from noisy validation": change,
            }
    return markdown("Selection", lines)


def by_domain(row: Row) -> dict[str, str]:
    return {column: figure(cell) for column, cell in (row.by_domain | {"Avg": row.average}).items()}


def with_noise(row: Row) -> str:
    return f"{method_name(row)}, {NOISE[row.setting.noise.type].lower()}"


def fine_tuning(metric: str) -> str:
    lines = {
        f"{with_noise(row)}, {title}": by_domain(row)
        for selection, title in SELECTIONS.items()
        for row in sorted(
            rows_of("pacs_finetune", selection, metric),
            key=lambda row: (row.setting.noise.rate, is_cleaned(row)),
        )
    }
    return markdown(f"{metric.upper()} accuracy", lines)


def beside_the_paper() -> str:
    style = Style(digits=2)
    ours, printed = {}, {}
    for table, metric in ((5, "ood"), (3, "id")):
        [(row, cell)] = matches(table, rows_of("pacs_resnet50", "swad", metric))
        column = f"{metric.upper()} (its Table {table})"
        ours[column] = style.number(row.average.mean)
        printed[column] = style.number(cell.mean, cell.spread)
    return markdown(
        "ProtoCollab", {"The paper, three trials": printed, "Ours, one short trial": ours}
    )


def resnet50() -> str:
    lines = {
        f"{metric.upper()}, {SELECTIONS[selection]}": by_domain(row)
        for selection in ("swad", "iid")
        for metric in ("ood", "id")
        for row in rows_of("pacs_resnet50", selection, metric)
    }
    return markdown("ProtoCollab", lines)


TABLES: dict[str, Callable[[], str]] = {
    "headline": lambda: ranked(comparison("noise_pacs", "ood"), with_gaps=False),
    "pacs_ood": lambda: ranked(comparison("noise_pacs", "ood")),
    "pacs_id": lambda: ranked(comparison("noise_pacs", "id")),
    "office": lambda: ranked(comparison("noise_office", "ood")),
    "cifar10n": lambda: ranked(human_labels()),
    "ablation": ablation,
    "selection": selection_cost,
    "paper": beside_the_paper,
    "resnet50": resnet50,
    "finetune_ood": lambda: fine_tuning("ood"),
    "finetune_id": lambda: fine_tuning("id"),
}
