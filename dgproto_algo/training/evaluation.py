"""Score a model on parts of the data."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.algorithms.base import Trainable
from dgproto_algo.backbones import Backbone, pool
from dgproto_algo.data.feed import FrozenOutputs, Images
from dgproto_algo.data.splits import Splits

Part = tuple[int, str]
DOMAINBED_BATCH = 64


@dataclass(frozen=True)
class Score:
    """A model's logits on one part, in the part's order, with the labels they are held against."""

    logits: Tensor
    labels: Tensor

    @property
    def accuracy(self) -> float:
        return int((self.logits.argmax(dim=1) == self.labels).sum()) / len(self.labels)

    @property
    def loss(self) -> float:
        return F.cross_entropy(self.logits, self.labels).item()


Scores = dict[Part, Score]


def batch_plan(
    algorithm: Trainable, count: int, device: torch.device, cached: bool = False
) -> list[Any]:
    """Return the batches, as positions from 0 to ``count``, in which to predict.

    Where a prediction may depend on the rest of its batch, images are shuffled with a fixed seed
    and grouped as in DomainBed. Otherwise the size only affects speed.
    """
    if algorithm.batch_dependent:
        order, size = np.random.RandomState(0).permutation(count), DOMAINBED_BATCH
    else:
        large_on_cpu = device.type == "cpu" and algorithm.input_shape[-1] > 128 and not cached
        order, size = np.arange(count), 16 if large_on_cpu else 128
    return [order[start : start + size] for start in range(0, count, size)]


@dataclass(frozen=True)
class Evaluator:
    """Scores parts on unaugmented images. It calls ``between_batches``, which may raise."""

    images: Images
    splits: Splits
    between_batches: Callable[[], None] = lambda: None

    def score(self, algorithm: Trainable, parts: Iterable[Part]) -> Scores:
        algorithm.eval()
        try:
            return {part: self._score(algorithm, part) for part in parts}
        finally:
            algorithm.train()

    def noisy_fields(self, scores: Scores) -> dict[str, float]:
        """Score a held-out pair against noisy labels, on which leave-one-out validates."""
        splits, labels = self.splits, self.splits.labels_as_source
        if labels is None or len(splits.held_out) != 2:
            return {}
        return {
            f"env{part[0]}_noisy_in_acc": Score(
                scores[part].logits, torch.from_numpy(labels[splits.parts[part]])
            ).accuracy
            for part in splits.of_held_out("in")
            if part in scores
        }

    def features(self, algorithm: Trainable, parts: list[Part]) -> Tensor:
        """Return the backbone's pooled features, part after part."""
        maps: deque[Tensor] = deque(maxlen=1)

        def pooled(x: Tensor) -> Tensor:
            algorithm.predict(x)  # only it knows what its backbone is given
            return pool(maps[0])

        with contextlib.ExitStack() as stack:
            for module in algorithm.modules():
                if isinstance(module, Backbone):
                    stack.enter_context(module.register_forward_hook(lambda *a: maps.append(a[2])))
            return self.outputs(algorithm, parts, pooled)

    def outputs(
        self, algorithm: Trainable, parts: list[Part], of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return a function of the images, in evaluation mode, part after part."""
        algorithm.eval()
        try:
            return torch.cat([self._outputs(algorithm, part, of) for part in parts])
        finally:
            algorithm.train()

    def _score(self, algorithm: Trainable, part: Part) -> Score:
        labels = self.splits.labels[self.splits.parts[part]]
        return Score(self._outputs(algorithm, part, algorithm.predict), torch.from_numpy(labels))

    @torch.no_grad()
    def _outputs(self, algorithm: Trainable, part: Part, of: Callable[[Tensor], Tensor]) -> Tensor:
        indices, cached = self.splits.parts[part], isinstance(self.images, FrozenOutputs)
        batches = batch_plan(algorithm, len(indices), self.images.device, cached)
        outputs = []
        for batch in batches:
            self.between_batches()
            outputs.append(of(self.images[indices[batch]]))
        return torch.cat(outputs).float().cpu()[np.concatenate(batches).argsort()]


def mean_accuracy(scores: Scores, parts: list[Part]) -> float | None:
    """Return the mean over domains, computed as DomainBed's collector does; None without any."""
    return float(np.mean([scores[part].accuracy for part in parts])) if parts else None


def accuracy_fields(scores: Scores) -> dict[str, float]:
    """Name accuracies as in ``results.jsonl``, where a validation half stands for its ``out``."""
    return {
        f"env{env}_{'out' if part == 'val' else part}_acc": score.accuracy
        for (env, part), score in scores.items()
    }
