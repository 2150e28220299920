"""What `c768cfd` wrote still opens. `write_c768cfd.py` describes the archive."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from dgproto_algo.detection import REVISION
from sweeps.cli import main as sweeps
from tests.compatibility.checks import (
    LAUNCH,
    ROUNDING,
    assert_ends_as_released,
    assert_model_gives_its_logits,
    assert_resumed_exactly,
    collected,
    read_json,
    repeat_command,
    values,
)
from tests.support import contents, read_csv


@pytest.mark.parametrize("name", ["averaged", "cleaned", "plugin"])
def test_its_stopped_runs_resume_bit_for_bit(name, capsys):
    folder = f"stopped/{name}"
    repeat_command(folder, folder)
    assert "Resuming after step 7" in capsys.readouterr().out
    repeat_command(folder, "unbroken")
    assert_resumed_exactly(folder, "unbroken", f"expected/{folder}")
    summary, released = (
        read_json(f"{folder}/summary.json"),
        read_json(f"expected/{folder}/summary.json"),
    )
    for key in ("code", "fingerprint"):
        assert summary[key] == released[key]
    moved = {"judge": [2, REVISION]} if name == "cleaned" else {}
    assert summary["revisions"] == released["revisions"] | moved


def test_its_half_copied_save_is_refused(capsys):
    path = Path("stopped/cleaned/resume.safetensors")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    command = read_json("commands.json")["stopped/cleaned"]
    assert main([*command, "--output_dir", "stopped/cleaned"]) == 2
    assert "resume.safetensors is damaged" in capsys.readouterr().err


def test_status_reads_its_sweep_without_the_grid(capsys):
    assert sweeps(["status", "--output_dir", "sweep"]) == 0
    output = capsys.readouterr().out
    assert "6 jobs: 4 done, 0 running, 2 cut off, 0 failed" in output
    assert "Found 6 jobs without a record of the grid" in output


@pytest.mark.slow
def test_its_sweep_keeps_its_job_names_and_ends_as_it_would_have(capsys):
    with Path("grid.toml").open("a") as grid:  # the changelog's step, for its last block's heads
        grid.write("holdout_fraction = 0.2\n")
    finished = [path.parent for path in Path("sweep").glob("*/done")]
    before = list(map(contents, finished))
    assert sweeps([*LAUNCH, "--output_dir", "sweep"]) == 0
    output = capsys.readouterr().out
    assert "8 jobs; 4 left" in output and output.count("Resuming after step 7") == 2
    assert list(map(contents, finished)) == before
    assert sweeps([*LAUNCH, "--output_dir", "unbroken"]) == 0
    names = sorted(Path("expected/jobs.txt").read_text().split())
    for sweep in ("sweep", "unbroken"):
        assert sorted(path.parent.name for path in Path(sweep).glob("*/done")) == names

    def without_cleaning(folders):  # the detector and the fitted head have new revisions
        return [each for each in folders if "cleaning" not in read_json(each / "summary.json")]

    for folder in without_cleaning(finished):
        assert_ends_as_released(f"unbroken/{folder.name}", folder)
    assert without_cleaning(Path("expected/sweep").iterdir())
    for expected in without_cleaning(Path("expected/sweep").iterdir()):
        assert_resumed_exactly(f"sweep/{expected.name}", f"unbroken/{expected.name}", expected)


@pytest.mark.parametrize("sources", [["sweep.runs.jsonl"], ["sweep", "sweep.runs.jsonl"]])
def test_its_runs_give_its_cells(sources):
    expected = values(read_json("expected/cells.json"))
    assert len(expected) > 30 and values(collected(*sources)) == expected


def test_its_runs_file_prints_its_tables(capsys):
    assert main(["collect", "--input_dir", "sweep.runs.jsonl"]) == 0
    assert capsys.readouterr().out == Path("expected/tables.txt").read_text()


def test_the_models_of_its_sweep_give_their_logits():
    folders = [path.parent for path in Path("sweep").glob("*/done")]
    assert len(folders) == 4
    for folder in folders:
        assert_model_gives_its_logits(folder, "iid", ROUNDING)


def assert_predicts_as_released(folder, capsys):
    capsys.readouterr()
    assert main(["predict", folder, "data/sketch", "--top_k", "2"]) == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    for row, released in zip(rows, read_csv(Path("expected/predictions.csv")), strict=True):
        assert (row["path"], row["label"]) == (released["path"], released["label"])
        for column in ("confidence", "confidence_2", "unknown"):
            assert float(row[column]) == pytest.approx(float(released[column]), abs=ROUNDING)


def test_its_fitted_head_is_reopened_and_gives_its_predictions(capsys):
    before = contents(Path("head"))
    repeat_command("head", "head")
    assert "already finished" in capsys.readouterr().out and contents(Path("head")) == before
    assert_predicts_as_released("head", capsys)
    assert main(["evaluate", "head", "data/sketch", "--format", "json"]) == 2  # all were seen


def test_a_head_fitted_today_gives_its_predictions(capsys):
    repeat_command("head", "today")
    assert_predicts_as_released("today", capsys)


def test_its_fitted_heads_suspects_are_listed_with_its_fixes():
    Path("fixes.csv").unlink()
    assert main(["suspects", "head", "--max_images", "1"]) == 0
    flagged = [row["path"] for row in read_csv(Path("head/suspects.csv")) if int(row["flagged"])]
    assert flagged == ["photo/cat/0.png"]


def test_its_export_agrees_with_its_fitted_head():
    onnxruntime = pytest.importorskip("onnxruntime")
    session, model = onnxruntime.InferenceSession("head.onnx"), dg.load_model("head")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    table = model.predict("data/sketch")
    images = np.stack([np.asarray(Image.open(path)) for path in table.path])
    probabilities, _ = session.run(None, {"images": images})
    assert probabilities.max(1) == pytest.approx(table.confidence.to_numpy(), abs=0.01)


def test_its_audit_is_repeated_in_its_folder():
    summary, rows = read_json("audit/audit.json"), read_csv(Path("audit/issues.csv"))
    repeat_command("audit", "audit")
    assert read_json("audit/audit.json")["fingerprint"] == summary["fingerprint"]
    scores = {row["path"]: float(row["score"]) for row in read_csv(Path("audit/issues.csv"))}
    assert scores == pytest.approx({row["path"]: float(row["score"]) for row in rows}, abs=ROUNDING)


def test_its_runs_are_evaluated_by_their_data_or_by_their_signatures(capsys):
    new = shutil.copytree("data/sketch", "new")
    ImageOps.mirror(Image.open(first := min(Path(new).glob("*/*.png")))).save(first)
    assert main(["evaluate", "head", new]) == 2
    assert "the run has seen them" in capsys.readouterr().err
    shutil.rmtree("data")
    assert main(["evaluate", "head", new]) == 2  # its signatures would miss a crop
    assert "cannot check that these images are new" in capsys.readouterr().err
    Image.effect_noise((20, 20), 60).convert("RGB").save(first)
    assert main(["evaluate", "head", new, "--exact_copies", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 1
    assert main(["evaluate", "head", new, "--assume_new"]) == 0


@pytest.mark.parametrize("dataset", ["Manifest", "PACS"])
def test_its_run_on_a_label_file_may_have_had_groups_once_the_data_is_gone(dataset, capsys):
    summary = read_json("head/summary.json")
    summary["args"] |= {"dataset": dataset, "manifest": ["gone.csv"]}
    Path("head/summary.json").write_text(json.dumps(summary))
    Path("new/cat").mkdir(parents=True)
    Image.effect_noise((20, 20), 60).convert("RGB").save("new/cat/0.png")
    assert main(["evaluate", "head", "new", "--exact_copies"]) == 2
    assert "pass --new_groups" in capsys.readouterr().err
    assert main(["evaluate", "head", "new", "--exact_copies", "--new_groups"]) == 0
