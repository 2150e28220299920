import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from dgproto_algo import load_model
from dgproto_algo.cli.main import main
from dgproto_algo.data.sources.generated import generate
from dgproto_algo.data.splits import split_domain
from dgproto_algo.hparams.spec import seed_hash
from dgproto_algo.results import collect
from tests.support import train

STEPS = {"steps": 30, "checkpoint_freq": 30}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("members")
    for name, lr in {"a": 2e-3, "b": 3e-3, "ruined": 3.0}.items():
        train(root / name, {"lr": lr}, **STEPS)
    train(root / "seed", seed=1, steps=1)
    train(root / "GCE", algorithm="GCE", steps=1)
    return root


def diwa(root, names, output, *more):
    words = [*(root / name for name in names), "--output_dir", output, "--average_weights", *more]
    return main(["ensemble", *map(str, words)])


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def test_it_scores_and_saves_the_mean_of_the_weights(runs, tmp_path):
    names = ["a", "b", "ruined"]
    assert diwa(runs, names, tmp_path) == 0
    members = [load_file(runs / name / "selected.safetensors") for name in names]
    model = load_model(tmp_path)
    assert_close(
        dict(model.algorithm.state_dict()), {k: sum(m[k] for m in members) / 3 for k in members[0]}
    )
    data, held_out = (
        generate("RotatedDigits", None, 0),
        split_domain(450, seed_hash(0, 0), True, 0.2),
    )
    logits = model(torch.tensor(data.pixels[held_out["in"]]).permute(0, 3, 1, 2) / 255)
    expected = (logits.argmax(dim=1).numpy() == data.labels[held_out["in"]]).mean()
    row = collect(tmp_path).query("metric == 'ood' and domain == '0'").iloc[0]
    assert (row.algorithm, row["mean"]) == ("DiWA", pytest.approx(100 * expected))
    assert "retrained" not in str(row.caveats)


def test_greedy_leaves_out_what_validation_rejects(runs, tmp_path):
    assert diwa(runs, ["ruined", "a", "b"], tmp_path, "greedy") == 0
    summary = summary_of(tmp_path)
    best = max(summary_of(runs / name)["selections"]["iid"]["val_acc"] for name in "ab")
    assert "ruined" not in str(summary["averaged"])
    assert summary["selections"]["iid"]["val_acc"] >= best
    assert diwa(runs, ["ruined", "a", "b"], tmp_path) == 2  # another result, so another folder


def test_retrained_members_are_noticed(runs, tmp_path):
    for name in "ab":
        shutil.copytree(runs / name, tmp_path / name)
    assert diwa(tmp_path, "ab", tmp_path / "mean") == 0
    shutil.copy(runs / "ruined" / "logits.safetensors", tmp_path / "b")
    assert "retrained" in str(collect(tmp_path / "mean").caveats[0])


@pytest.mark.parametrize(("other", "cause"), [("seed", "random weights"), ("GCE", "one network")])
def test_weights_that_cannot_be_averaged_are_refused(other, cause, runs, tmp_path, capsys):
    assert diwa(runs, ["a", other], tmp_path) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())
