"""The committed figures, which also stand for files of format 1 that must keep opening."""

import re

import pytest

from dgproto_algo.store.folder import read_lines
from experiments import results_page
from sweeps import plan
from sweeps.grid import load_grid

FILES = sorted(results_page.ROOT.glob("experiments/*.runs.jsonl*"))
CIFAR = [{"manifest": ["cifar10n.csv"], "label_column": name} for name in ("aggregate", "worst")]


@pytest.mark.slow
@pytest.mark.parametrize("page", results_page.pages(), ids=lambda page: page.name)
def test_the_tables_are_made_from_the_runs(page):
    assert page.read_text("utf-8") == results_page.page(page, with_figures=False), "run `make docs`"


def test_the_readme_has_no_other_figures():
    text = re.sub(
        r"<!-- `make docs`.*?<!-- end -->|```.*?```",
        "",
        (results_page.ROOT / "README.md").read_text("utf-8"),
        flags=re.DOTALL,
    )
    assert set(re.findall(r"\d+\.\d+", text)) <= {"2.11", "2.14", "3.11"}  # of torch and Python


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_they_are_the_runs_of_the_grids_beside_them(file, monkeypatch):
    grid, (lines, _) = file.name.partition(".")[0], read_lines(file)
    monkeypatch.setattr(plan, "_domains", lambda *_: lines[0]["domains"])
    sources = CIFAR if grid == "noise_cifar10n" else [{}]
    blocks, overrides = load_grid(grid, beside=file.parent), {}
    if grid == "pacs_resnet50":  # of which only a shorter version has been run
        sources, overrides = [{"steps": 1501}], {"precision": "bf16"}
    plans = [plan.make_plan(blocks, flags, overrides) for flags in sources]
    found, jobs = [line["name"] for line in lines], {name for p in plans for name in p.jobs}
    assert len(found) == len(set(found))
    assert set(found) == jobs
