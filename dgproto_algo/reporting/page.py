"""The HTML report: one offline file, with a view for each choice of its controls and no script."""

import base64
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jinja2
from matplotlib.figure import Figure

from dgproto_algo.reporting import drawing, plots
from dgproto_algo.reporting.cells import Row
from dgproto_algo.reporting.naming import noise_title
from dgproto_algo.reporting.order import noise_order
from dgproto_algo.reporting.pivot import Pivot, pivot_tables
from dgproto_algo.reporting.selection import SELECTIONS, grouped
from dgproto_algo.reporting.style import Style, Table
from dgproto_algo.reporting.tables import ablation_tables, domain_table, noise_table

_ALL = "All"


@dataclass
class View:
    """The first table opens it, and then come the figures, and the other tables folded away."""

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
    views: Iterator[tuple[Sequence[int], View]],
    controls: dict[str, list[str]],
    preface: Sequence[str],
) -> str:
    """Each view comes with its option of each control. The first options are shown at first."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return pages.get_template("report.html").render(views=views, controls=controls, preface=preface)


def controls_of(rows: list[Row], selection: str) -> dict[str, dict[str, list[Row]]]:
    """Return the rows behind each option of each control. ``selection`` comes first."""
    by_noise = sorted(rows, key=lambda row: noise_order(row.setting.noise))
    by_selection = sorted(rows, key=lambda row: (row.selection != selection, row.rank["selection"]))
    controls = {
        "Dataset": grouped(rows, lambda row: row.task),
        "Noise": grouped(by_noise, lambda row: noise_title(row.setting.noise, True)),
        "Selection": grouped(
            by_selection, lambda row: SELECTIONS.get(row.selection, row.selection)
        ),
        "Metric": grouped(sorted(rows, key=lambda r: r.rank["metric"]), lambda r: r.metric_title),
    }
    for name in ("Dataset", "Noise"):
        if len(controls[name]) > 1:
            controls[name] = {f"{_ALL} {len(controls[name])}": rows} | controls[name]
    return controls


def views_of(
    rows: list[Row], controls: dict[str, dict[str, list[Row]]], style: Style, baseline: str | None
) -> Iterator[tuple[Sequence[int], View]]:
    """Yield one view at a time, so that only its figures are in memory."""
    options = [list(enumerate({*map(id, own)} for own in c.values())) for c in controls.values()]
    for choice in itertools.product(*options):
        numbers, members = zip(*choice, strict=True)
        if shown := [row for row in rows if all(id(row) in own for own in members)]:
            yield numbers, _view(shown, rows, style, baseline, is_first=not any(numbers))


def _view(
    shown: list[Row], rows: list[Row], style: Style, baseline: str | None, is_first: bool
) -> View:
    first = shown[0]
    varying: dict[str, set[object]] = {
        "dataset": {r.task for r in shown},
        "noise": {r.setting.noise for r in shown},
    }
    across = [facet for facet, values in varying.items() if len(values) > 1]
    pivot = Pivot.of(shown, across or ["domain"], baseline)
    view = View(pivot_tables(pivot, style, baseline) if across else [domain_table(shown, style)])
    if across or is_first:
        view.figures["Each method's mean and trials"] = plots.methods_figure(pivot, notes=False)
    if not across:
        view.figures["Paired differences"] = plots.difference_figure(shown, notes=False)
    if across == ["noise"]:
        view.tables.append(noise_table(shown, style))
        if len({row.setting.noise.rate for row in shown} - {0}) > 1:
            figure = plots.noise_figure(shown, style.spread, notes=False)
            view.figures["Accuracy against the noise rate"] = figure
    if "dataset" not in across:
        settings = {row.setting for row in shown}
        view.tables += ablation_tables(
            [row for row in rows if row.setting in settings and row.selection == first.selection],
            style,
        )
    return view
