"""Plots that compare methods. Each function returns None if the rows have nothing to draw."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dgproto_algo.errors import some
from dgproto_algo.reporting.cells import CONFIDENCE, Row
from dgproto_algo.reporting.comparison import BEST
from dgproto_algo.reporting.drawing import grid, series_style, styled
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.notes import marks_explained, row_labels, row_notes
from dgproto_algo.reporting.order import method_order, noise_order
from dgproto_algo.reporting.pivot import Pivot
from dgproto_algo.spec.rows import Noise


def _annotate(figure: Figure, rows: list[Row], title: str, notes: bool) -> Figure:
    """Add the footnotes of † to the figure and, with ``notes``, a title and the rows' notes."""
    lines = marks_explained(rows)
    if notes:
        figure.suptitle(title, fontsize="medium")
        lines += row_notes(rows, row_labels(rows))
    width = int(15 * figure.get_figwidth())
    text = "\n".join(textwrap.fill(line, width) for line in lines)
    figure.text(0.01, 0, text, va="top", fontsize="x-small")
    return figure


def _title(rows: list[Row]) -> str:
    """Return a plot's title, which names the rows' datasets and their selection."""
    return f"{some(dict.fromkeys(row.data_title for row in rows), 2)}; {rows[0].selection_title}"


def _lines_figure(labels: Sequence[str], legend_rows: int = 0) -> tuple[Figure, Any]:
    """Return a figure and its one panel, with a horizontal band for each label from the top.

    The labels stick out until the figure is saved, which is far quicker than a layout engine.
    """
    below, above = 0.55, 0.3 + 0.25 * legend_rows + 0.006 * len(labels)  # the title is at 98%
    height = below + min(0.3 * len(labels) + 0.2, 100) + above
    figure = Figure(figsize=(5, height))
    panel = figure.add_axes((0, below / height, 1, 1 - (below + above) / height))
    panel.set_yticks(range(len(labels)), labels)
    panel.set_ylim(len(labels) - 0.5, -0.5)
    panel.grid(axis="x", alpha=0.25)
    for line in range(1, len(labels), 2):
        panel.axhspan(line - 0.5, line + 0.5, color="0.96", linewidth=0, zorder=0)
    return figure, panel


@styled
def methods_figure(pivot: Pivot, notes: bool = True) -> Figure | None:
    """Draw a dot plot with a line for each method, and on it each column's mean and trials."""
    shown = {
        (line, column): entry.cell
        for line, entries in enumerate(pivot.lines.values())
        for column, entry in entries.items()
        if entry.cell.trials and not entry.is_mean
    }
    if not shown:
        return None
    columns = [column for column in pivot.columns if any(column == own for _, own in shown)]
    labels = [", ".join(pivot.line(line).labels) for line in pivot.lines]
    figure, panel = _lines_figure(labels, math.ceil(len(columns) / 4))
    for index, column in enumerate(columns):
        look = series_style(index)
        shift = 0.7 * ((index + 0.5) / len(columns) - 0.5)  # spreads the columns within a line
        cells = {line + shift: cell for (line, own), cell in shown.items() if own == column}
        means = [cell.mean for cell in cells.values()]
        panel.plot(means, list(cells), ls="", markersize=5, label=", ".join(column), **look)
        trials = [(x, y) for y, cell in cells.items() for x in cell.trials.values()]
        panel.plot(*zip(*trials, strict=True), "|", color=look["color"], markersize=4, alpha=0.6)
    what = some(dict.fromkeys(row.metric_title for row in pivot.rows))
    panel.set_xlabel(f"{what} (%): the mean, and a tick for each trial")
    if len(columns) > 1:
        style = {"frameon": False, "fontsize": "small", "handletextpad": 0, "columnspacing": 0.8}
        panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, **style)
    return _annotate(figure, pivot.rows, pivot.title(), notes)


@styled
def noise_figure(rows: list[Row], spread: str, notes: bool = True) -> Figure | None:
    """Draw accuracy against the noise rate, for one dataset and selection."""
    kinds = {replace(r.setting.noise, rate=0) for r in rows if r.setting.noise.rate}
    rows = [row for row in rows if row.average.trials]
    if not kinds or not rows:
        return None
    metrics, labels = group_by(rows, lambda row: row.metric), row_labels(rows, with_noise=False)
    series = list(dict.fromkeys(labels[row] for row in sorted(rows, key=method_order)))
    down, across = (len(kinds), len(metrics)) if len(metrics) > 1 else (1, len(kinds))
    figure, axes = grid(down, across, width=3.4 * across + 2.2, height=3.2 * down + 0.4)
    places = itertools.product(sorted(kinds, key=noise_order), metrics.values())
    handles = {}
    for (kind, members), panel in zip(places, axes.flat, strict=True):
        shown = [r for r in members if replace(r.setting.noise, rate=0) in (kind, Noise())]
        for label, line in group_by(shown, lambda row: labels[row]).items():
            line.sort(key=lambda row: row.setting.noise.rate)
            handles[label] = panel.errorbar(
                [row.setting.noise.rate for row in line],
                [row.average.mean for row in line],
                [row.average.spread(spread) or 0 for row in line],
                capsize=3,
                **series_style(series.index(label)),
            )
        panel.set_xticks(sorted({row.setting.noise.rate for row in shown}))
        name = f"{kind.kind}, noisy validation" if kind.noisy_val else kind.kind
        panel.set(xlabel=f"noise rate ({name})", ylabel=f"{members[0].metric_title} (%)")
    if len(metrics) == 1:
        limits = [panel.get_ylim() for panel in axes.flat]
        for panel in axes.flat:
            panel.set_ylim(np.min(limits), np.max(limits))
    series = [label for label in series if label in handles]
    figure.legend([handles[s] for s in series], series, loc="outside right center", frameon=False)
    return _annotate(figure, rows, _title(rows), notes)


@styled
def difference_figure(rows: list[Row], baseline: str | None, notes: bool = True) -> Figure | None:
    """Draw the first metric's paired differences from the baseline, or else from ERM."""
    rows = [row for row in rows if row.metric == rows[0].metric]
    kind = "vs_baseline" if baseline else "vs_erm"
    gaps = {row: gap for row in rows if (gap := row.average.differences.get(kind))}
    if not gaps:
        return None
    labels = row_labels(rows)
    figure, panel = _lines_figure([labels[row] for row in gaps])
    for position, gap in enumerate(gaps.values()):
        half_width = None if gap.high is None else gap.high - gap.mean
        panel.errorbar(gap.mean, position, xerr=half_width, capsize=3, **series_style(0))
    panel.axvline(0, color="grey", linewidth=1)
    baseline_name = "the best other" if baseline == BEST else baseline or "ERM"
    what = f"{rows[0].metric_title} minus {baseline_name}'s"
    panel.set_xlabel(f"{what}, in points, with {CONFIDENCE:.0%} interval")
    return _annotate(figure, rows, _title(rows), notes)
