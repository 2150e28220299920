"""Rewrite the marked tables of the README and the docs, and the README's figure."""

import re
from pathlib import Path
from statistics import fmean

from experiments import published

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "comparison.md")
FIGURE = ROOT / "docs" / "comparison.svg"
_MARKED = re.compile(r"(<!-- `make docs` writes: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def page(path: Path) -> str:
    return _MARKED.sub(
        lambda m: f"{m[1]}\n{published.TABLES[m[2]]()}\n{m[3]}", path.read_text("utf-8")
    )


def draw() -> None:
    """Show every trial, so that the spread needs no legend."""
    import matplotlib
    from matplotlib.figure import Figure

    cells = published.comparison("noise_pacs", "ood")
    names = sorted(cells, key=lambda name: cells[name]["Mean under noise"].mean or 0)
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    panels = figure.subplots(1, len(published.NOISE), sharex=True, sharey=True)
    for panel, column in zip(panels, published.NOISE.values(), strict=True):
        for place, name in enumerate(names):
            trials = list(cells[name][column].trials.values())
            colour = "C3" if name == published.RECIPE else "C0"
            panel.plot(trials, [place] * len(trials), ".", color=colour, alpha=0.45)
            panel.plot(fmean(trials), place, "|", color=colour, markersize=11, markeredgewidth=2)
        panel.set_title(column, fontsize="medium")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), [name.strip("`") for name in names])
    figure.supxlabel("OOD accuracy on PACS (%): each trial, and their mean", fontsize="medium")
    with matplotlib.rc_context({"svg.hashsalt": "dgproto", "svg.fonttype": "none"}):
        figure.savefig(FIGURE, metadata={"Date": None})


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(page(path), "utf-8")
    draw()
