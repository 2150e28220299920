"""The baselines against plain statements of their formulas."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from dgproto_algo import algorithm_class
from dgproto_algo.algorithms.base import joined
from dgproto_algo.algorithms.baselines import draws
from dgproto_algo.algorithms.baselines.coral import coral_distance
from dgproto_algo.algorithms.baselines.mixstyle import mix_styles
from dgproto_algo.algorithms.baselines.rsc import below_quantile
from dgproto_algo.training.weights import trainable
from tests.support import minibatches

BATCHES = minibatches((3, 40, 36), domains=2, size=2, dtype=torch.float64)
X, Y = joined(BATCHES)
OTHER = torch.tensor([2, 3, 1, 0])


def build(name, **hparams):
    torch.manual_seed(0)
    given = {"backbone": "digits_cnn", "pretrained": False} | hparams
    return algorithm_class(name)((3, 40, 36), 5, 2, given).double()


def script(monkeypatch, uniforms, shares):
    uniforms = iter(uniforms)
    monkeypatch.setattr(draws, "uniform", lambda n, x: x.new_tensor(next(uniforms)))
    monkeypatch.setattr(draws, "beta", lambda alpha, n, x: x.new_tensor(shares))
    monkeypatch.setattr(draws, "permutation", lambda n, x: OTHER)


def assert_same_loss(model, ours, expected):
    parameters = [p for p in model.parameters() if p.requires_grad]
    assert_close(ours, expected)
    assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(expected, parameters))


def resnet_stages(backbone, x, after=lambda stage, z: z):
    net = backbone.network
    outputs = [net.maxpool(net.act1(net.bn1(net.conv1(x))))]
    for stage, layer in enumerate([net.layer1, net.layer2, net.layer3, net.layer4], start=1):
        outputs.append(after(stage, layer(outputs[-1])))
    return outputs


def test_mixstyle_mixes_detached_statistics_after_stages_1_to_3(monkeypatch):
    model, shares = build("MixStyle", backbone="resnet10t"), [0.1, 0.5, 0.8, 0.3]
    script(monkeypatch, [[0.2], [0.7], [0.4]], shares)  # the second layer sits out

    def mix(stage, z):
        if stage not in (1, 3):
            return z
        mean = z.detach().flatten(2).mean(2)[..., None, None]
        std = (z.detach().flatten(2).var(2)[..., None, None] + 1e-6).sqrt()
        return torch.stack(
            [
                (z[i] - mean[i]) / std[i] * (lam * std[i] + (1 - lam) * std[j])
                + (lam * mean[i] + (1 - lam) * mean[j])
                for i, (j, lam) in enumerate(zip(OTHER, shares, strict=True))
            ]
        )

    expected = F.cross_entropy(model.head(resnet_stages(model.featurizer, X, mix)[-1]), Y)
    assert_same_loss(model, model.objective(BATCHES)["loss"], expected)
    assert_close(model.eval().predict(X), model.head(resnet_stages(model.featurizer, X)[-1]))


@pytest.mark.parametrize(
    ("chance", "share", "centre"),
    [
        (0.1, 0.6, [0.5, 0.5]),
        (0.1, 0.2, [0.02, 0.97]),
        (0.1, 1.0, [0.3, 0.3]),
        (0.9, 0.5, [0.5, 0.5]),
    ],
)
def test_cutmix_weights_the_labels_by_the_clipped_box(monkeypatch, chance, share, centre):
    model = build("CutMix", cutmix_prob=0.5)
    script(monkeypatch, [[chance], centre], [share])
    x, kept = X.clone(), 1.0
    if chance < 0.5:
        row, column = int(centre[0] * 40), int(centre[1] * 36)
        height, width = int(40 * math.sqrt(1 - share)), int(36 * math.sqrt(1 - share))
        top, bottom = np.clip([row - height // 2, row + height // 2], 0, 40)
        left, right = np.clip([column - width // 2, column + width // 2], 0, 36)
        x[:, :, top:bottom, left:right] = X[OTHER][:, :, top:bottom, left:right]
        kept = 1 - (bottom - top) * (right - left) / (40 * 36)
    logits = model.predict(x)
    expected = F.cross_entropy(logits, Y) * kept + F.cross_entropy(logits, Y[OTHER]) * (1 - kept)
    assert_same_loss(model, model.objective(BATCHES)["loss"], expected)


def test_sam_steps_from_the_original_weights_along_the_displaced_gradient():
    model = build("SAM", sam_rho=0.3, weight_decay=0.1)
    plain = copy.deepcopy(model)
    adam = torch.optim.Adam(plain.parameters(), lr=model.hparams["lr"], weight_decay=0.1)

    def gradient(network):
        return torch.autograd.grad(F.cross_entropy(network.predict(X), Y), network.parameters())

    for _ in range(2):
        first, displaced = gradient(plain), copy.deepcopy(plain)
        norm = torch.cat([g.flatten() for g in first]).norm()
        for parameter, g in zip(displaced.parameters(), first, strict=True):
            parameter.data += 0.3 * g / norm
        for parameter, g in zip(plain.parameters(), gradient(displaced), strict=True):
            parameter.grad = g
        adam.step()
        model.step(BATCHES)
        assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
        assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-9)


def test_miro_holds_five_stages_near_a_frozen_reference():
    model = build("MIRO", backbone="resnet10t", freeze_bn=False, lr=1e-3)
    initial = copy.deepcopy(model.featurizer).eval()
    assert all(torch.allclose(F.softplus(v) + 1e-5, v * 0 + 0.1) for v in model.raw_variances)
    raw = model.raw_variances[0].detach().clone()
    model.train().step(BATCHES)
    assert (model.raw_variances[0] - raw).abs().max().item() == pytest.approx(1e-2, rel=1e-3)
    outputs, penalty = resnet_stages(model.featurizer, X), 0
    for f, f0, raw in zip(outputs, resnet_stages(initial, X), model.raw_variances, strict=True):
        variance = ((1 + raw.exp()).log() + 1e-5)[:, None, None]
        penalty += ((f - f0.detach()) ** 2 / variance + variance.log()).mean() / 2
    expected = F.cross_entropy(model.head(outputs[-1]), Y) + 0.01 * penalty
    assert_same_loss(model, model.objective(BATCHES)["loss"], expected)
    assert_close(model.reference.state_dict(), initial.state_dict(), rtol=0, atol=0)
    assert not any(name.startswith("reference") for name in trainable(model))


@given(st.integers(2, 9), st.integers(2, 9), st.integers(2, 30))
def test_coral_equals_the_difference_of_covariances(n, m, width):
    random = np.random.default_rng(width)
    a, b = random.normal(size=(n, width)), random.normal(1, 2, size=(m, width))
    expected = ((a.mean(0) - b.mean(0)) ** 2).mean() + ((np.cov(a.T) - np.cov(b.T)) ** 2).mean()
    assert coral_distance(torch.tensor(a), torch.tensor(b)).item() == pytest.approx(expected)


@pytest.mark.parametrize(("n", "q"), list(itertools.product([1, 4, 24, 25], [0, 0.5, 2 / 3, 1])))
def test_rscs_quantile_is_numpys(n, q):
    for values in (np.random.default_rng(n).normal(size=n), np.arange(n) // 3):
        expected = values < np.percentile(values, 100 * q).round(12) - 1e-11
        assert below_quantile(torch.tensor(values), q).tolist() == expected.tolist()


@pytest.mark.parametrize("alpha", [0.01, 0.1, 1.0, 8.0])
def test_beta_draws_have_the_beta_distribution(alpha):
    torch.manual_seed(0)
    drawn, points = draws.beta(alpha, 40_000, X).numpy(), np.array([1e-4, 0.1, 0.4, 0.6, 0.999])
    shares = (drawn[:, None] <= points).mean(axis=0)
    np.testing.assert_allclose(shares, stats.beta.cdf(points, alpha, alpha), atol=0.01)


@pytest.mark.parametrize(("shape", "std"), [((1, 1), 1e-3), ((1, 2), 2**0.5), ((2, 1), 2**0.5)])
def test_mixstyle_takes_the_sample_variance_of_the_smallest_maps(shape, std):
    count = math.prod(shape)
    z = torch.tensor([[-1.0, 1], [5, 5]]).double()[:, :count].reshape(2, 1, *shape)
    mixed = mix_styles(z, torch.zeros(2).double(), torch.tensor([1, 0]))
    assert_close(mixed[0], (z[0] - z[0].mean()) / std * 1e-3 + 5, rtol=0, atol=1e-8)


def test_mixup_cuts_batches_to_the_smallest():
    (x, y), other = BATCHES
    uneven = [(torch.cat([x, X]), torch.cat([y, Y])), other]
    assert_close(build("Mixup").objective(uneven), build("Mixup").objective(BATCHES))
