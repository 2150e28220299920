"""What a dry run counts, and the check that a sweep fits its disk."""

from dataclasses import replace

import pytest

from dgproto_algo.spec.catalog import DATASETS
from sweeps import preflight
from sweeps.cli import main
from sweeps.grid import load_grid
from sweeps.plan import make_plan
from tests.support import write_folders

SMALL = """datasets = "Folders"
algorithms = "ERM"
trials = 1
steps = 2
test_envs = [0]
hparams = { backbone = "digits_cnn", image_size = 16, batch_size = 4 }
vary = { data_augmentation = [false, true] }
"""


def cached_bytes(cache):
    return sum(file.stat().st_size for file in cache.glob("images/*/pixels"))


@pytest.mark.parametrize(
    ("more", "ending"),
    [
        ([], "and 3.0 GB of image cache"),
        (["--hparams", '{"data_augmentation": false}'], "and 1.5 GB of image cache"),
        (["--no_cache"], "of run folders"),
    ],
)
def test_a_dry_run_counts_jobs_by_method_and_both_image_caches(more, ending, tmp_path, capsys):
    (grid := tmp_path / "grid.toml").write_text(
        'datasets = "PACS"\nalgorithms = ["ERM", "ProtoCollab"]\nvary.lambda_align = [0, 1]'
    )
    places = ["--data_dir", str(tmp_path / "data"), "--cache_dir", str(tmp_path / "cache")]
    assert main(["launch", str(grid), "--dry_run", *places, *more]) == 0
    output, errors = capsys.readouterr()
    *_, first, second, total = output.splitlines()
    assert (first, second) == ("ERM: 12 jobs", "ProtoCollab: 24 jobs")
    assert total.startswith("36 jobs; 36 to run") and total.endswith(ending)
    assert "each with up to 2.0 GB of saves" in total  # two of ten ResNet-50s, with SWAD
    assert not errors and list(tmp_path.iterdir()) == [grid]


@pytest.mark.parametrize("side", [80, 200])
def test_the_estimate_of_the_caches_is_what_they_take(side, tmp_path, monkeypatch):
    data = write_folders(tmp_path / "data", per_class=5, size=(side, side))
    (grid := tmp_path / "grid.toml").write_text(SMALL)
    places = {"data_dir": data, "cache_dir": tmp_path / "cache", "output_dir": tmp_path / "out"}
    jobs = list(make_plan(load_grid(str(grid)), places, {"image_size": 64}).jobs.values())
    preflight.check_jobs(jobs)
    known = replace(DATASETS["Folders"], sizes=(15, 15, 15), image_side=side)
    monkeypatch.setitem(DATASETS, "Folders", known)
    assert preflight.image_bytes(jobs) == pytest.approx(cached_bytes(tmp_path / "cache"), rel=0.02)


def test_runs_must_fit_beside_both_image_caches(folders, tmp_path, monkeypatch, capsys):
    (grid := tmp_path / "grid.toml").write_text(SMALL)
    cache, run, resized = tmp_path / "cache", 1e6, 90 * 3 * 16**2
    monkeypatch.setattr(preflight, "run_bytes", lambda job: run)
    disk = 2 * run + 2 * resized  # room for the runs and the first cache, but not the second
    monkeypatch.setattr(preflight, "free_bytes", lambda path: disk - cached_bytes(cache))
    places = ["--data_dir", folders, "--cache_dir", cache, "--output_dir", tmp_path / "out"]
    assert main(["launch", str(grid), "--device", "cpu", *map(str, places)]) == 2
    assert "the runs need about 2.0 MB" in capsys.readouterr().err
