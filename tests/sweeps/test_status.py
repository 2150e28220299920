"""``status`` with nothing but ``--output_dir``."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dgproto_algo.cli.main import main as dgproto
from dgproto_algo.store.folder import RunFolder
from sweeps.cli import main
from sweeps.job_list import FILE, JobList, ListedJob
from sweeps.task import Task
from tests.support import SMOOTHED, plugin

GRID = {"datasets": "Debug28", "algorithms": "ERM", "trials": 1, "test_envs": [0, 1], "steps": 2}
GRID["hparams"] = {"batch_size": 2, "backbone": "digits_cnn"}


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Return a function that launches, and trains only the jobs with ``only`` in their names."""
    monkeypatch.chdir(tmp_path)

    def launch(*words, only="no job", **grid):
        Path("grid.json").write_text(json.dumps(GRID | grid))
        monkeypatch.setattr(Task, "run", lambda t, _: only in t.folder.path.name and t.work())
        assert main(["launch", "--output_dir", "out", "grid.json", "--jobs", "1", *words]) in (0, 1)

    return launch


@pytest.fixture
def status(capsys):
    def status(*words):
        capsys.readouterr()
        assert main(["status", *words, "--output_dir", "out"]) == 0
        return capsys.readouterr().out

    return status


def test_status_says_the_same_without_the_grid_its_flags_or_its_plugin(launch, status, tmp_path):
    flags = "--hparams", '{"eoa_start": 0, "lr": 0.01}', "--steps", "3"
    plugins = plugin(tmp_path)
    launch(*flags, only="env0", algorithms="Smoothed", plugins=str(plugins), ensemble=2)
    expected = status("grid.json", *flags)
    assert "4 jobs: 2 done, 0 running, 0 failed, 2 not started" in expected
    assert "Time left: about" in expected and "1 of 2 ensembles scored" in expected
    Path("grid.json").unlink()
    Path(plugins).unlink()
    assert status() == expected


def test_status_counts_each_job_of_several_launches_once(launch, status):
    launch("--shard", "1/2")
    assert "1 job: 0 done, 0 running, 0 failed, 1 not started" in status()
    launch()
    launch("--hparams", '{"lr": 0.01}', only="env1")
    launch(algorithms=["ERM", "GCE"], test_envs=[1, 2])
    assert "7 jobs: 1 done, 0 running, 0 failed, 6 not started" in status()


def test_the_time_left_counts_the_jobs_that_have_not_started(launch, status):
    launch("--steps", "80")
    folder = RunFolder(Path("out", next(iter(JobList.read(Path("out")).jobs))))
    with folder.locked():
        folder.write_lines(folder.curve, [{"step": 39, "seconds": 80}])
        output = status()
    assert "40 of 80 steps" in output and "about 0:04:00, 1 at a time" in output


def test_status_follows_the_replacements_after_an_edit(launch, status, tmp_path):
    grid = {"algorithms": "Smoothed", "plugins": str(plugin(tmp_path))}
    launch(only="env", **grid)
    plugin(tmp_path, SMOOTHED.replace("/ len", "* len"))
    launch(only="env0", **grid)
    assert "1 job will be run again" in status() and status() == status("grid.json")
    shutil.rmtree("out/.redo")
    assert status().endswith("2 jobs: 2 done, 0 running, 0 failed\n")


def test_jobs_that_finished_elsewhere_are_not_waited_for(launch, status):
    launch(only="env0")
    assert dgproto(["collect", "--input_dir", "out", "--output", "monday.runs.jsonl"]) == 0
    shutil.rmtree(next(Path("out").glob("*env0*")))
    launch("--finished", "monday.runs.jsonl")
    assert "1 job: 0 done, 0 running, 0 failed, 1 not started" in status()


def test_without_a_list_it_counts_the_folders_and_says_so(launch, status):
    grid = {"ensemble": 2, "hparams": GRID["hparams"] | {"eoa_start": 0}}
    launch(only="env0", **grid)
    launch("--redo", min(Path("out").glob("*-ERM-env0*")).name, **grid)
    shutil.rmtree(Path("out", FILE.parent))
    Path("out/plots").mkdir()
    Task(None, RunFolder("out/broken"), 1, 0).record_failure("no GPU")
    output = status()
    assert "3 jobs: 1 done, 0 running, 1 failed, 1 not started" in output
    assert "broken: no GPU" in output and "1 job will be run again" in output
    assert "Found 3 jobs without a record of the grid" in output


def test_simultaneous_launches_lose_no_job_of_the_list(tmp_path):
    lists = [JobList(tmp_path, {str(index): ListedJob()}) for index in range(16)]
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(JobList.save, lists))
    assert len(JobList.read(tmp_path).jobs) == 16


def test_a_list_of_a_newer_format_is_refused(launch, capsys):
    launch()
    file = Path("out", FILE)
    file.write_text(file.read_text().replace('"format": 1', '"format": 2'))
    assert main(["status", "--output_dir", "out"]) == 2
    assert "from a newer dgproto" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status"], "absent does not exist"),
        (["status", "--shard", "1/2"], "--shard only with a grid"),
        (["status", "--steps", "5"], "--steps only with a grid"),
        (["launch"], "launch needs a grid"),
    ],
)
def test_what_needs_a_grid_or_a_sweep_is_refused(words, message, tmp_path, capsys):
    assert main([*words, "--output_dir", str(tmp_path / "absent")]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_grids_status_says_that_its_folder_does_not_exist(tmp_path, capsys):
    (grid := tmp_path / "grid.json").write_text(json.dumps(GRID))
    assert main(["status", str(grid), "--output_dir", str(tmp_path / "absent")]) == 0
    assert "absent does not exist" in capsys.readouterr().err


def test_an_empty_folder_has_no_sweep(tmp_path, capsys):
    assert main(["status", "--output_dir", str(tmp_path)]) == 2
    assert "no sweep has started in" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"format": 1, "jobs": [1]}',
        '{"format": 1, "jobs": {}}',
        '{"format": 1, "jobs": {"a": {"steps": "5"}}, "ensembles": {}}',
        '{"format": 1, "jobs": {"a": {"step": 5}}, "ensembles": {}}',
        '{"format": 1, "jobs": {"a": {}}, "ensembles": {"b": 1}}',
    ],
)
def test_a_damaged_list_is_to_be_deleted(text, tmp_path, capsys):
    (tmp_path / FILE).parent.mkdir()
    (tmp_path / FILE).write_text(text)
    (tmp_path / "grid.json").write_text(json.dumps(GRID))
    for words in (["status"], ["launch", str(tmp_path / "grid.json")]):
        assert main([*words, "--output_dir", str(tmp_path)]) == 2
        assert f"delete {tmp_path / FILE.parent}/" in capsys.readouterr().err


def test_a_job_whose_folder_holds_a_different_run_is_told_of_redo(launch, capsys):
    launch(only="env0")
    (settings,) = Path("out").glob("*env0*/run.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"fingerprint": "other"}))
    assert main(["launch", "--output_dir", "out", "grid.json"]) == 2
    assert "or replace it with --redo" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text('{"form')])
def test_a_half_synced_finished_job_is_told_of_redo_which_mends_it(damage, launch, capsys):
    launch(only="env0")
    (summary,) = Path("out").glob("*env0*/summary.json")
    damage(summary)
    assert main(["launch", "--output_dir", "out", "grid.json"]) == 2
    assert f"train anew with --redo {summary.parent.name}" in capsys.readouterr().err
    launch("--redo", summary.parent.name, only="env0")
    assert "selections" in json.loads(summary.read_text())
