"""The committed figures, which also stand for files of format 1 that must keep opening."""

import pytest

from benchmarks import results_page
from dgproto_algo.runs.config import RunConfig
from dgproto_algo.runs.files import read_lines
from sweeps.grid import load_grid
from sweeps.plan import make_plan
from tests.support import ROOT


def test_the_results_page_is_what_the_collector_makes_of_them():
    assert results_page.PAGE.read_text("utf-8") == results_page.page(), "run `make docs`"


@pytest.mark.parametrize("grid", ["pacs_dinov2", "pacs_resnet18", "pacs_choices"])
def test_they_are_the_runs_of_the_shipped_grids(grid):
    lines, _ = read_lines(ROOT / "results" / f"{grid}.runs.jsonl")
    planned = make_plan(load_grid(grid), RunConfig(), {}).jobs
    assert sorted(line["name"] for line in lines) == sorted(planned)
