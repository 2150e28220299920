"""Training checkpoints as the `weights` of a backbone."""

import argparse

import numpy as np
import pytest
import timm
import torch

from dgproto_algo import UserError
from dgproto_algo.backbones import build_backbone
from dgproto_algo.spec.resolve import resolve

NETWORK = "test_resnet"


def state(seed, prefix=""):
    torch.manual_seed(seed)
    return {prefix + name: t for name, t in timm.create_model(NETWORK).state_dict().items()}


def loaded(tmp_path, content, **more):
    torch.save(content, tmp_path / "saved.ckpt")
    hparams = {"backbone": NETWORK, "weights": str(tmp_path / "saved.ckpt")} | more
    return build_backbone(3, resolve("ERM", "PACS", hparams))


@pytest.mark.parametrize(
    ("content", "part"),
    [
        (lambda: {"state_dict_ema": state(1), "state_dict": state(0)}, "state_dict"),
        (lambda: {"state_dict": state(0, "net."), "best": np.float64(1)}, "state_dict.net"),
        (lambda: state(1, "module.encoder_k.") | state(0, "module.encoder_q."), "module.encoder_q"),
        (lambda: {"student": state(1), "teacher": state(0, "backbone.")}, "teacher.backbone"),
    ],
)
def test_the_right_part_is_taken_and_named(tmp_path, content, part):
    backbone = loaded(tmp_path, content() | {"args": argparse.Namespace(lr=0.1)})
    assert backbone.network.layer1[0].conv1.weight.equal(state(0)["layer1.0.conv1.weight"])
    assert backbone.origin.endswith(f"under {part}")


def test_among_equals_the_user_chooses(tmp_path):
    content = {"first": state(0), "second": state(1)}
    with pytest.raises(UserError, match="first, second; choose one with weights_part"):
        loaded(tmp_path, content)
    backbone = loaded(tmp_path, content, weights_part="second")
    assert backbone.network.layer1[0].conv1.weight.equal(state(1)["layer1.0.conv1.weight"])


def test_objects_are_not_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(UserError, match=r"not safe to load.*torch\.save"):
        loaded(tmp_path, {"state_dict": state(0), "callback": Marker()})
    assert not (tmp_path / "ran").exists()
