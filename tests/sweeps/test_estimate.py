"""The estimate against a whole run, by a clock that counts the network's work and not time."""

import pytest

from dgproto_algo.backbones.small_cnn import SmallCNN
from dgproto_algo.workflows.train import resolve_run, train_spec
from sweeps import estimate
from sweeps.cli import main
from sweeps.probe import Cost, measure
from tests.support import TINY, write_folders

FROZEN = {"freeze_until": "all", "map_size": 1, "data_augmentation": False}


@pytest.mark.parametrize(
    "hparams", [{"eoa": True, "eoa_start": 0}, FROZEN], ids=["trains", "cached"]
)
def test_a_miniature_counts_the_work_of_the_whole_run(hparams, tmp_path, monkeypatch):
    work, through = [0.0], SmallCNN._through_stages

    def counted(self, x, start, stop, after):
        work[0] += len(x) * (1e-4 if start else 0.02)
        return through(self, x, start, stop, after)

    def spec(name):
        flags = {"dataset": "Folders", "data_dir": data, "steps": 61, "checkpoint_freq": 10}
        places = {"output_dir": tmp_path / name, "cache_dir": tmp_path / f"{name} cache"}
        return resolve_run(hparams=TINY | hparams, device="cpu", **flags, **places)

    monkeypatch.setattr(SmallCNN, "_through_stages", counted)
    data = write_folders(tmp_path / "data", per_class=70, size=(8, 8))
    cost = measure(spec("miniature"), lambda: work[0])
    spent, work[0] = work[0], 0.0
    train_spec(spec("whole"))
    assert cost.seconds + cost.feature_seconds == pytest.approx(work[0], rel=0.1)
    assert spent < 0.6 * work[0] and bool(cost.feature_bytes) == (hparams is FROZEN)
    stored = sum(file.stat().st_size for file in (tmp_path / "whole").iterdir())
    assert cost.bytes == pytest.approx(stored, rel=0.1)


def test_a_dry_run_times_each_kind_once_and_deals_jobs_to_workers(tmp_path, monkeypatch, capsys):
    def measured(specs, options):
        timed.extend(spec.algorithm for spec in specs)
        return [Cost({"ERM": 600, "GCE": 1200}[spec.algorithm], 1e6, 0, 0) for spec in specs]

    timed, grid = [], tmp_path / "grid.toml"
    monkeypatch.setattr(estimate, "_measured", measured)
    monkeypatch.setattr(estimate.worker, "start", lambda *_: None)
    monkeypatch.setattr(estimate.worker, "wait", lambda _: 0)
    grid.write_text('datasets = "Debug28"\nalgorithms = ["ERM", "GCE"]\nvary.lr = [0.1, 0.2]')
    assert main(["launch", str(grid), "--dry_run", "--jobs", "2", "--device", "cpu"]) == 0
    # Nine hours of work, and one worker idles through half of the last job.
    total = "36 to run, in about 36.0 MB of run folders. Time: about 4:40:00, 2 at a time\n"
    assert capsys.readouterr().out.endswith(total) and timed == ["ERM", "GCE"]


def test_without_the_data_there_is_the_disk_and_a_reason(capsys):
    assert main(["launch", "table2", "--dry_run", "--device", "cpu"]) == 0
    output, errors = capsys.readouterr()
    assert "GB of run folders" in output and "Time" not in output and "--data_dir" in errors
