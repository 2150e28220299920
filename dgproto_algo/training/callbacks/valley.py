"""SWAD (Cha et al., 2021): the mean weights of every step in the validation loss's valley."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from dgproto_algo.training.weights import Segment, merged, segment_from, segment_state


@dataclass
class LossValley:
    """Takes the segment that ends at each evaluation, and keeps those in the valley.

    Until the valley starts, a window of recent segments is held. After that there are only two:
    the valley so far, and the stretch above the threshold that may yet turn out to lie within it.
    """

    n_converge: int
    n_tolerance: int
    tolerance_ratio: float
    losses: list[float] = field(default_factory=list)
    threshold: float | None = None
    converged_step: int | None = None
    ended: bool = False
    above: int = 0
    window: list[Segment] = field(default_factory=list)
    valley: Segment | None = None
    pending: Segment | None = None

    @property
    def reach(self) -> int:
        """How many segments before the lowest point may join: two with the usual settings."""
        return max(self.n_tolerance - self.n_converge - 1, 0)

    def add(self, segment: Segment, loss: float) -> None:
        self.losses.append(loss)
        if self.threshold is not None:
            self._follow(segment, loss)
            return
        self.window = [*self.window, segment][-(self.reach + self.n_converge) :]
        recent = self.losses[-self.n_converge :]
        if len(recent) == self.n_converge and recent[0] == min(recent):
            self._start(fmean(recent) * (1 + self.tolerance_ratio))

    def _start(self, threshold: float) -> None:
        self.threshold = threshold
        window, self.window = self.window, []
        losses = self.losses[-len(window) :]
        starts = [float("inf"), *self.losses][-len(window) - 1 : -1]
        first = lowest = len(window) - self.n_converge
        self.converged_step = window[lowest].last
        # An earlier segment lies under the threshold if the evaluations at both its ends do.
        while first > 0 and max(starts[first - 1], losses[first - 1]) <= threshold:
            first -= 1
        for segment in window[first : lowest + 1]:
            self.valley = merged(self.valley, segment)
        for segment, loss in zip(window[lowest + 1 :], losses[lowest + 1 :], strict=True):
            self._follow(segment, loss)

    def _follow(self, segment: Segment, loss: float) -> None:
        assert self.threshold is not None
        if self.ended:
            return
        self.pending = merged(self.pending, segment)
        self.above = self.above + 1 if loss > self.threshold else 0
        if not self.above:
            self.valley, self.pending = merged(self.valley, self.pending), None
        elif self.above == self.n_tolerance:
            self.ended, self.pending = True, None

    def result(self) -> Segment:
        """Return the valley, or the last segment if it never started."""
        return self.valley or self.window[-1]

    def state(self) -> dict[str, Any]:
        return vars(self) | {
            "window": [segment_state(segment) for segment in self.window],
            "valley": segment_state(self.valley),
            "pending": segment_state(self.pending),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "LossValley":
        restored = cls(**state)
        restored.window = [Segment(**segment) for segment in state["window"]]
        restored.valley, restored.pending = map(segment_from, (state["valley"], state["pending"]))
        return restored
