"""Vision transformers, DINOv2, and timm's CNNs other than ResNets."""

import copy

import pytest
import safetensors.torch
import timm
import torch
from torch.testing import assert_close

from dgproto_algo import UserError, algorithm_class
from dgproto_algo.backbones import dinov2, pool
from dgproto_algo.spec.catalog import ALGORITHMS
from tests.backbones.test_backbones import build
from tests.support import minibatches

CNN = ["stem", "layer1", "layer2", "layer3", "layer4"]


def built(name, **hparams):
    torch.manual_seed(0)
    return build(name, **{"image_size": 64} | hparams).eval()


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("test_convnext", CNN),
        ("test_efficientnet", CNN),
        ("regnetx_002", CNN),
        ("test_mambaout", CNN),  # channels last
        ("test_vit", ["stem", *(f"block{index}" for index in range(1, 7))]),
        ("xcit_nano_12_p16_224", ["all"]),
    ],
)
def test_the_stages_compute_timms_features_and_freeze_one_by_one(name, stages):
    backbone, x = built(name), torch.randn(2, 3, 64, 64)
    assert list(backbone.stages()) == stages
    widths, expected = [], backbone.network.forward_features(x)
    z = backbone(x, lambda stage, output: widths.append(output.shape[1]) or output)
    assert tuple(widths) == backbone.widths
    if expected.ndim == 3:
        assert_close(pool(z), torch.cat([expected[:, 1:].mean(dim=1), expected[:, 0]], dim=1))
        assert_close(z[:, : expected.shape[2], 1, 2], expected[:, 1 + 4 + 2])
    else:
        assert_close(z, expected.permute(0, 3, 1, 2) if "mambaout" in name else expected)
    for stage in stages:
        frozen = copy.deepcopy(backbone)
        frozen.freeze_until(stage)
        middle, frozen.skips_frozen = frozen.frozen_output(x), True
        assert not middle.requires_grad
        assert_close(frozen(middle), z)
        if trained := [p for p in frozen.parameters() if p.requires_grad]:
            assert len(torch.autograd.grad(frozen(middle).sum(), trained)) == len(trained)
        assert bool(trained) == (stage != stages[-1])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_an_algorithm_trains_the_backbone_or_says_that_it_cannot(algorithm, name):
    arguments = (3, 32, 32), 5, 3, {"backbone": name, "pretrained": False, "batch_size": 4}
    if (algorithm, name) == ("MixStyle", "test_vit"):
        with pytest.raises(UserError, match=r"MixStyle .* test_vit"):
            algorithm_class(algorithm)(*arguments)
        return
    model = algorithm_class(algorithm)(*arguments)
    model.prepare(12, 10)
    before = next(model.featurizer.parameters()).clone()
    model.update(minibatches((3, 32, 32)))
    assert not torch.equal(before, next(model.featurizer.parameters()))


def test_the_map_follows_class_token_and_map_size():
    x, whole = torch.randn(2, 3, 64, 64), built("test_vit")
    z = built("test_vit", class_token=False, map_size=2)(x)
    assert z.shape == (2, whole.n_outputs // 2, 2, 2)
    assert_close(z[:, :, 0, 1], pool(whole(x)[:, : z.shape[1], :2, 2:]))


def test_the_normalisation_is_that_of_the_weights():
    assert built("vit_tiny_patch16_224.augreg_in21k").mean == (0.5, 0.5, 0.5)


def test_a_vits_file_serves_another_image_size(tmp_path):
    state = timm.create_model("test_vit").state_dict()
    safetensors.torch.save_file(state, tmp_path / "w")
    network = built("test_vit", pretrained=True, weights=str(tmp_path / "w")).network
    assert torch.equal(network.blocks[0].attn.qkv.weight, state["blocks.0.attn.qkv.weight"])
    assert network.pos_embed.shape[1] == 1 + 4 * 4


@pytest.mark.parametrize(
    ("name", "hparams", "message"),
    [
        ("test_vit", {"image_size": 40}, "multiple of 16"),
        ("test_vit", {"freeze_until": "layer9"}, "unknown freeze_until stage"),
        ("pit_ti_distilled_224", {}, "neither a feature map nor"),
        ("vgg11", {"image_size": 16}, "cannot take 16 px"),
        ("facebook/dinov2-smal", {}, "did you mean 'facebook/dinov2-small'"),
    ],
)
def test_what_cannot_work_is_refused(name, hparams, message):
    with pytest.raises(UserError, match=message):
        built(name, **hparams)


@pytest.mark.slow
def test_dinov2_computes_what_transformers_computes():
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    try:
        dinov2.download(name)
    except Exception:
        pytest.skip(f"cannot download {name}")
    x = torch.randn(2, 3, 56, 56)
    tokens = transformers.AutoModel.from_pretrained(name).eval()(x).last_hidden_state
    backbone = built(name, pretrained=True, image_size=56)
    z = backbone(x).flatten(2).transpose(1, 2)
    expected = torch.cat([tokens[:, 1:], tokens[:, :1].expand(-1, 16, -1)], dim=2)
    assert_close(z, expected, rtol=1e-4, atol=1e-4)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    assert (backbone.mean, backbone.std) == (
        tuple(processor.image_mean),
        tuple(processor.image_std),
    )
