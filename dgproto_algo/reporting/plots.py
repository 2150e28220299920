"""Figures, drawn from plain arrays and rows."""

import base64
import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from dgproto_algo.errors import some, warn
from dgproto_algo.reporting.cells import CONFIDENCE, Row
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.reporting.tables import labelled, row_notes, views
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


def _annotate(figure: Figure, rows: list[Row]) -> None:
    """Add a title, and below the figure what a table of the same rows would note."""
    figure.suptitle(f"{rows[0].setting.dataset}; {rows[0].selection_title}")
    labels, _ = labelled([row.setting for row in rows])
    width = int(15 * figure.get_figwidth())
    notes = [textwrap.fill(note, width) for note in row_notes(rows, lambda r: labels[r.setting])]
    figure.text(0.01, 0, "\n".join(notes), va="top", fontsize="x-small")


@_plain
def noise_figure(rows: list[Row], spread: str) -> Figure | None:
    """Draw accuracy against the noise rate, for one dataset and selection."""
    kinds = sorted({replace(r.setting.noise, rate=0) for r in rows if r.setting.noise.rate})
    rows = [row for row in rows if row.average.trials]
    if not kinds or not rows:
        return None
    metrics = grouped(rows, lambda row: row.metric)
    labels, _ = labelled(list(grouped(rows, lambda row: row.without_noise)))
    figure, axes = _panels(len(kinds), len(metrics), 4 * len(metrics) + 2.5, 3.2 * len(kinds) + 0.4)
    handles = {}
    for kind, panels in zip(kinds, axes, strict=True):
        for members, panel in zip(metrics.values(), panels, strict=True):
            shown = [r for r in members if replace(r.setting.noise, rate=0) in (kind, Noise())]
            for setting, line in grouped(shown, lambda row: row.without_noise).items():
                line.sort(key=lambda row: row.setting.noise.rate)
                handles[labels[setting]] = panel.errorbar(
                    [row.setting.noise.rate for row in line],
                    [row.average.mean for row in line],
                    [row.average.spread(spread) or 0 for row in line],
                    capsize=3,
                    **_look(list(labels).index(setting)),
                )
            panel.set_xticks(sorted({row.setting.noise.rate for row in shown}))
            name = f"{kind.kind}, noisy validation" if kind.noisy_val else kind.kind
            panel.set(xlabel=f"noise rate ({name})", ylabel=f"{members[0].metric_title} (%)")
    figure.legend(handles.values(), handles.keys(), loc="outside right center", frameon=False)
    _annotate(figure, rows)
    return figure


@_plain
def difference_figure(rows: list[Row]) -> Figure | None:
    """Draw each method's paired OOD difference from ERM, for one dataset and selection."""
    rows = [row for row in rows if row.metric == "ood"]
    gaps = {row.setting: gap for row in rows if (gap := row.difference("vs_erm"))}
    if not gaps:
        return None
    labels, _ = labelled(list(gaps))
    figure, ((panel,),) = _panels(1, 1, 8, min(1.3 + 0.3 * len(gaps), 100))
    for position, gap in enumerate(gaps.values()):
        half = None if gap.high is None else gap.high - gap.mean
        panel.errorbar(gap.mean, position, xerr=half, capsize=3, **_look(0))
    panel.axvline(0, color="grey", linewidth=1)
    panel.set_yticks(range(len(gaps)), list(labels.values()))
    panel.set_ylim(len(gaps) - 0.5, -0.5)
    panel.set_xlabel(f"OOD accuracy minus ERM's, in points, with {CONFIDENCE:.0%} interval")
    _annotate(figure, rows)
    return figure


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
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _MISSING_GLYPH)
        figure.savefig(target, format=format, dpi=130, bbox_inches="tight")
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


def embedded_figures(rows: list[Row], spread: str) -> list[tuple[str, str]]:
    """Return the description and the data URL of each figure of the HTML page."""
    found = []
    for (dataset, selection), view in views(rows).items():
        drawn = {
            "Accuracy against noise rate": noise_figure(view, spread),
            "Difference from ERM": difference_figure(view),
        }
        for name, figure in drawn.items():
            if figure:
                save(figure, buffer := io.BytesIO(), "png")
                url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
                found.append((f"{name}: {dataset}, {selection}", url))
    return found
