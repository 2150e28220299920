"""Draw one domain's training images, with replacement."""

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.data.dataset import Indices

Probabilities = NDArray[np.float64]


class Pool:
    """Draws ``images`` evenly, or each class equally often if ``balanced``.

    After :meth:`train_on` it repeats the draws it would have made before, as far as the new
    probabilities allow (a maximal coupling). A cleaned run and its plain twin thus differ by the
    cleaning alone, and not also by the luck of their batches.
    """

    def __init__(self, images: Indices, labels: Indices, balanced: bool) -> None:
        self.images, self.balanced = images, balanced
        self._first = self._now = self._probabilities(labels, np.ones(len(images), bool))
        self._cumulative = _cumulative(self._first)
        self._gains: Probabilities | None = None

    def train_on(self, labels: Indices, dropped: Indices) -> None:
        """Never draw the ``dropped`` images, and balance by these labels."""
        self._now = self._probabilities(labels, ~np.isin(self.images, dropped))
        gains = (self._now - self._first).clip(min=0)
        self._gains = _cumulative(gains) if gains.any() else None

    def draw(self, random: np.random.Generator, count: int) -> Indices:
        """Return image numbers. What is dropped has no effect on ``random``'s later draws."""
        if self.balanced:
            places = self._cumulative.searchsorted(random.random(count), "right")
        else:
            places = random.integers(len(self.images), size=count)
        if self._gains is not None:
            (aside,) = random.spawn(1)
            refused = aside.random(count) * self._first[places] >= self._now[places]
            others = self._gains.searchsorted(aside.random(count), "right")
            places = np.where(refused, others, places)
        return self.images[places]

    def _probabilities(self, labels: Indices, kept: NDArray[np.bool_]) -> Probabilities:
        weights = kept.astype(np.float64)
        if self.balanced:
            classes = labels[self.images[kept]]
            weights[kept] = 1 / np.bincount(classes)[classes]
        return weights / weights.sum()


def _cumulative(weights: Probabilities) -> Probabilities:
    cumulative = np.cumsum(weights)
    return cumulative / cumulative[-1]
