"""What `743e865` wrote still opens. `write_743e865.py` describes the archive."""

import json
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from dgproto_algo.results import collect
from sweeps.cli import main as sweeps
from sweeps.task import Task
from tests.support import contents, read_csv

LAUNCH = ["launch", "grid.toml", "--data_dir", "data", "--device", "cpu", "--jobs", "1"]
FIGURES = ["label", "selection", "metric", "domain", "mean", "n", "vs_erm", "method"]


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("743e865.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Task, "run", lambda task, slot: task.work())


def cells(source):
    assert main(["collect", "--input_dir", source, "--output", "cells.json"]) == 0
    return json.loads(Path("cells.json").read_text())


def figures(rows):
    return [[row[key] for key in FIGURES] for row in rows if row["selection"] != "oracle"]


@pytest.mark.parametrize("source", ["sweep.runs.jsonl", "."])
def test_its_runs_give_its_tables_and_name_their_crop(source):
    found, expected = cells(source), json.loads(Path("expected/cells.json").read_text())
    assert len(expected) > 30 and figures(found) == figures(expected)
    assert found[0]["recipe"] == expected[0]["recipe"] | {"crop revision": "1", "fixes": True}


def test_its_sweep_ends_as_it_began(capsys):
    finished = [path.parent for path in Path("sweep").glob("*/done")]
    before = list(map(contents, finished))
    assert sweeps([*LAUNCH, "--output_dir", "sweep"]) == 0
    output = capsys.readouterr().out
    assert "6 jobs; 3 are left" in output and output.count("Resuming after step 7") == 2
    assert list(map(contents, finished)) == before
    for file in (files := list(Path("expected").glob("*.safetensors"))):
        logits = load_file(Path("sweep", file.stem, "logits.safetensors"))
        logits = {name: each for name, each in logits.items() if "given" not in name}
        assert_close(logits, load_file(file), atol=1e-4, rtol=1e-4)
    table = collect("sweep", selections=["swad"]).query("is_average and metric == 'ood'")
    assert len(files) == 3 and list(table.label) == ["ERM", "Smoothed"] and table.n.all()


def test_a_new_sweep_shares_no_row_with_it():
    assert sweeps([*LAUNCH, "--output_dir", "new", "--algorithms", "ERM"]) == 0
    table = collect("new", "sweep.runs.jsonl", selections=["swad"])
    rows = table.query("is_average and metric == 'ood' and algorithm == 'ERM'")
    assert sorted(recipe.get("crop revision", "2") for recipe in rows.recipe) == ["1", "2"]


def test_its_sweep_does_not_go_on_with_an_edited_plugin(capsys):
    Path("smoothed.py").write_text(Path("smoothed.py").read_text().replace("/ len", "* len"))
    assert sweeps([*LAUNCH, "--output_dir", "sweep"]) == 2
    assert "the code of its algorithm is" in capsys.readouterr().err


@pytest.mark.parametrize("selection", ["iid", "swad", "last"])
def test_its_models_give_their_logits(selection):
    (folder,) = (path.parent for path in Path("sweep").glob("*/model.pkl"))
    model = dg.load_model(folder, selection)
    logits = [model(model.preprocess(file)[None]) for file in Path("data/photo").glob("*/*.png")]
    for stored in load_file(folder / "logits.safetensors")[f"{selection}/1/in"]:
        assert min((each - stored).abs().max() for each in logits) < 1e-4


def test_its_runs_suspects_are_listed_with_its_fixes():
    (folder,) = (path.parent for path in Path("sweep").glob("*/model.pkl"))
    Path("fixes.csv").unlink()
    assert main(["suspects", str(folder), "--max_images", "1"]) == 0
    assert len(read_csv(folder / "suspects.csv")) == 48


def test_its_audit_is_repeated_in_its_folder():
    summary, rows = (
        json.loads(Path("audit/audit.json").read_text()),
        read_csv(Path("audit/issues.csv")),
    )
    network = {"backbone": "digits_cnn", "image_size": 16, "precision": "default"}
    table = dg.audit(data_dir="data", output_dir="audit", hparams=network).set_index("path")
    assert json.loads(Path("audit/audit.json").read_text()).keys() == summary.keys()
    assert table.attrs["fingerprint"] == summary["fingerprint"] and len(rows) == len(table)
    for row in rows:
        assert table.score[row["path"]] == pytest.approx(float(row["score"]), abs=1e-4)
