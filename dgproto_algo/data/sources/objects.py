"""Images that a program holds: a dataset of ``(image, label)`` pairs for each domain."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.decode import Decoded, decode_files, to_square
from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import plain
from dgproto_algo.progress import progress_bar


def from_datasets(datasets: Any, side: int, photographs: bool = True) -> DomainData:
    """Read every image once, into a temporary file. Classes are matched by name across domains."""
    if not isinstance(datasets, Mapping) or not all(map(len, datasets.values())):
        raise UserError("a dataset must map each domain's name to its (image, label) pairs")
    sizes = [len(dataset) for dataset in datasets.values()]
    with tempfile.TemporaryFile() as file:
        pixels = np.memmap(file, np.uint8, "w+", shape=(sum(sizes), side, side, 3))
    digest = hashlib.sha256(ascii([*datasets, *sizes]).encode())
    names: list[Any] = []
    original_sizes = []
    with progress_bar("Reading images", len(pixels), "image") as bar:
        for domain, dataset in datasets.items():
            classes = _class_names(dataset)
            for index in range(len(dataset)):
                image, label, *_ = dataset[index]
                decoded, label = _decoded(image, side, f"image {index} of {domain}"), plain(label)
                pixels[len(names)] = np.asarray(decoded.pixels)
                names.append(classes[label] if classes and isinstance(label, int) else label)
                original_sizes.append(decoded.size)
                digest.update(ascii(names[-1]).encode() + decoded.digest)
                bar.update()
    if {type(name) for name in names} not in ({int}, {str}) or len(set(names)) < 2:
        raise UserError("labels must be all integers or all names, of at least 2 classes")
    classes, labels = np.unique(names, return_inverse=True)
    return DomainData(
        classes=list(map(str, classes)),
        domains=list(map(str, datasets)),
        sizes=sizes,
        labels=labels.astype(np.int64),
        pixels=pixels,
        fingerprint=digest.hexdigest()[:16],
        original_sizes=np.array(original_sizes, np.int32) if photographs else None,
    )


def _class_names(dataset: Any) -> Any:
    """Return torchvision's ``classes``, also from within a ``Subset``."""
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)


def _decoded(image: Any, side: int, where: str) -> Decoded:
    if isinstance(image, str | os.PathLike):
        (decoded,) = decode_files([image], side, as_seen=True)
        if decoded.fault:
            raise UserError(f"cannot read {image}: {decoded.fault}")
        return decoded
    image = image if isinstance(image, Image.Image) else _from_array(image, where)
    content = ascii((image.size, image.mode, image.getpalette())).encode() + image.tobytes()
    return Decoded(to_square(image, side, True), image.size, hashlib.sha256(content).digest())


def _from_array(image: Any, where: str) -> Image.Image:
    array = np.asarray(image)
    if array.ndim == 3 and hasattr(image, "permute") and len(array) in (1, 3, 4):  # a tensor
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            f"{where} is {array.dtype} of shape {array.shape}; give PIL images, paths, or arrays "
            "of bytes or of floats from 0 to 1, without normalising them"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
