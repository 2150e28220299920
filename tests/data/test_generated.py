import struct

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

from dgproto_algo.data.sources.generated import generate


@pytest.fixture
def mnist(tmp_path):
    """MNIST's four files, holding one bar-shaped image 3,000 times each."""
    raw, count = tmp_path / "MNIST" / "raw", 3000
    raw.mkdir(parents=True)
    bar = np.zeros((28, 28), np.uint8)
    bar[12:16, 4:20] = 255
    for prefix in ("train", "t10k"):
        images = struct.pack(">4i", 2051, count, 28, 28) + bar.tobytes() * count
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(images)
        labels = struct.pack(">2i", 2049, count) + bytes([2]) * count
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(labels)
    return str(tmp_path), bar


def test_rotated_digits_deal_out_every_digit_by_trial():
    data, again, other = (generate("RotatedDigits", None, seed) for seed in (0, 0, 1))
    assert data.input_shape == (1, 28, 28) and data.sizes == [450, 449, 449, 449]
    assert sorted(data.labels) == sorted(load_digits().target)
    assert np.array_equal(data.pixels, again.pixels)
    assert not np.array_equal(data.labels, other.labels) and data.fingerprint == other.fingerprint


def test_rotated_mnist_turns_as_torchvision_does(mnist):
    data = generate("RotatedMNIST", mnist[0], 0)
    assert data.sizes == [1000] * 6
    for start, degrees in zip(data.starts, range(0, 90, 15), strict=True):
        expected = rotate(torch.tensor(mnist[1])[None], degrees, InterpolationMode.BILINEAR)
        np.testing.assert_allclose(data.pixels[start, ..., 0] * 1.0, expected[0], atol=1)


def test_coloured_mnist_has_its_correlations(mnist):
    data = generate("ColoredMNIST", mnist[0], 0)
    assert data.input_shape == (2, 28, 28) and data.labels.mean() == pytest.approx(0.75, abs=0.02)
    agrees = data.pixels.sum(axis=(1, 2)).argmax(axis=1) == data.labels
    np.testing.assert_allclose(agrees.reshape(3, -1).mean(axis=1), [0.9, 0.8, 0.1], atol=0.03)
