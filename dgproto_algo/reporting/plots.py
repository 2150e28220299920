"""Figures, drawn from plain arrays and rows."""

import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from dgproto_algo.errors import some, warn
from dgproto_algo.reporting.cells import Row, method_order, noise_order
from dgproto_algo.reporting.pivot import Pivot
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.reporting.significance import BEST, CONFIDENCE
from dgproto_algo.reporting.tables import labelled, marks_explained, row_notes
from dgproto_algo.spec.rows import Noise
from dgproto_algo.store.folder import CURVE_BOOKKEEPING, Record

_MARKERS = "osD^vP*X<>"
_MISSING_GLYPH = r"Glyph (\d+) .*missing from"

# Matplotlib's own font has no Chinese, Japanese or Korean. It falls back on those installed.
_CJK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Source Han Sans", "WenQuanYi Micro Hei"),
    *("WenQuanYi Zen Hei", "Droid Sans Fallback", "Arial Unicode MS", "Hiragino Sans"),
)
_plain = matplotlib.rc_context(
    {
        "text.parse_math": False,  # a name with dollar signs in it is text
        "font.family": [
            *matplotlib.rcParams["font.family"],
            *sorted({*_CJK_FONTS} & {*get_font_names()}, key=_CJK_FONTS.index),
        ],
        "pdf.fonttype": 42,  # publishers refuse Type 3
        "svg.hashsalt": "dgproto",  # with no date, the same figure is the same file
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)


def _panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _look(index: int) -> dict[str, str]:
    """Return a colour and a marker that together stay distinct for a hundred series."""
    return {"color": f"C{index % 10}", "marker": _MARKERS[(index + index // 10) % 10]}


def _annotate(figure: Figure, rows: list[Row], title: str, notes: bool) -> Figure:
    """Add a title, and below the figure what a table of the same rows would note."""
    lines = marks_explained(rows)
    if notes:
        figure.suptitle(title, fontsize="medium")
        labels = labelled(rows)
        lines += row_notes(rows, lambda row: labels[row.setting])
    width = int(15 * figure.get_figwidth())
    text = "\n".join(textwrap.fill(line, width) for line in lines)
    figure.text(0.01, 0, text, va="top", fontsize="x-small")
    return figure


def _title(rows: list[Row]) -> str:
    return f"{some(dict.fromkeys(row.task for row in rows), 2)}; {rows[0].selection_title}"


def _lines_figure(labels: Sequence[str], legend_rows: int = 0) -> tuple[Figure, Any]:
    """Return a panel with a line for each label, from the top.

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


@_plain
def methods_figure(pivot: Pivot, notes: bool = True) -> Figure | None:
    """Draw a table: on each method's line, each column's mean and its trials."""
    shown = {
        (line, column): entry.cell
        for line, entries in enumerate(pivot.entries.values())
        for column, entry in entries.items()
        if entry.cell.trials and not entry.is_mean
    }
    if not shown:
        return None
    columns = [column for column in pivot.columns if any(column == own for _, own in shown)]
    labels = [", ".join([*line[:-1], pivot.label(line)]) for line in pivot.entries]
    figure, panel = _lines_figure(labels, math.ceil(len(columns) / 4))
    for index, column in enumerate(columns):
        shift, look = 0.7 * ((index + 0.5) / len(columns) - 0.5), _look(index)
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


@_plain
def noise_figure(rows: list[Row], spread: str, notes: bool = True) -> Figure | None:
    """Draw accuracy against the noise rate, for one dataset and selection."""
    kinds = {replace(r.setting.noise, rate=0) for r in rows if r.setting.noise.rate}
    rows = [row for row in rows if row.average.trials]
    if not kinds or not rows:
        return None
    metrics, labels = grouped(rows, lambda row: row.metric), labelled(rows, with_noise=False)
    series = list(dict.fromkeys(labels[row.setting] for row in sorted(rows, key=method_order)))
    shape = (len(kinds), len(metrics)) if len(metrics) > 1 else (1, len(kinds))
    figure, axes = _panels(*shape, 3.4 * shape[1] + 2.2, 3.2 * shape[0] + 0.4)
    places = itertools.product(sorted(kinds, key=noise_order), metrics.values())
    handles = {}
    for (kind, members), panel in zip(places, axes.flat, strict=True):
        shown = [r for r in members if replace(r.setting.noise, rate=0) in (kind, Noise())]
        for label, line in grouped(shown, lambda row: labels[row.setting]).items():
            line.sort(key=lambda row: row.setting.noise.rate)
            handles[label] = panel.errorbar(
                [row.setting.noise.rate for row in line],
                [row.average.mean for row in line],
                [row.average.spread(spread) or 0 for row in line],
                capsize=3,
                **_look(series.index(label)),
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


@_plain
def difference_figure(rows: list[Row], notes: bool = True) -> Figure | None:
    """Draw the first metric's paired differences from the baseline, or else from ERM."""
    rows, baseline = [row for row in rows if row.metric == rows[0].metric], rows[0].baseline
    if baseline:
        gaps = {row.setting: found.difference for row in rows if (found := row.versus[None])}
    else:
        gaps = {row.setting: gap for row in rows if (gap := row.difference("vs_erm"))}
    if not gaps:
        return None
    labels = labelled(rows)
    figure, panel = _lines_figure([labels[setting] for setting in gaps])
    for position, gap in enumerate(gaps.values()):
        half = None if gap.high is None else gap.high - gap.mean
        panel.errorbar(gap.mean, position, xerr=half, capsize=3, **_look(0))
    panel.axvline(0, color="grey", linewidth=1)
    rival = "the best other" if baseline == BEST else baseline or "ERM"
    what = f"{rows[0].metric_title} minus {rival}'s"
    panel.set_xlabel(f"{what}, in points, with {CONFIDENCE:.0%} interval")
    return _annotate(figure, rows, _title(rows), notes)


@_plain
def curves_figure(runs: Sequence[tuple[str, list[Record], Record]]) -> Figure:
    """Draw, for each title, curve and summary's selections, the losses and validation accuracy."""
    figure, axes = _panels(len(runs), 3, 12, 3.2 * len(runs))
    for (title, curve, selections), (terms, loss, accuracy) in zip(runs, axes, strict=True):
        steps = [row["step"] for row in curve]

        def series(name: str, scale: float = 1, curve: list[Record] = curve) -> list[float]:
            return [scale * row.get(name, np.nan) for row in curve]

        for name in dict.fromkeys(name for row in curve for name in row):
            if name not in CURVE_BOOKKEEPING and not name.endswith("_acc") and name != "val_loss":
                terms.plot(steps, series(name), label=name)
        terms.set_yscale("symlog", linthresh=0.1)
        terms.yaxis.set_major_formatter("{x:g}")
        loss.plot(steps, series("val_loss"), marker=".", label="validation loss")
        accuracy.plot(steps, series("val_acc", 100), marker=".", label="validation accuracy")
        if "eoa" in selections:
            accuracy.plot(steps, series("eoa_val_acc", 100), label="moving average")
        if "iid" in selections:
            accuracy.axvline(selections["iid"]["step"], color="grey", ls=":", label="selected")
        if swad := selections.get("swad"):
            name = "SWAD valley" if swad["converged"] else "SWAD (no valley)"
            loss.axvspan(*swad["steps"], color="C2", alpha=0.15, label=name)
            if swad["converged"]:
                loss.axhline(swad["threshold"], color="C2", ls="--", label="threshold")
        for panel, unit in ((terms, "training terms"), (loss, "loss"), (accuracy, "%")):
            panel.set(xlabel="step", ylabel=unit)
            panel.legend(fontsize="x-small", ncols=2 if panel is terms else 1)
        loss.set_title(title)
    return figure


@_plain
def embedding_figure(panels: Sequence[tuple[str, Any, Any]], classes: Sequence[str]) -> Figure:
    """Draw, for each title, points ``[N, 2]`` coloured by their labels."""
    figure, (axes,) = _panels(1, len(panels), 4.5 * len(panels) + 1.3, 4.6)
    for (title, points, labels), panel in zip(panels, axes, strict=True):
        dots = [
            panel.scatter(*points[labels == c].T, s=12, **_look(c)) for c in range(len(classes))
        ]
        panel.set(title=title, xticks=[], yticks=[])
    if len(classes) <= 20:
        figure.legend(dots, classes, loc="outside right center", frameon=False, markerscale=1.5)
    return figure


@_plain
def confusion_figure(counts: Any, classes: Sequence[str], title: str) -> Figure:
    """Draw ``counts[true, predicted]``, each row as shares of its class."""
    side = min(3.5 + 0.3 * len(classes), 18)
    figure, ((panel,),) = _panels(1, 1, side + 1.2, side)
    totals = counts.sum(axis=1, keepdims=True)
    shares = 100 * counts / np.where(totals, totals, np.nan)
    cells = panel.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    if len(classes) <= 100:
        rows = [f"{name} ({total})" for name, total in zip(classes, totals[:, 0], strict=True)]
        panel.set_xticks(
            range(len(classes)), classes, rotation=60, ha="right", rotation_mode="anchor"
        )
        panel.set_yticks(range(len(classes)), rows)
    for row, column in np.argwhere(counts) if len(classes) <= 35 else ():
        share = shares[row, column]
        colour, text = "white" if share > 55 else "black", f"{share:.0f}" if share >= 1 else "<1"
        panel.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")
    panel.set(title=title, xlabel="predicted class", ylabel="true class (images)")
    figure.colorbar(cells, ax=panel, shrink=0.7, label="% of the true class")
    return figure


@_plain
def attention_figure(images: Sequence[Any], gates: Any, titles: Sequence[str]) -> Figure:
    """Draw each image, and below it the image under its spatial gate ``[H, W]``."""
    columns = min(len(images), 6)
    bands = math.ceil(len(images) / columns)
    figure, axes = _panels(2 * bands, columns, 2 * columns + 1.2, 4.3 * bands)
    reach = max(float(np.abs(gates - 1).max()), 1e-3)  # one scale for all, centred on no change
    for panel in axes.flat:
        panel.set_axis_off()
    for index, (image, gate, title) in enumerate(zip(images, gates, titles, strict=True)):
        above, below = axes[2 * (index // columns) :, index % columns][:2]
        above.imshow(image)
        above.set_title(title, fontsize="small")
        box = below.imshow(image.mean(axis=2), cmap="grey", vmin=0, vmax=255).get_extent()
        scale = {"vmin": 1 - reach, "vmax": 1 + reach, "cmap": "coolwarm"}
        layer = below.imshow(gate, extent=box, alpha=0.7, interpolation="bilinear", **scale)
    figure.colorbar(layer, ax=axes, shrink=0.6, label="CBAM's spatial gate (1 = unchanged)")
    return figure


@_plain
def contact_sheet(images: Any, captions: Sequence[str], title: str) -> Figure:
    """Draw uint8 images ``[N, S, S, C]`` in rows, each under its caption."""
    columns = min(len(images), 8)
    rows = math.ceil(len(images) / columns)
    figure, axes = _panels(rows, columns, max(1.7 * columns, 6), 2.1 * rows + 0.4)
    for panel in axes.flat:
        panel.set_axis_off()
    for panel, image, caption in zip(axes.flat, images, captions, strict=False):
        shown = image if image.shape[2] == 3 else image.max(axis=2)
        panel.imshow(shown, cmap="grey", vmin=0, vmax=255)
        panel.set_title(caption, fontsize="x-small")
    figure.suptitle(title)
    return figure


@_plain
def save(figure: Figure, target: Any, format: str | None = None) -> None:
    format = format or Path(target).suffix.lower()[1:]
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(format)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _MISSING_GLYPH)
        figure.savefig(target, format=format, dpi=130, bbox_inches="tight", metadata=undated)
    missing: dict[str, None] = {}
    for warning in caught:
        if found := re.match(_MISSING_GLYPH, str(warning.message)):
            missing[chr(int(found[1]))] = None
        else:
            warn(str(warning.message))
    if missing:
        warn(
            f"the figure's fonts lack {some(missing)}. Install Noto Sans CJK, or name a font in "
            f"matplotlibrc's font.family, and delete {matplotlib.get_cachedir()}/fontlist-*.json"
        )
