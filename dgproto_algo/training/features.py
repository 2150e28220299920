"""Run a backbone's frozen stages once for each image, and train on what they gave."""

import dataclasses
import hashlib
from importlib.metadata import version

import numpy as np

from dgproto_algo.algorithms.base import Trainable
from dgproto_algo.backbones import Backbone
from dgproto_algo.data.cache import Rows, shared_rows
from dgproto_algo.data.dataset import Indices
from dgproto_algo.data.decode import DECODING
from dgproto_algo.data.feed import Feed, FrozenOutputs, Images
from dgproto_algo.data.load import reads_as_seen
from dgproto_algo.errors import UserError, warn
from dgproto_algo.machine import cache_home
from dgproto_algo.spec.registry import dataset_info
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.training.evaluation import apply_in_batches
from dgproto_algo.training.preparation import Run, backbone_of

_VERSION = 1  # of what the stages compute and of the files; part of every key


def use_cached_features(run: Run, algorithm: Trainable, feed: Feed) -> None:
    """Switch the feed and the backbone over to cached features, if that changes no result."""
    backbone = backbone_of(algorithm)
    backbone.count_frozen()
    may_hide_adapters = run.spec.code and backbone.frozen_stages and not algorithm.needs_images
    if may_hide_adapters and backbone.frozen_output(feed.images[np.arange(1)]).requires_grad:
        backbone.frozen_stages = 0
    if not backbone.frozen_stages or run.spec.no_cache:
        return
    if feed.crops:
        print("Features are not cached, since data_augmentation changes the images at every step")
        return
    if algorithm.needs_images:
        name = run.spec.algorithm
        print(f"Features are not cached, since {name} needs the images themselves (needs_images)")
        return
    feed.images = cached_outputs(algorithm, feed.images, run.spec)


def refuse_unfreezing(algorithm: Trainable) -> None:
    """Layers whose output is cached never run, so they could not learn."""
    backbone = backbone_of(algorithm)
    skipped = backbone.frozen_layers() if backbone.skips_frozen else []
    if any(weight.requires_grad for layer in skipped for weight in layer.parameters()):
        raise UserError(
            "layers were unfrozen after their output was cached; set needs_images = True in the "
            "algorithm, or pass --no_cache"
        )


def cached_outputs(algorithm: Trainable, images: Images, spec: RunSpec) -> Images:
    """Return what the backbone takes from now on: the frozen stages' output, if it can be kept."""
    backbone = backbone_of(algorithm)

    def compute(indices: Indices) -> Rows:
        outputs = apply_in_batches(
            lambda x: backbone.frozen_output(x).cpu(), algorithm, images, indices
        )
        return outputs.permute(0, 2, 3, 1).contiguous().numpy()

    folder = cache_home(spec.cache_dir) / "features" / _key(images, backbone, spec)
    shape = sum(images.data.sizes), *compute(np.arange(1)).shape[1:]
    try:
        rows = shared_rows(folder, shape, compute)
    except OSError as error:
        warn(
            f"cannot cache the features in {folder.parent}: {error.strerror or error}. They are "
            "computed at every step instead; --cache_dir chooses another place"
        )
        return images
    print(f"Features: {'×'.join(map(str, shape[1:]))} for each image, cached in {folder}")
    data = dataclasses.replace(images.data, pixels=rows)
    backbone.skips_frozen = True
    return FrozenOutputs(data, images.mean, images.std, images.device)


def _key(images: Images, backbone: Backbone, spec: RunSpec) -> str:
    """Digest all that the features depend on: the images, the frozen layers and the arithmetic."""
    data, dataset, device, hparams = images.data, spec.dataset, images.device, spec.hparams
    facts = [
        _VERSION,
        DECODING,
        version("timm"),
        data.content or data.fingerprint,  # other labels leave the features alone
        data.pixel_range,
        data.input_shape,
        data.from_files,
        reads_as_seen(dataset),
    ]
    facts += [backbone.mean, backbone.std, backbone.frozen_stages, device.type]
    facts += [hparams[name] for name in ("backbone", "freeze_bn", "precision")]
    if backbone.all_frozen:
        facts += [hparams["map_size"], hparams["class_token"]]
    digest = hashlib.sha256(ascii(facts).encode())
    if dataset_info(dataset).generated:  # all trials share their fingerprint
        digest.update(np.ascontiguousarray(data.pixels).data)
    for layer in backbone.frozen_layers():
        for tensor in layer.state_dict().values():
            digest.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
    return digest.hexdigest()[:16]
