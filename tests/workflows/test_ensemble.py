import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dgproto_algo import ERM
from dgproto_algo.cli.main import main
from dgproto_algo.data.sources.generated import generate
from dgproto_algo.data.splits import split_domain
from dgproto_algo.hparams.spec import seed_hash
from tests.support import train

EOA = {"eoa": True, "eoa_start": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("members")
    for seed in range(3):
        train(root / str(seed), EOA, seed=seed, steps=15, checkpoint_freq=7)
    train(root / "other trial", EOA, seed=3, trial_seed=1, steps=3)
    train(root / "plain", seed=4, steps=1)
    train(root / "short", {"eoa": True}, seed=5, steps=1)
    return root


def ensemble(root, names, output):
    return main(["ensemble", *(str(root / name) for name in names), "--output_dir", str(output)])


def test_the_ensemble_sums_the_averaged_models_logits(runs, tmp_path):
    assert ensemble(runs, "012", tmp_path) == ensemble(runs, "012", tmp_path) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    data, model = generate("RotatedDigits", None, 0), ERM((1, 28, 28), 10, 3, summary["hparams"])
    indices, total = split_domain(450, seed_hash(0, 0), True, 0.2)["in"], 0
    for name in "012":
        model.load_state_dict(load_file(runs / name / "eoa.safetensors"))
        total += model.predict(torch.tensor(data.pixels[indices]).permute(0, 3, 1, 2) / 255)
    expected = (total.argmax(dim=1).numpy() == data.labels[indices]).mean()
    assert (summary["args"]["algorithm"], len(summary["members"])) == ("EoA", 3)
    assert summary["selections"]["eoa"]["ood_acc"] == expected


@pytest.mark.parametrize(
    ("names", "output", "cause"),
    [
        (["0", "other trial"], "new", "differ in --trial_seed"),
        (["0", "plain"], "new", "no eoa model; train it with eoa: true"),
        (["0", "short"], "new", "no eoa model; train it past eoa_start"),
        (["0", "0"], "new", "repeats"),
        (["0", "missing"], "new", "not a finished run"),
        (["0"], "new", "at least two"),
        (["0", "1"], "2", "holds a different run"),
    ],
)
def test_unsound_ensembles_are_refused(runs, names, output, cause, capsys):
    assert ensemble(runs, names, runs / output) == 2
    assert cause in capsys.readouterr().err


def test_an_ensemble_has_its_members_caveats_on_that_selection(runs, tmp_path):
    for selection, count in (("swad", 1), ("eoa", 0)):
        words = ["--selection", selection, "--output_dir", str(tmp_path / selection)]
        assert main(["ensemble", str(runs / "0"), str(runs / "1"), *words]) == 0
        caveats = json.loads((tmp_path / selection / "summary.json").read_text())["caveats"]
        assert sum("no valley" in each["text"] for each in caveats) == count


def test_members_must_share_their_transition_matrix(tmp_path, capsys):
    for shift in (1, 2):
        matrix = 0.75 * torch.eye(10) + 0.25 * torch.eye(10).roll(shift, dims=1)
        noise = {"noise_matrix": matrix.tolist()}
        train(tmp_path / str(shift), noise | EOA, seed=shift, steps=3)
    assert ensemble(tmp_path, "12", tmp_path / "new") == 2
    assert "differ in noise_matrix;" in capsys.readouterr().err


def test_a_member_that_lacks_newer_keys_neither_is_refused_nor_counts_as_another_recipe(
    runs, tmp_path, capsys
):
    for name in "01":
        shutil.copytree(runs / name, tmp_path / name)
    summary = json.loads((tmp_path / "1" / "summary.json").read_text())
    for key in ("noise_matrix", "clean_labels", "clean_rounds", "clean_action", "class_token"):
        summary["hparams"].pop(key, None)
    (tmp_path / "1" / "summary.json").write_text(json.dumps(summary))
    tables = []
    for root, output in ((runs, tmp_path / "alike"), (tmp_path, tmp_path / "mixed")):
        assert ensemble(root, "01", output) == 0
        capsys.readouterr()
        assert main(["collect", "--input_dir", str(output)]) == 0
        tables.append(capsys.readouterr().out)
    assert tables[0] == tables[1]


def test_the_same_model_with_a_further_average_is_no_new_member(runs, tmp_path, capsys):
    train(tmp_path / "again", EOA | {"swad": True}, seed=0, steps=15, checkpoint_freq=7)
    assert ensemble(runs, ["0", tmp_path / "again"], tmp_path / "new") == 2
    assert "repeats" in capsys.readouterr().err


def test_another_ensemble_is_not_overwritten(runs, tmp_path):
    assert [ensemble(runs, names, tmp_path) for names in ("01", "02", "012")] == [0, 2, 2]
