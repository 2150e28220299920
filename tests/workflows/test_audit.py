"""`dgproto audit`, its functions, and `--fixes`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from dgproto_algo.results import collect
from dgproto_algo.store.folder import RunFolder
from dgproto_algo.store.record import RunRecord
from dgproto_algo.training.preparation import Run
from sweeps.cli import main as sweeps
from tests.detection.support import clusters, corrupted
from tests.fake_gpu import fake_gpu
from tests.support import flags, listed, read_csv, train, train_flags, write_folders

SMALL = {"backbone": "digits_cnn", "image_size": 16}
MISFILED = ["art/dog/was_cat.png", "photo/fox/was_dog.png", "sketch/cat/was_fox.png"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write_folders(tmp_path_factory.mktemp("data"), per_class=15)
    for path in MISFILED:
        (root / path.split("/")[0] / path[-7:-4] / "00.png").rename(root / path)
    shutil.copy(root / "art/cat/01.png", root / "photo/cat/copy.png")
    return root


def test_the_command_judges_every_image_and_writes_its_files(data, tmp_path, capsys):
    state = torch.get_rng_state()
    assert main(["audit", *flags(data_dir=data, output_dir=tmp_path, hparams=SMALL)]) == 0
    assert torch.equal(state, torch.get_rng_state())
    rows, summary = (
        read_csv(tmp_path / "issues.csv"),
        json.loads((tmp_path / "audit.json").read_text()),
    )
    assert ",".join(rows[0]) == "path,domain,label,suggested,score,flagged,outlier,duplicate_of"
    flagged = {row["path"]: row["suggested"] for row in rows if row["flagged"] == "1"}
    assert len(rows) == 136 and flagged == {path: path[-7:-4] for path in MISFILED}
    assert {row["path"] for row in rows[:3]} == {*MISFILED}
    assert summary["estimated_noise_rate"] == pytest.approx(3 / 136, rel=0.3)
    assert summary["by_class"]["dog"]["flagged"] == summary["by_domain"]["art"]["flagged"] == 1
    assert {"label": "dog", "suggested": "cat", "images": 1} in summary["most_confused"]
    assert summary["format"] == summary["duplicates"]["exact"] == 1
    assert "Flagged 3 of 136" in capsys.readouterr().out


def test_python_gets_the_same_from_a_frame_without_the_cache_and_on_a_gpu(data):
    table = dg.audit(data_dir=data, hparams=SMALL)
    frame = listed(data).assign(
        true_label=lambda f: f.path.str.extract("was_(...)")[0].fillna(f.label)
    )
    with fake_gpu() as kernels:
        other = dg.audit(frame, data_dir=data, hparams=SMALL | {"precision": "fp32"}, no_cache=True)
    assert kernels.count and table.flagged.sum() == 3
    assert set(other.path[other.flagged]) == set(table.path[table.flagged])
    assert other.attrs["against_true_label"]["f1"] == 1


def test_accepted_suggestions_join_earlier_fixes_and_overrule_none(data, tmp_path, capsys):
    (tmp_path / "fixes.csv").write_text(f"path,label\n{MISFILED[0]},dog\nart/cat/02.png,wolf\n")
    file, options = tmp_path / "accepted_fixes.csv", {"data_dir": data, "output_dir": tmp_path}
    words = ["audit", *flags(hparams=SMALL, **options), "--fixes"]
    assert main([*words, str(tmp_path / "fixes.csv"), "--accept_above", "0.5"]) == 0
    assert "accepted above 0.5: 2\n" in capsys.readouterr().out
    fixes = {MISFILED[0]: "dog", "art/cat/02.png": "wolf"} | {p: p[-7:-4] for p in MISFILED[1:]}
    assert sorted((row["path"], row["label"]) for row in read_csv(file)) == sorted(fixes.items())
    assert main([*words, str(file), "--accept_above", "0.5"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert main([*words, str(file)]) == 0 and len(read_csv(file)) == 4


def test_an_audit_inside_the_data_does_not_become_part_of_it(folders):
    sizes = [len(dg.audit(data_dir=folders, output_dir=folders / "a", hparams=SMALL)) for _ in "12"]
    assert sizes == [90, 90]


@pytest.mark.slow
def test_copies_are_found_across_splits_domains_and_labels(pacs_sample, tmp_path):
    files = sorted(pacs_sample.glob("PACS/photo/[deh]*/*"))[::3]
    rows = [(str(file), file.parent.name, "a", "train") for file in files]
    image = Image.open(files[0])
    image.save(tmp_path / "exact.png")
    Image.open(files[1]).resize((150, 150)).save(tmp_path / "near.jpg", quality=80)
    rows += [("exact.png", "dog", "a", "test"), ("near.jpg", "house", "b", "train")]
    frame = pd.DataFrame(rows, columns=["path", "label", "domain", "split"])
    table = dg.audit(frame, data_dir=tmp_path, hparams={"image_size": 112})
    pairs = {
        frozenset(pair) for pair in zip(table.path, table.duplicate_of, strict=True) if pair[1]
    }
    assert pairs == {
        frozenset(["exact.png", str(files[0])]),
        frozenset(["near.jpg", str(files[1])]),
    }
    assert set(table.attrs["duplicates"].values()) == {1} and len(table.attrs["duplicates"]) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs --data_dir or --manifest"),
        ({"dataset": "RotatedDigits"}, "is generated"),
        ({"dataset": "Folders", "hparams": {"lr": 1}}, "no use for lr"),
        ({"steps": 3}, "unknown argument 'steps'"),
        ({"accept_above": 90}, "--accept_above must be a number from 0 to below 1"),
        ({"accept_above": 0.9}, "needs an output_dir"),
    ],
)
def test_what_an_audit_cannot_use_is_named(options, message):
    with pytest.raises(dg.UserError, match=message):
        dg.audit(**options)


def test_arrays_may_have_names_for_labels_and_keep_their_index():
    features, truth, domains = clusters([100] * 3)
    labels, names = corrupted(truth, 3, "symm_exc", 0.2), np.array(["z", "007", "NA"])
    series = pd.Series(names[labels], index=range(600, 0, -2))
    found = dg.find_wrong_labels(features.double().requires_grad_(), series, domains.tolist())
    assert list(found) == ["score", "flagged", "suggested"] and found.index.equals(series.index)
    assert (found.suggested == names[truth]).mean() > 0.98
    assert (found.flagged == (labels != truth).numpy()).mean() > 0.98
    assert (
        dg.find_wrong_labels(features.tolist(), 5 + labels).suggested == 5 + truth.numpy()
    ).mean() > 0.98


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (np.eye(3), [0, 1], r"labels must be \[3\]"),
        (np.ones(3), [0, 1, 1], r"features must be \[images, width\]"),
        ([[0], [np.nan]], [0, 1], "row 1 are NaN"),
        (np.eye(3), [0, None, 1], "missing in row 1"),
        (np.eye(3), [1, 1, 1], "at least 2 classes"),
    ],
)
def test_bad_arrays_are_refused(features, labels, message):
    with pytest.raises(dg.UserError, match=message):
        dg.find_wrong_labels(features, labels)


def parts_of(folder):
    run = Run.reopen(RunRecord.read(RunFolder(folder)), None)
    return {
        run.data.paths[image]: (part, run.data.classes[run.splits.labels[image]])
        for part, images in run.splits.parts.items()
        for image in images
    }


def test_fixes_change_labels_and_drop_images_but_move_none(data, tmp_path, capsys):
    options, file = {"dataset": "Folders", "data_dir": data, "steps": 1}, tmp_path / "fixes.csv"
    train(tmp_path / "runs/before", **options)
    before = parts_of(tmp_path / "runs/before")
    file.write_text("Path;Label\nart\\dog\\was_cat.png;Cat\n./photo/cat/01.png;\n", "utf-8-sig")
    summary = train(tmp_path / "runs/after", fixes=file, **options)
    assert "Fixes: 1 relabelled, 1 dropped" in capsys.readouterr().out
    assert "changed the test set" in summary["caveats"][0]["text"]
    assert len(dg.audit(data_dir=data, hparams=SMALL, fixes=file).query("flagged")) == 2
    file.write_text("path,label\nart/cat/01.png,dog\n")
    del before["photo/cat/01.png"]
    before[MISFILED[0]] = before[MISFILED[0]][0], "cat"
    assert parts_of(tmp_path / "runs/after") == before  # by the run's own copy
    assert main(["train", *train_flags(tmp_path / "runs/after", fixes=file, **options)]) == 2
    train(tmp_path / "runs/again", fixes=file, **options)
    assert collect(tmp_path / "runs").data.nunique() == 3
    main(["collect", "--input_dir", str(tmp_path / "runs")])
    assert "fixes=true" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("art/cat/01.png,dog\nart/cat/99.png,dog", "in fixes.csv, row 3 (art/cat/99.png)"),
        ("art/cat/01.png,dogs", "nearly a class in fixes.csv, row 2 (dogs); write dog"),
        ("art/cat/01.png,dog\nart/cat/01.png,", "two different fixes"),
        (",dog", "the path is empty"),
    ],
)
def test_a_fix_that_cannot_apply_is_refused(rows, message, data, tmp_path, capsys):
    (tmp_path / "fixes.csv").write_text(f"path,label\n{rows}\n")
    options = {"dataset": "Folders", "data_dir": data, "fixes": tmp_path / "fixes.csv"}
    assert main(["train", *train_flags(tmp_path / "run", **options)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_grid_compares_before_and_after(data, tmp_path, capsys, monkeypatch):
    (tmp_path / "fixes.csv").write_text("path,label\n")
    grid = {"datasets": "Folders", "algorithms": "ERM", "trials": 1, "test_envs": [0], "steps": 1}
    grid |= {"hparams": SMALL, "runs": [{}, {"fixes": "fixes.csv"}]}
    (tmp_path / "grid.json").write_text(json.dumps(grid))
    monkeypatch.setattr("sweeps.task.Task.run", lambda task, slot: task.work())
    words = flags(data_dir=data, output_dir=tmp_path / "out", device="cpu", jobs=1)
    assert sweeps(["launch", str(tmp_path / "grid.json"), *words]) == 0
    output = capsys.readouterr()
    assert "2 done" in output.out and "change no label" in output.err
