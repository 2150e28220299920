"""Balanced, worst-domain and per-class accuracy, against scikit-learn."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import accuracy_score, balanced_accuracy_score, confusion_matrix, recall_score

from dgproto_algo.cli.main import main
from dgproto_algo.reporting import run_plots
from dgproto_algo.training.evaluation import Evaluator, Score
from tests.support import read_lines, train

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for env in range(4):
        train(root / str(env), test_envs=env, steps=20, checkpoint_freq=10)
    return root


def pairs(run, part):
    arrays = load_file(run / "logits.safetensors")
    keys = sorted(key[4:] for key in arrays if key.startswith("iid") and key.endswith(part))
    return [(arrays[f"labels/{key}"], arrays[f"iid/{key}"].argmax(axis=1)) for key in keys]


def table(capsys, source, metric):
    capsys.readouterr()
    words = ["--input_dir", str(source), "--selection", "iid", "--format", "json"]
    assert main(["collect", *words, "--metric", metric]) == 0
    return {row["domain"]: row["mean"] / 100 for row in json.loads(capsys.readouterr().out)}


def test_summaries(runs):
    found = json.loads((runs / "0/summary.json").read_text())["selections"]["iid"]
    for name, part in {"id": "id", "ood": "in", "val": "val"}.items():
        own = pairs(runs / "0", part)
        balanced = np.mean([balanced_accuracy_score(*pair) for pair in own])
        assert found[f"{name}_balanced_acc"] == pytest.approx(balanced) != found[f"{name}_acc"]
        assert found[f"{name}_worst_acc"] == min(accuracy_score(*pair) for pair in own)
        options = {"labels": range(10), "average": None, "zero_division": np.nan}
        by_class = np.nanmean([recall_score(*pair, **options) for pair in own], axis=0)
        assert list(found[f"{name}_by_class"].values()) == pytest.approx(by_class)


def test_tables_from_summaries_from_older_runs_logits_and_from_a_runs_file(runs, tmp_path, capsys):
    older = shutil.copytree(runs, tmp_path / "older")
    for file in older.glob("*/summary.json"):
        summary = json.loads(file.read_text())
        for name, chosen in summary["selections"].items():
            new = ("balanced_acc", "worst_acc", "by_class", "images")
            summary["selections"][name] = {k: v for k, v in chosen.items() if not k.endswith(new)}
        file.write_text(json.dumps(summary))
    saved = tmp_path / "saved.runs.jsonl"
    assert main(["collect", "--input_dir", str(older), "--output", str(saved)]) == 0
    tests = [pairs(runs / str(env), "in")[0] for env in range(4)]
    for source in (runs, older, saved):
        balanced = np.mean([balanced_accuracy_score(*pair) for pair in tests])
        assert table(capsys, source, "ood_balanced")["Avg"] == pytest.approx(balanced)
        worst = min(accuracy_score(*pair) for pair in tests)
        assert table(capsys, source, "ood_worst")["Avg"] == pytest.approx(worst)
        by_class = np.mean([recall_score(*pair, average=None) for pair in tests], axis=0)
        assert [*table(capsys, source, "ood_by_class").values()] == pytest.approx(
            [*by_class, balanced]
        )
    assert main(["collect", "--input_dir", str(runs), "--metric", "worst", "by_class"]) == 0
    text = capsys.readouterr().out
    assert (
        "ID worst-domain accuracy" in text and "OOD accuracy by class" in text and "Worst" in text
    )


def test_the_confusion_matrix_adds_runs_up(runs, tmp_path, monkeypatch):
    drawn, draw = [], run_plots.confusion_figure
    monkeypatch.setattr(run_plots, "confusion_figure", lambda *a: drawn.append(a[0]) or draw(*a))
    words = [str(runs / "0"), str(runs / "1"), "--output", str(tmp_path / "confusion.png")]
    assert main(["plot", "confusion", *words, "--selection", "iid"]) == 0
    assert (drawn[0] == sum(confusion_matrix(*pairs(runs / n, "in")[0]) for n in "01")).all()


@pytest.mark.parametrize(("select_by", "step"), [("accuracy", 0), ("balanced", 2)])
def test_selection_can_use_balanced_accuracy(select_by, step, tmp_path, monkeypatch):
    import torch

    labels = torch.tensor([0, 0, 0, 0, 1])
    guesses = iter([[0, 0, 0, 0, 0], [0, 0, 1, 1, 1]])  # 80% and 60%; balanced, 50% and 75%
    original = Evaluator.score

    def score(self, model, parts):
        if (guess := next(guesses, None)) is None:
            return original(self, model, parts)
        return dict.fromkeys(parts, Score(torch.eye(2)[guess], labels))

    monkeypatch.setattr(Evaluator, "score", score)
    summary = train(tmp_path, {"select_by": select_by}, steps=3)
    assert summary["selections"]["iid"]["step"] == step
    assert ("val_balanced_acc" in read_lines(tmp_path / "curve.jsonl")[0]) == bool(step)
