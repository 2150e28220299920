"""Run a backbone's frozen stages once for each image, and train on what they gave."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dgproto_algo.algorithms.base import Algorithm, Trainable
from dgproto_algo.algorithms.baselines.erm import ERM
from dgproto_algo.data.dataset import DomainData, Indices, Pixels
from dgproto_algo.data.decode import DECODING, Decoding
from dgproto_algo.data.feature_cache import Advance, Rows, shared_rows
from dgproto_algo.data.feed import Feed, FrozenOutputs, Images
from dgproto_algo.data.load import reads_as_seen
from dgproto_algo.errors import UserError, warn
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.isolation import isolated
from dgproto_algo.machine import cache_home
from dgproto_algo.progress import progress_bar
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.training.evaluation import apply_in_batches, batch_size, feature_extractor
from dgproto_algo.training.preparation import Run, backbone_of

Inputs = Callable[[Indices], Tensor]  # the network's input for these images

_VERSION = 2  # of what the stages compute and of the files; part of every key


def use_cached_features(run: Run, algorithm: Trainable, feed: Feed) -> None:
    """Switch the feed and the backbone over to cached features, if that changes no result."""
    backbone = backbone_of(algorithm)
    backbone.count_frozen()
    may_hide_adapters = run.spec.code and backbone.frozen_stages and not algorithm.needs_images
    if may_hide_adapters and backbone.frozen_output(feed.images[np.arange(1)]).requires_grad:
        backbone.frozen_stages = 0
    if not backbone.frozen_stages or (run.spec.no_cache and run.spec.steps):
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
    data, backbone, rows = images.data, backbone_of(algorithm), None
    if not spec.no_cache:
        side, as_seen = data.input_shape[-1], reads_as_seen(spec.dataset)
        how = Decoding(side, as_seen, data.pixel_range, resizing=data.resizing)
        facts = spec.hparams, how, (images.mean, images.std)
        cache = FeatureCache(cache_home(spec.cache_dir), algorithm, *facts)
        rows = cache.rows(_digests(data), images.__getitem__)
    if rows is None and backbone.is_vector_function:  # then they fit in memory
        everything = np.arange(len(data.labels))
        with progress_bar("Computing features", len(everything), "image") as bar:
            rows = _frozen_output(algorithm, images.__getitem__, everything, bar.update)
    if rows is None:
        return images
    backbone.skips_frozen = True
    data = dataclasses.replace(data, pixels=rows)
    return FrozenOutputs(data, images.mean, images.std, images.device)


def initial_model(spec: RunSpec, data: DomainData) -> Algorithm:
    """Return a model with the backbone that such a run starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return ERM(data.input_shape, len(data.classes), 1, spec.hparams)


def features_by(model: Algorithm, spec: RunSpec, data: DomainData, images: Indices) -> Tensor:
    """Return the backbone's pooled features, through the cache where such a run would use it."""
    backbone, device = model.featurizer, next(model.parameters()).device
    inputs = Images(data, backbone.mean, backbone.std, device)
    is_augmented = spec.hparams["data_augmentation"] and data.from_files
    with isolated(spec.hparams["precision"]):
        if backbone.frozen_stages and not (spec.no_cache or is_augmented or model.needs_images):
            inputs = cached_outputs(model, inputs, spec)
        cached = backbone.skips_frozen
        with progress_bar("Computing features", len(images), "image", disable=cached) as bar:
            return apply_in_batches(feature_extractor(model), model, inputs, images, bar.update)


def _digests(data: DomainData) -> Sequence[str]:
    if data.digests:
        return data.digests
    generated = hashlib.sha256(np.ascontiguousarray(data.pixels).data).hexdigest()[:16]
    return [f"{generated}{image}" for image in range(len(data.labels))]


@torch.no_grad()
def _frozen_output(algorithm: Trainable, inputs: Inputs, images: Indices, advance: Advance) -> Rows:
    """Return ``[N, H, W, D]``. Frozen layers are always in evaluation mode."""
    backbone, outputs = backbone_of(algorithm), []
    size = batch_size(algorithm, next(backbone.parameters()).device)
    for batch in np.split(images, range(size, len(images), size)):
        outputs.append(backbone.frozen_output(inputs(batch)).float().cpu())
        advance(len(batch))
    return torch.cat(outputs).permute(0, 2, 3, 1).contiguous().numpy()


class FeatureCache:
    """The cache entry for all that an image's features depend on, beside the image itself."""

    def __init__(
        self,
        home: Path,
        algorithm: Trainable,
        hparams: Hparams,
        how: Decoding,
        normalisation: tuple[Sequence[float], Sequence[float]],
    ) -> None:
        backbone = backbone_of(algorithm)
        facts = [_VERSION, DECODING, version("timm"), how.side, how.as_seen, how.resizing]
        facts += [[*map(float, each)] for each in (how.pixel_range or (), *normalisation)]
        facts += [backbone.frozen_stages, next(backbone.parameters()).device.type]
        facts += [hparams[name] for name in ("backbone", "freeze_bn", "precision")]
        if backbone.all_frozen:
            facts += [hparams["map_size"], hparams["class_token"]]
        digest = hashlib.sha256(ascii(facts).encode())
        for layer in backbone.frozen_layers():
            for tensor in layer.state_dict().values():
                digest.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
        self.algorithm, self.has_failed = algorithm, False
        self.folder = home / "features" / digest.hexdigest()[:16]

    def rows(
        self, digests: Sequence[str], inputs: Inputs, advance: Advance | None = None
    ) -> Pixels | None:
        """Return the frozen stages' output, or None if it cannot be cached.

        Without ``advance``, it has a progress bar of its own.
        """
        compute = functools.partial(_frozen_output, self.algorithm, inputs)
        shape = compute(np.arange(1), lambda size: None).shape[1:]
        try:
            return shared_rows(
                self.folder, [each[:32] for each in digests], shape, compute, advance
            )
        except OSError as error:
            if not self.has_failed:
                warn(
                    f"cannot cache the features in {self.folder.parent}: "
                    f"{error.strerror or error}; --cache_dir chooses another place"
                )
            self.has_failed = True
            return None
