"""Data that a program holds."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import dgproto_algo as dg
from dgproto_algo.data.load import load_dataset
from tests.support import TINY, listed, train


def loaded(objects):
    return load_dataset("InMemory", None, image_size=16, objects=objects)


def test_every_kind_of_image_is_read_alike(folders):
    expected = load_dataset("Folders", str(folders), image_size=16)
    trees = {name: ImageFolder(folders / name) for name in expected.domains}
    pixels = torch.tensor(np.stack([image for image, _ in trees["sketch"]])).permute(0, 3, 1, 2)
    tensors = TensorDataset(pixels / 255, torch.tensor(trees["sketch"].targets))
    tensors.classes = expected.classes
    paths = [(path, expected.classes[label]) for path, label in trees["photo"].samples]
    data = loaded({"art": Subset(trees["art"], range(30)), "photo": paths, "sketch": tensors})
    assert (data.classes, data.sizes) == (expected.classes, expected.sizes)
    assert (data.labels == expected.labels).all() and data.from_files
    assert (data.pixels[np.arange(90)] == expected.pixels[np.arange(90)]).all()


def test_its_fingerprint_follows_pixels_and_labels():
    def fingerprint(colour, label):
        pairs = [(Image.new("L", (4, 4), colour), label), (Image.new("L", (4, 4)), 0)]
        return loaded({"only": pairs}).fingerprint

    assert fingerprint(1, 1) == fingerprint(1, 1) not in (fingerprint(2, 1), fingerprint(1, 2))


def test_normalised_images_are_refused():
    with pytest.raises(dg.UserError, match=r"image 0 of only .* without normalising"):
        loaded({"only": [(torch.full((3, 4, 4), -1.0), label) for label in (0, 1)]})


def test_random_transforms_are_refused(folders):
    with pytest.raises(dg.UserError, match="art has a random transform"):
        loaded({"art": ImageFolder(folders / "art", transforms.ColorJitter(0.9, 0.9))})


def test_integer_labels_keep_their_numbers():
    pairs = [(np.full((4, 4), label, np.uint8), label) for label in range(12)]
    assert loaded(pairs).labels.tolist() == list(range(12))


def test_torch_datasets_train_as_their_folders_do(folders, tmp_path):
    trees = {path.name: ImageFolder(path) for path in sorted(folders.iterdir())}
    flags = {"steps": 6, "checkpoint_freq": 2, "device": "cpu", "hparams": TINY}
    result = dg.train(dataset=trees, output_dir=tmp_path / "a", **flags)
    expected = train(tmp_path / "b", dataset="Folders", data_dir=folders)
    assert result.summary["selections"] == expected["selections"]
    with pytest.raises(dg.UserError, match="fingerprint"):
        dg.train(
            dataset=trees | {"art": Subset(trees["art"], range(29))},
            output_dir=tmp_path / "a",
            **flags,
        )


def test_a_hugging_face_dataset_with_its_columns_and_splits(folders):
    datasets = pytest.importorskip("datasets")
    frame = listed(folders).iloc[::-1]
    columns = {"image": [str(folders / path) for path in frame.path], "domain": list(frame.domain)}
    names = ["fox", "cat", "dog"]
    hub = datasets.Dataset.from_dict(columns | {"label": list(map(names.index, frame.label))})
    hub = hub.cast_column("image", datasets.Image()).cast_column(
        "label", datasets.ClassLabel(names=names)
    )
    data, expected = (
        loaded(hub.with_format("torch")),
        load_dataset("Folders", str(folders), image_size=16),
    )
    within = np.arange(90).reshape(3, 30)[:, ::-1].ravel()
    assert (data.domains, data.classes) == (expected.domains, names)
    assert [names[y] for y in data.labels] == [expected.classes[y] for y in expected.labels[within]]
    assert (data.pixels[np.arange(90)] == expected.pixels[within]).all()
    assert loaded(hub.to_pandas().assign(label=list(frame.label))).sizes == data.sizes
    split = loaded(hub.train_test_split(20, seed=0))
    assert split.domains == expected.domains and np.bincount(split.splits).tolist() == [70, 0, 20]
