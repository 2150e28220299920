import copy

import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from dgproto_algo import UserError, default_hparams
from dgproto_algo.backbones import build_backbone, live_batch_norms
from dgproto_algo.backbones.folding import FoldedBatchNorm2d, fold_batch_norms


def build(name, channels=3, **hparams):
    hparams = {"backbone": name, "pretrained": False} | hparams
    return build_backbone(channels, default_hparams("ERM", "PACS") | hparams)


@pytest.mark.parametrize("name", ["resnet18", "resnet26", "resnet10t", "seresnext26d_32x4d"])
def test_the_folded_network_matches_the_plain_one(name):
    torch.manual_seed(0)
    plain = timm.create_model(name, num_classes=0).double().eval()
    for layer in plain.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    folded = copy.deepcopy(build(name)).double().train()
    folded.network.load_state_dict(plain.state_dict())
    assert sum(isinstance(layer, FoldedBatchNorm2d) for layer in folded.modules()) > 10
    x = torch.randn(2, 3, 40, 40, dtype=torch.float64)
    ours, theirs = folded(x), plain.forward_features(x)
    assert_close(ours, theirs)
    assert ours.shape[1] == folded.n_outputs
    ours.square().mean().backward()
    theirs.square().mean().backward()
    assert_close([p.grad for p in folded.parameters()], [p.grad for p in plain.parameters()])
    assert_close(folded.network.state_dict(), plain.state_dict(), rtol=0, atol=0)


@given(*[st.integers(1, 8)] * 2, st.sampled_from([1, 3, 7]), st.integers(1, 2))
def test_tiny_maps_are_convolved_as_pytorch_does(height, width, kernel, stride):
    plain = nn.Sequential(nn.Conv2d(2, 3, kernel, stride, kernel // 2), nn.BatchNorm2d(3)).eval()
    fold_batch_norms(folded := copy.deepcopy(plain))
    x = torch.randn(2, 2, height, width, generator=torch.Generator().manual_seed(0))
    assert_close(folded(x), plain(x))


def test_statistics_move_only_when_not_frozen():
    backbone = build("resnet10t", freeze_bn=False, freeze_until="layer2").train()
    before = copy.deepcopy(backbone.state_dict())
    backbone(torch.randn(2, 3, 64, 64)).sum().backward()
    moved = {k.split(".")[1] for k, v in backbone.state_dict().items() if (v != before[k]).any()}
    trained = {k.split(".")[1] for k, p in backbone.named_parameters() if p.grad is not None}
    assert moved == trained == {"layer3", "layer4"}
    assert not live_batch_norms(build("resnet10t").train())


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_weights_come_from_a_local_file(tmp_path, save):
    state = timm.create_model("resnet10t").state_dict()
    save(state, tmp_path / "w")
    backbone = build("resnet10t", channels=4, pretrained=True, weights=str(tmp_path / "w"))
    assert torch.equal(backbone.network.conv1[0].weight, state["conv1.0.weight"][:, [0, 1, 2, 0]])
    assert str(tmp_path) in backbone.origin
    with pytest.raises(UserError, match="does not fit"):
        build("resnet18", weights=str(tmp_path / "w"))


def test_a_file_that_holds_no_weights_is_refused(tmp_path):
    (tmp_path / "w.pth").write_text("<html>")
    with pytest.raises(UserError, match="not a safetensors file or a PyTorch state dict"):
        build("resnet10t", weights=str(tmp_path / "w.pth"))


def test_a_failed_download_says_how_to_give_a_file(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(UserError, match=r'resnet18\.tv_in1k.*"weights"'):
        build("resnet18.tv_in1k", pretrained=True)


@pytest.mark.parametrize(
    ("name", "hint"), [("resnet18.a1_in1", "resnet18.a1_in1k"), ("resnt50.tv_in1k", "resnet50.tv")]
)
def test_an_unknown_backbone_gets_a_suggestion(name, hint):
    with pytest.raises(UserError, match=f"did you mean '{hint}"):
        build(name)
