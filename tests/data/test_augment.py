import dataclasses

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from scipy.stats import ks_2samp, kstest
from torch.testing import assert_close
from torchvision.transforms import RandomResizedCrop

from dgproto_algo.data import augment

ADJUST = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]


def draws(n, size=(32, 32)):
    return augment.draw(np.random.default_rng(0), np.tile(size, (n, 1)))


def apply(images, drawn):
    return augment.augment(images, torch.from_numpy(augment.pack(drawn)))


def test_colours_match_torchvision_in_every_order():
    drawn = dataclasses.replace(draws(200), boxes=np.tile([0.0, 0, 1, 1], (200, 1)))
    assert len(np.unique(drawn.order, axis=0)) == 24
    torch.manual_seed(0)
    images = torch.randint(256, (200, 16, 16, 3), dtype=torch.uint8)
    images[:, 0], images[:, 1], images[:, 2, :, :2] = 0, 255, 90  # greys and tied channels
    for i, result in enumerate(apply(images, drawn)):
        x = images[i].permute(2, 0, 1) / 255
        x = TF.hflip(x) if drawn.flip[i] else x
        for operation in drawn.order[i]:
            x = ADJUST[operation](x, drawn.factors[i, operation])
        x = TF.rgb_to_grayscale(x, 3) if drawn.grey[i] else x
        assert_close(result, x * 255, atol=0.1, rtol=0)


@pytest.mark.parametrize("size", [(64, 64), (90, 70), (60, 200)])
def test_a_crop_of_the_cache_is_that_crop_of_the_original(size):
    xs, ys = np.meshgrid(np.linspace(0, 255, size[0]), np.linspace(0, 255, size[1]))
    original = Image.fromarray(np.stack([xs, ys, (xs + ys) / 2], axis=2).round().astype(np.uint8))
    cached = torch.tensor(np.array(original.resize((64, 64), Image.Resampling.BILINEAR)))
    plain = {"factors": np.tile([1.0, 1, 1, 0], (20, 1)), "grey": np.zeros(20, bool)}
    drawn = dataclasses.replace(draws(20, size), **plain)
    for i, result in enumerate(apply(cached.expand(20, -1, -1, -1), drawn)):
        left, top, width, height = (drawn.boxes[i] * np.tile(size, 2)).round().astype(int)
        expected = TF.resized_crop(original, top, left, height, width, [64, 64])
        expected = TF.pil_to_tensor(TF.hflip(expected) if drawn.flip[i] else expected)
        assert_close(result, expected.float(), atol=2, rtol=0)


@pytest.mark.parametrize("size", [(227, 227), (500, 333), (30, 900), (900, 30)])
def test_boxes_have_torchvisions_distribution(size):
    torch.manual_seed(0)
    image = Image.new("L", size)
    theirs = [RandomResizedCrop.get_params(image, (0.7, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    ours = (draws(1500, size).boxes * np.tile(size, 2)).round()[:, [1, 0, 3, 2]]
    for column in range(4):
        assert ks_2samp(ours[:, column], np.array(theirs)[:, column], method="asymp").pvalue > 1e-3


def test_the_other_parameters_have_domainbeds_ranges():
    drawn = draws(20_000)
    assert drawn.flip.mean() == pytest.approx(0.5, abs=0.01)
    assert drawn.grey.mean() == pytest.approx(0.1, abs=0.01)
    for column, low in enumerate([0.7, 0.7, 0.7, -0.3]):
        assert kstest(drawn.factors[:, column], "uniform", (low, 0.6)).pvalue > 1e-3
