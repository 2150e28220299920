"""The caller's global state changes no result, and is as it was afterwards."""

import contextlib
import itertools
import random
import shutil

import numpy as np
import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from dgproto_algo.isolation import isolated
from tests.support import TINY, write_folders

FROZEN = TINY | {"freeze_until": "all", "data_augmentation": False, "swad": True, "eoa": True}
NEWER = (torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul, mkldnn.conv)
CHANGES = [
    lambda: None,
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: setattr(cuda.matmul, "allow_tf32", True),
    lambda: setattr(cudnn, "allow_tf32", False),
    lambda: setattr(cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
    lambda: setattr(mkldnn.conv, "fp32_precision", "bf16"),
    lambda: setattr(torch.backends, "fp32_precision", "tf32"),
]


def switches():
    found = [owner.fp32_precision for owner in NEWER]
    older = lambda: cuda.matmul.allow_tf32, lambda: cudnn.allow_tf32
    for read in (torch.get_float32_matmul_precision, *older):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


def state():
    draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_device()
    return switches(), draws, modes, torch.get_default_dtype(), cudnn.benchmark, cudnn.deterministic


@pytest.mark.parametrize("precision", ["default", "fp32", "tf32"])
def test_any_mix_of_the_old_and_new_switches_is_overridden_and_put_back(precision):
    with isolated(precision):
        expected = switches()
    assert expected[-2:] == [precision == "tf32", precision != "fp32"]
    for changes in itertools.product(CHANGES, repeat=2):
        with isolated():
            for change in changes:
                change()
            before = switches()
            with isolated(precision):
                assert switches() == expected
            assert switches() == before


def test_a_switch_that_followed_the_one_above_it_still_does():
    with isolated():
        cuda.matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
        with isolated():
            pass
        torch.backends.fp32_precision = "ieee"
        assert cuda.matmul.fp32_precision == "ieee"


def everything(root, data):
    """Call every entry, check the caller's state after each, and return all that they gave."""
    before, run, image = state(), root / "run", data / "art" / "cat" / "00.png"
    mean = root / "mean"
    where = {"data_dir": data, "cache_dir": root / "cache", "device": "cpu"}
    small = {name: TINY[name] for name in ("backbone", "image_size")}
    features = np.random.default_rng(0).normal(size=(60, 4)) + 4 * np.eye(4)[np.arange(60) % 3]

    def train(folder, **flags):
        return dg.train(dataset="Folders", output_dir=folder, steps=2, **flags, **where)

    def command(*words):
        assert main([*map(str, words), "--device", "cpu"]) == 0

    calls = [
        lambda: train(run, hparams=FROZEN).summary["selections"],
        lambda: train(root / "other", hparams=FROZEN | {"lr": 1e-3}).summary["selections"],
        lambda: command("ensemble", run, root / "other", "--average_weights", "--output_dir", mean),
        lambda: (mean / "logits.safetensors").read_bytes(),
        lambda: dg.audit(hparams=small | {"precision": "default"}, **where).to_dict(),
        lambda: dg.find_wrong_labels(features, np.arange(60) % 3).to_dict(),
        lambda: dg.load_model(run).predict(image).to_dict(),
        lambda: dg.load_model(run).preprocess(image).numpy().tobytes(),
        lambda: command("suspects", run, "--selection", "last", "--max_images", 1),
    ]
    results = []
    for call in calls:
        results.append(call())
        assert state() == before
    files = [*root.glob("cache/features/*/0"), run / "logits.safetensors", run / "suspects.csv"]
    results += sorted(file.read_bytes() for file in files)
    shutil.rmtree(root)
    return results


@pytest.mark.slow
def test_every_entry_gives_the_same_results_and_leaves_the_state_alone(tmp_path):
    data = write_folders(tmp_path / "data", per_class=5)
    expected = everything(tmp_path / "plain", data)
    with isolated(), contextlib.ExitStack() as caller:
        torch.set_float32_matmul_precision("medium")
        cudnn.conv.fp32_precision, cudnn.benchmark = "ieee", True
        torch.set_default_dtype(torch.float64)
        for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")):
            caller.enter_context(mode)
        assert everything(tmp_path / "unusual", data) == expected


def test_the_generators_of_a_gpu_in_use_are_put_back(monkeypatch):
    gpu = {"generators": "the caller's", "device": 1}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: gpu["generators"])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda new: gpu.update(generators=new))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpu["device"])
    monkeypatch.setattr(torch.cuda, "set_device", lambda new: gpu.update(device=new))
    with isolated():
        gpu.update(generators="a run's", device=0)
    assert gpu == {"generators": "the caller's", "device": 1}
