"""The HTML report: one offline file, with a view for each choice of its controls and no script."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import jinja2
from matplotlib.figure import Figure

from dgproto_algo.reporting import drawing, plots
from dgproto_algo.reporting.cells import Row
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.layouts import (
    ablation_tables,
    columns_tables,
    domain_table,
    noise_table,
)
from dgproto_algo.reporting.naming import noise_title
from dgproto_algo.reporting.order import noise_order
from dgproto_algo.reporting.pivot import Pivot
from dgproto_algo.reporting.rules import SELECTIONS
from dgproto_algo.reporting.table import Style, Table

Controls = dict[str, dict[str, list[Row]]]  # the rows behind each option of each control


@dataclass
class View:
    """What the page shows at one time: the first table, the plots, and the other tables folded."""

    tables: list[Table]
    figures: dict[str, Figure | None] = field(default_factory=dict)

    @property
    def images(self) -> Iterator[tuple[str, str]]:
        """Yield each figure's description and data URL."""
        for description, figure in self.figures.items():
            if figure:
                drawing.save(figure, buffer := io.BytesIO(), "png")
                data = base64.b64encode(buffer.getvalue()).decode()
                yield description, f"data:image/png;base64,{data}"


def as_html(
    views: Iterable[tuple[Sequence[int], View]], controls: Controls, preface: Sequence[str]
) -> str:
    """Return the page's HTML. Each view comes with the index of its option in each control."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return pages.get_template("report.html").render(views=views, controls=controls, preface=preface)


def controls_of(rows: list[Row], selection: str) -> Controls:
    """Return the page's menus, with the rows behind each option. ``selection`` is listed first."""
    by_noise = sorted(rows, key=lambda row: noise_order(row.setting.noise))
    by_selection = sorted(rows, key=lambda row: (row.selection != selection, row.rank["selection"]))
    controls = {
        "Dataset": group_by(rows, lambda row: row.data_title),
        "Noise": group_by(
            by_noise, lambda row: noise_title(row.setting.noise, with_validation=True)
        ),
        "Selection": group_by(
            by_selection, lambda row: SELECTIONS.get(row.selection, row.selection)
        ),
        "Metric": group_by(sorted(rows, key=lambda r: r.rank["metric"]), lambda r: r.metric_title),
    }
    for name in ("Dataset", "Noise"):
        if len(controls[name]) > 1:
            controls[name] = {f"All {len(controls[name])}": rows} | controls[name]
    return controls


def views_of(
    rows: list[Row], controls: Controls, style: Style, baseline: str | None
) -> Iterator[tuple[Sequence[int], View]]:
    """Yield the option indices and the view of each combination of options that has rows.

    Only one view's plots are in memory at once.
    """
    options = [[set(own) for own in control.values()] for control in controls.values()]
    for numbers in itertools.product(*(range(len(control)) for control in options)):
        chosen = [control[number] for control, number in zip(options, numbers, strict=True)]
        if shown := [row for row in rows if all(row in option for option in chosen)]:
            yield numbers, _view(shown, rows, style, baseline, is_first=not any(numbers))


def _view(
    shown: list[Row], rows: list[Row], style: Style, baseline: str | None, is_first: bool
) -> View:
    """Return the tables and plots of the ``shown`` rows: by dataset and noise, or by domain."""
    across = ["dataset"] if len({row.data_title for row in shown}) > 1 else []
    if len({row.setting.noise for row in shown}) > 1:
        across.append("noise")
    pivot = Pivot(shown, across or ["domain"], baseline)
    if across:
        view = View(columns_tables(pivot, style, baseline))
    else:
        view = View([domain_table(shown, style, baseline)])
    if across or is_first:
        view.figures["Each method's mean and trials"] = plots.methods_figure(pivot, notes=False)
    if not across:
        view.figures["Paired differences"] = plots.difference_figure(shown, baseline, notes=False)
    if across == ["noise"]:
        view.tables.append(noise_table(shown, style))
        if len({row.setting.noise.rate for row in shown} - {0}) > 1:
            figure = plots.noise_figure(shown, style.spread, notes=False)
            view.figures["Accuracy against the noise rate"] = figure
    if "dataset" not in across:
        shown_settings = {(row.setting, row.selection) for row in shown}
        every_metric = [row for row in rows if (row.setting, row.selection) in shown_settings]
        view.tables += ablation_tables(every_metric, style)
    return view
