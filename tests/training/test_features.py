"""The frozen stages' output, computed once."""

import signal
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from dgproto_algo import load_model
from dgproto_algo.backbones import Backbone
from dgproto_algo.cli.main import main
from dgproto_algo.data import cache
from dgproto_algo.training.loop import Trainer
from dgproto_algo.training.resume import Stopped
from tests.support import train, train_flags, write_folders

FROZEN = {"freeze_until": "layer1", "data_augmentation": False, "lr": 1e-4}
VIT = {"backbone": "test_vit", "pretrained": False, "image_size": 32}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data"))


@pytest.fixture
def options(data, tmp_path):
    return {"dataset": "Folders", "data_dir": data, "cache_dir": tmp_path / "cache"}


def entries(options):
    return list(options["cache_dir"].glob("features/*"))


@pytest.mark.parametrize(
    ("algorithm", "hparams"),
    [
        ("ProtoCollab", {}),
        ("SagNet", {"freeze_until": "all"}),
        ("SAM", VIT | {"freeze_until": "block2"}),
        ("ProtoCollab", VIT | {"freeze_until": "all", "map_size": 1}),
    ],
)
def test_cached_features_give_the_run_that_images_give(algorithm, hparams, options, tmp_path):
    options |= {"algorithm": algorithm}
    train(tmp_path / "images", FROZEN | hparams, no_cache=True, **options)
    assert not entries(options)
    train(tmp_path / "cached", FROZEN | hparams, data_on_device=True, **options)
    assert len(entries(options)) == 1
    logits = [load_file(tmp_path / name / "logits.safetensors") for name in ("images", "cached")]
    assert_close(*logits, rtol=1e-3, atol=1e-3)
    model, files = load_model(tmp_path / "cached", "last"), options["data_dir"].glob("art/*/*.png")
    predicted = model(model.from_pixels(np.stack(list(map(model.pixels, files)))))
    gaps = (logits[1]["last/0/in"][:, None] - predicted).abs().amax(dim=2)
    assert gaps.amin(dim=1).max() < 1e-4


def test_runs_share_features_unless_they_would_differ(options, tmp_path, monkeypatch):
    train(tmp_path / "first", FROZEN, **options)
    with monkeypatch.context() as patch:
        counts, original = [], Backbone.frozen_output
        patch.setattr(
            Backbone, "frozen_output", lambda b, x: counts.append(len(x)) or original(b, x)
        )
        train(tmp_path / "rsc", FROZEN | {"lr": 1e-3}, algorithm="RSC", test_envs=1, **options)
    assert counts == [1] and len(entries(options)) == 1  # one image, to learn the shape
    train(tmp_path / "weights", FROZEN, seed=1, **options)
    train(tmp_path / "stage", FROZEN | {"freeze_until": "layer2"}, **options)
    train(tmp_path / "size", FROZEN | {"image_size": 17}, **options)
    other = write_folders(tmp_path / "other", size=(20, 20))
    train(tmp_path / "data", FROZEN, **options | {"data_dir": other})
    assert len(entries(options)) == 4  # the other images join the first entry


@pytest.mark.parametrize("algorithm", ["Mixup", "CutMix", "ARM", "MixStyle", "MIRO", "ERM"])
def test_what_changes_the_frozen_stages_input_is_not_cached(algorithm, options, tmp_path, capsys):
    hparams = FROZEN | {"data_augmentation": algorithm == "ERM"}
    train(tmp_path / "run", hparams, algorithm=algorithm, steps=1, **options)
    assert "Features are not cached" in capsys.readouterr().out and not entries(options)


def test_without_room_the_run_warns_and_goes_on(options, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "free_bytes", lambda path: 1000 if "features" in path.parts else 1e9)
    assert train(tmp_path / "run", FROZEN, **options)["steps_taken"] == 6
    assert "cannot cache the features" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algorithm", "hparams", "idle"),
    [
        ("ProtoCollab", {}, "lambda_align"),
        ("CORAL", {}, "mmd_gamma"),
        ("ProtoCollab", {"lambda_align": 0}, None),
        ("ProtoCollab", {"freeze_until": "layer2"}, None),
    ],
)
def test_a_loss_with_nothing_to_train_is_named(algorithm, hparams, idle, options, tmp_path, capsys):
    train(
        tmp_path / "run", {"freeze_until": "all"} | hparams, algorithm=algorithm, steps=1, **options
    )
    text = capsys.readouterr().err
    assert f"{idle} has nothing left to train" in text if idle else "nothing left" not in text


def test_trials_of_a_generated_dataset_have_their_own_features(tmp_path):
    hparams, options = {"freeze_until": "layer2"}, {"steps": 1, "cache_dir": tmp_path / "cache"}
    train(tmp_path / "first", hparams, trial_seed=0, **options)
    train(tmp_path / "cached", hparams, trial_seed=1, **options)
    train(tmp_path / "images", hparams, trial_seed=1, no_cache=True, **options)
    logits = [load_file(tmp_path / name / "logits.safetensors") for name in ("images", "cached")]
    assert_close(*logits, rtol=1e-3, atol=1e-3)


def test_another_decoder_shares_neither_pixels_nor_features(options, tmp_path, monkeypatch):
    train(tmp_path / "first", FROZEN, steps=1, **options)
    for module in ("data.pixels", "training.features"):
        monkeypatch.setattr(f"dgproto_algo.{module}.DECODING", (1, "other"), raising=False)
    train(tmp_path / "second", FROZEN, steps=1, **options)
    assert len(entries(options)) == 2
    assert len(list(options["cache_dir"].glob("images/*"))) == 3  # with the first's thumbnails


def test_a_resumed_run_takes_features_from_its_saved_layers(options, tmp_path, monkeypatch):
    train(tmp_path / "unbroken", FROZEN, **options)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_checkpoint", mock.Mock(side_effect=Stopped(signal.SIGTERM)))
        assert main(["train", *train_flags(tmp_path / "run", FROZEN, **options)]) == 143
    monkeypatch.setattr("torch.manual_seed", lambda seed: None)  # as if PyTorch drew differently
    train(tmp_path / "run", FROZEN, **options)
    assert_close(
        *(load_file(tmp_path / name / "logits.safetensors") for name in ("run", "unbroken"))
    )
