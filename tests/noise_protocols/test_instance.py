"""Instance-dependent noise, and a rate for each domain."""

import numpy as np
import pytest
from scipy import special, stats

from dgproto_algo.cli.main import main
from dgproto_algo.results import collect
from noise_protocols import corrupt_labels, instance_scores
from tests.support import read_csv, train, train_flags, write_folders

INSTANCE = {"noise_type": "instance", "noise_rate": 0.4, "noisy_val": True}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folders = write_folders(tmp_path_factory.mktemp("data"), per_class=25)
    return {"dataset": "Folders", "data_dir": folders, "steps": 1}


@pytest.mark.parametrize("rate", [0.05, 0.4, 1])
def test_labels_follow_xias_distribution(rate):
    count, scores = 40000, np.array([0.5, 9.0, -1.0, 1.0])
    noisy = corrupt_labels([1] * count, 4, "instance", rate, 0, scores=np.tile(scores, (count, 1)))
    flips = stats.truncnorm(-rate / 0.1, (1 - rate) / 0.1, rate, 0.1).mean()
    expected = np.insert(flips * special.softmax(scores[[0, 2, 3]]), 1, 1 - flips)
    assert stats.chisquare(np.bincount(noisy), count * expected).pvalue > 1e-3


def test_each_class_has_one_standard_normal_projection():
    pixels, images = np.eye(600), np.random.default_rng(0).random((6, 20, 30))
    projections = [instance_scores(pixels, [label] * 600, 3, seed=5) for label in range(3)]
    assert all(stats.kstest(w.ravel(), "norm").pvalue > 1e-3 for w in projections)
    assert abs(np.corrcoef(projections[0].ravel(), projections[1].ravel())[0, 1]) < 0.1
    labels = [2, 0, 1, 1, 0, 2]
    expected = [x.ravel() @ projections[y] for x, y in zip(images, labels, strict=True)]
    assert instance_scores(images, labels, 3, seed=5) == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("kind", "scores"), [("instance", None), ("pair", np.zeros((2, 3))), ("instance", [[0, 1]])]
)
def test_scores_are_checked(kind, scores):
    with pytest.raises(ValueError, match="scores"):
        corrupt_labels([0, 1], 3, kind, 0.4, 0, scores=scores)


def test_the_draw_ignores_the_algorithm_the_image_size_and_the_held_out_domain(options, tmp_path):
    summary = train(tmp_path / "a", INSTANCE, **options)
    other = {"algorithm": "GCE", "seed": 4, "test_envs": 1, "no_cache": True}
    train(tmp_path / "b", INSTANCE | {"image_size": 20}, **options | other)
    a, b = (
        [row for row in read_csv(tmp_path / run / "noise.csv") if row["domain"] == "sketch"]
        for run in "ab"
    )
    assert a == b and 0.25 < summary["real_noise_rate"] < 0.55


def test_generated_data_takes_it_too(tmp_path):
    assert 0.35 < train(tmp_path, INSTANCE, steps=1)["real_noise_rate"] < 0.45


def test_each_domain_gets_the_draw_of_its_own_rate(options, tmp_path):
    def changed(name, rate):
        hparams = {"noise_type": "pair", "noise_rate": rate, "swad": False}
        assert not train(tmp_path / name, hparams, test_envs="none", **options)["caveats"]
        return read_csv(tmp_path / name / "noise.csv")

    expected = [row for row in changed("a", 0.2) if row["domain"] == "art"]
    expected += [row for row in changed("b", 0.45) if row["domain"] == "sketch"]
    assert changed("c", {"sketch": 0.45, "art": 0.2, "photo": 0}) == expected
    table = collect(tmp_path).query("is_average and metric == 'id'")
    assert sorted(map(str, table.noise_rate)) == ["0.2", "0.45", "{'art': 0.2, 'sketch': 0.45}"]


def test_rates_for_no_source_domain_are_reported(options, tmp_path, capsys):
    hparams = {"noise_type": "pair", "noise_rate": {"skech": 0.4}}
    assert main(["train", *train_flags(tmp_path, hparams, **options)]) == 2
    assert "did you mean 'sketch'" in capsys.readouterr().err
    summary = train(tmp_path, hparams | {"noise_rate": {"art": 0.4}}, **options)
    assert "names no source domain" in summary["caveats"][0]["text"]
