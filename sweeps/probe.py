"""Time one job from a miniature of it: its own data and network, for a few steps.

A long pass over many images is timed on a few of them, and the rest is added to the clock.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dgproto_algo.algorithms.base import Terms, Trainable
from dgproto_algo.data.dataset import Indices
from dgproto_algo.data.feature_cache import Shards
from dgproto_algo.data.feed import Feed, FrozenOutputs, Images
from dgproto_algo.isolation import isolated
from dgproto_algo.machine import keep_freed_memory
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.training.callbacks.base import Callback
from dgproto_algo.training.devices import choose_device
from dgproto_algo.training.evaluation import (
    Evaluator,
    Part,
    apply_in_batches,
    batch_size,
    reported_parts,
)
from dgproto_algo.training.features import use_cached_features
from dgproto_algo.training.finish import finish
from dgproto_algo.training.loop import Trainer
from dgproto_algo.training.precision import with_precision
from dgproto_algo.training.preparation import Run, backbone_of, load_data
from dgproto_algo.workflows.train import algorithm_of

_FEW_STEPS, _COLD_STEPS = 6, 2
_STEP_SECONDS = 1.0  # steps that are faster than a few in this time are timed again, with more
_PASS_SECONDS = 0.25  # a longer pass over images is cut short
_FEATURE_SECONDS = 1.5
_SAMPLE = 8  # images that stand for a whole pass
_COUNTS_OF_STEPS = ("eoa_start", "lr_warmup_steps", "head_only_steps")


@dataclass(frozen=True)
class Cost:
    """A job's seconds and bytes. Features are computed once, for all jobs that share them."""

    seconds: float
    bytes: float
    feature_seconds: float
    feature_bytes: float


@dataclass
class _Clock:
    """Tells the time as if nothing had been left out."""

    read: Callable[[], float]
    device: torch.device
    added: float = 0.0

    def __call__(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return self.read() + self.added

    @contextlib.contextmanager
    def counting(self, seconds: float) -> Iterator[None]:
        """Count so many seconds for what happens within, however long it takes."""
        end = self() + seconds
        yield
        self.added += end - self()


@isolated()
def measure(spec: RunSpec, read_clock: Callable[[], float]) -> Cost:
    """Run the miniature in the spec's ``output_dir``, which must be a scratch folder."""
    started, device = read_clock(), choose_device(spec.device)
    if device.type == "cpu":
        keep_freed_memory()
    spec, algorithm = with_precision(spec, device), algorithm_of(spec)
    clock = _Clock(read_clock, device)
    run = Run.prepare(spec, load_data(spec)).with_code(algorithm)
    run.folder.path.mkdir(parents=True, exist_ok=True)
    short = _shortened(run, _FEW_STEPS)
    model, feed = short.build(algorithm, device)
    features = _use_features(short, model, feed, clock)
    evaluator = _Sampling(feed.images, run.splits, clock=clock)
    watch = _train(short, model, feed, evaluator)
    selections = finish(watch.trainer).selections
    # The first steps and validation also warm up, so they count among what happens once.
    seconds = clock() - started - sum(watch.steps[_COLD_STEPS:]) - sum(watch.checkpoints[1:])
    stored = sum(file.stat().st_size for file in run.folder.path.iterdir())
    if (warm := watch.steps[_COLD_STEPS:]) and sum(warm) < _STEP_SECONDS / 2:
        short = _shortened(run, round(_STEP_SECONDS / fmean(warm)))
        skips_frozen, images = backbone_of(model).skips_frozen, feed.images
        model, feed = short.build(algorithm, device)
        backbone_of(model).frozen_stages = backbone_of(watch.model).frozen_stages
        backbone_of(model).skips_frozen, feed.images = skips_frozen, images
        watch = _train(short, model, feed, evaluator)
    if spec.steps > _COLD_STEPS:
        seconds += (spec.steps - _COLD_STEPS) * fmean(watch.steps[_COLD_STEPS:])
    if spec.steps > 1:
        later = math.ceil((spec.steps - 1) / spec.checkpoint_freq)
        seconds += later * fmean(watch.checkpoints[1:])
        # The last model is tested apart only if it is not the best, which the miniature cannot
        # foretell. Take a checkpoint's chance of being the best to rise linearly over the run.
        was_apart = selections["iid"]["step"] != selections["last"]["step"]
        tested = sum(len(run.splits.parts[part]) for part in reported_parts(run.splits))
        seconds += (later / (later + 2) - was_apart) * tested * evaluator.pace[0]
    if spec.no_cache:
        return Cost(seconds + features[0], stored, 0, 0)
    return Cost(seconds, stored, *features)


def _shortened(run: Run, steps: int) -> Run:
    """Return the run with at most so many steps, each phase at its share, and three validations."""
    spec = run.spec
    if spec.steps < 2:
        return run
    steps = min(steps, spec.steps)
    counts = {key: spec.hparams[key] * steps // spec.steps for key in _COUNTS_OF_STEPS}
    short = dataclasses.replace(
        spec, steps=steps, checkpoint_freq=max(steps // 2, 1), hparams=spec.hparams | counts
    )
    return dataclasses.replace(run, spec=short)


class _Stopwatch(Callback):
    """Comes after all other callbacks, so a step's time has none of what they do before it."""

    def __init__(self, model: Trainable, clock: _Clock) -> None:
        super().__init__(model, {})
        self.clock, self.last = clock, 0.0
        self.steps: list[float] = []
        self.checkpoints: list[float] = []

    def _lap(self) -> float:
        before, self.last = self.last, self.clock()
        return self.last - before

    def before_step(self, step: int) -> None:
        self._lap()

    def after_step(self, step: int, terms: Terms) -> None:
        self.steps.append(self._lap())

    def on_log(self, row: Mapping[str, Any]) -> None:
        self.checkpoints.append(self._lap())


def _train(run: Run, model: Trainable, feed: Feed, evaluator: "_Sampling") -> _Stopwatch:
    watch = _Stopwatch(model, evaluator.clock)
    watch.trainer = trainer = Trainer(run, model, feed)
    trainer.evaluator = evaluator
    trainer.callbacks.append(watch)
    trainer.train()
    return watch


@dataclass(frozen=True, kw_only=True)
class _Sampling(Evaluator):
    """Where a pass would take long, it repeats a few images' outputs and counts the whole time."""

    clock: _Clock
    pace: list[float] = field(default_factory=list)  # seconds for an image, once it is known

    def apply(
        self, function: Callable[[Tensor], Tensor], model: Trainable, parts: list[Part]
    ) -> Tensor:
        indices = np.concatenate([self.splits.parts[part] for part in parts])

        def of(count: int) -> Tensor:
            return apply_in_batches(function, model, self.images, np.resize(indices, count))

        if not self.pace:
            with self.clock.counting(0):
                self.pace.append(self._timed(of, batch_size(model, self.images.device)))
        if (seconds := self.pace[0] * len(indices)) < _PASS_SECONDS:
            return super().apply(function, model, parts)
        with self.clock.counting(seconds):
            sample = of(2)
            outputs = sample[torch.arange(len(indices)) % len(sample)]
            return outputs * (1 + 0.1 * torch.randn_like(outputs))  # or all would be copies

    def _timed(self, apply: Callable[[int], Tensor], batch: int) -> float:
        """Double the images until their time tells. A whole batch is worth a longer wait."""
        count, seconds = _SAMPLE, 0.0
        apply(count)
        while seconds < (_STEP_SECONDS if count < batch else _PASS_SECONDS) and count < 1024:
            count, started = 2 * count, self.clock()
            apply(count)
            seconds = self.clock() - started
        started = self.clock()
        apply(count)  # now with the memory that a batch of this size needs
        return min(seconds, self.clock() - started) / count


class _Timed(Exception):
    """Enough features have been computed to tell the time of the others."""


class _Watched(Images):
    """Notes each batch whose features are computed, and ends that once their pace is known."""

    def __init__(self, images: Images, clock: _Clock) -> None:
        super().__init__(images.data, images.mean, images.std, images.device)
        self.clock = clock
        self.batches: list[tuple[float, Indices]] = []

    def __getitem__(self, indices: Indices) -> Tensor:
        if len(indices) > 1:  # a single image only tells the features' shape
            self.batches.append((self.clock(), indices))
            if len(self.batches) > 2 and self.clock() - self.batches[1][0] > _FEATURE_SECONDS:
                raise _Timed
        return super().__getitem__(indices)


def _use_features(run: Run, model: Trainable, feed: Feed, clock: _Clock) -> tuple[float, float]:
    """Switch to cached features as the job would. Return the seconds and bytes still due."""
    images = feed.images
    feed.images = watched = _Watched(images, clock)
    with contextlib.suppress(_Timed):
        use_cached_features(run, model, feed)
    if not watched.batches:
        feed.images = images if feed.images is watched else feed.images
        return 0, 0
    times, batches = zip(*watched.batches, strict=True)
    seconds, count = clock() - times[0], sum(map(len, batches))
    if feed.images is watched:  # the cache fills in the order of the images
        count = len(run.data.labels) - int(batches[0][0])
        seconds = count * (times[-1] - times[1]) / sum(map(len, batches[1:-1]))
        feed.images = _stand_in(model, images)
    clock.added -= clock() - times[0]
    return seconds, count * 4 * math.prod(feed.images.data.pixels.shape[1:])


@torch.no_grad()
def _stand_in(model: Trainable, images: Images) -> Images:
    """Give every image the features of one of a few."""
    backbone, random, total = backbone_of(model), np.random.default_rng(0), len(images.data.labels)
    few = backbone.frozen_output(images[random.integers(total, size=_SAMPLE)])
    rows = few.float().cpu().permute(0, 2, 3, 1).contiguous().numpy()
    places = np.stack([np.zeros(total, int), random.integers(_SAMPLE, size=total)], axis=1)
    backbone.skips_frozen = True
    data = dataclasses.replace(images.data, pixels=Shards([rows], places))
    return FrozenOutputs(data, images.mean, images.std, images.device)
