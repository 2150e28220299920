import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from dgproto_algo import default_hparams
from dgproto_algo.cli.main import main
from dgproto_algo.data.sources.generated import generate
from dgproto_algo.data.splits import make_splits
from dgproto_algo.results import collect
from tests.reporting.fakes import domainbeds
from tests.support import NOISE, read_lines, train

NOISY_VAL = NOISE | {"noisy_val": True}


def cell(root, selection="leave_one_out"):
    frame = collect(root, selections=[selection]).query("domain == '0' and metric == 'ood'")
    (row,) = frame.itertuples()
    return row


def pair(root, other, curve, noisy=(), **options):
    """Write a run that holds out 0 and `other`, with its accuracies on those at each step."""
    folder = domainbeds(root, [(0.5, x) for x in curve], test_envs=[0, other], **options)
    lines = (folder / "results.jsonl").read_text().splitlines()
    for step, x in enumerate(noisy):
        added = f', "env0_noisy_in_acc": 0, "env{other}_noisy_in_acc": {x}}}'
        lines[step] = lines[step][:-1] + added
    (folder / "results.jsonl").write_text("\n".join(lines) + "\n")


def test_a_held_out_pair_is_scored_on_the_labels_that_sources_would_have(tmp_path):
    train(tmp_path, NOISY_VAL, test_envs=[0, 2], eval_all=True)
    data, hparams = generate("RotatedDigits", None, 0), default_hparams("ERM", "RotatedDigits")
    images = make_splits(data, [0, 2], 0, hparams).parts[2, "in"]
    labels = make_splits(data, [0], 0, hparams | NOISE).labels[images]
    predicted = load_file(tmp_path / "logits.safetensors")["last/2/in"].argmax(axis=1)
    record = read_lines(tmp_path / "results.jsonl")[-1]
    assert record["env2_noisy_in_acc"] == np.mean(predicted == labels)
    assert record["env2_in_acc"] == np.mean(predicted == data.labels[images])


def test_noisy_validation_selects_on_those_scores(tmp_path):
    domainbeds(tmp_path, [(0.5, 0.1), (0.5, 0.2)], NOISY_VAL)
    for other in (1, 2):
        pair(tmp_path, other, [0.9, 0.8], noisy=[0.5, 0.6], hparams=NOISY_VAL)
    row = cell(tmp_path)
    assert (row.mean, row.noisy_val) == (20, True)


@pytest.mark.parametrize("selection", ["leave_one_out", "oracle"])
def test_a_selection_on_clean_labels_does_not_claim_noisy_validation(selection, tmp_path):
    domainbeds(tmp_path, [(0.5, 0.1), (0.5, 0.2)], NOISY_VAL)
    pair(tmp_path, 1, [0.8, 0.9], hparams=NOISY_VAL)
    pair(tmp_path, 2, [0.8, 0.9], noisy=[0.9, 0.1], hparams=NOISY_VAL)
    row = cell(tmp_path, selection)
    assert (row.mean, row.noisy_val) == (20, False) and "on clean labels" in row.caveats[0]
    assert cell(tmp_path, "iid").noisy_val


def test_runs_with_clean_validation_keep_their_own_cell(tmp_path):
    for folder, test in (("a", 0.1), ("c", 0.2)):
        domainbeds(tmp_path / folder, [(0.5, test)], NOISY_VAL, seed=ord(folder))
    domainbeds(tmp_path / "b", [(0.5, 0.7)], NOISE)
    row = cell(tmp_path, "oracle")
    assert (row.mean, row.caveats) == (70, [])


@pytest.mark.parametrize("order", [1, -1])
def test_a_pairs_seeds_are_averaged(order, tmp_path):
    domainbeds(tmp_path, [(0.5, 0.1), (0.5, 0.2), (0.5, 0.3)])
    for seed, curve in enumerate([[0.9, 0.8, 0.1], [0.1, 0.8, 0.9]][::order]):
        for other in (1, 2):
            pair(tmp_path, other, curve, seed=seed)
    assert cell(tmp_path).mean == 20


def test_its_validation_is_the_mean_over_sources_seeds_and_reruns(tmp_path, capsys):
    domainbeds(tmp_path, [(0.5, 0.1)])
    for other, seed, accuracy in [(1, 0, 0.1), (1, 0, 0.3), (1, 1, 0.4), (2, 0, 0.9)]:
        pair(tmp_path, other, [accuracy], seed=seed)
    words = ["--selection", "leave_one_out", "--metric", "val", "--format", "json"]
    main(["collect", "--input_dir", str(tmp_path), *words])
    assert json.loads(capsys.readouterr().out)[0]["mean"] == pytest.approx(60)
    assert "0+1" not in set(collect(tmp_path).domain)  # the pairs serve the selection alone


def test_it_needs_a_pair_for_every_source(tmp_path):
    domainbeds(tmp_path, [(0.5, 0.1)])
    pair(tmp_path, 1, [0.5])
    assert set(collect(tmp_path).selection) == {"iid", "oracle"}
