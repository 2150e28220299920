"""How long the rest of a run will take, from its first few steps and its first validation."""

import contextlib
import time
from collections.abc import Iterator
from statistics import median

from dgproto_algo.training.evaluation import reported_parts
from dgproto_algo.training.preparation import Run

_TIMED_STEPS, _TIMED_SECONDS = 3, 1.0  # the least, after a first step that also warms up
_SCORING_SHARE = 1 / 3  # of a step's time for an image, until a validation has been timed


class Forecast:
    """``batch`` is the number of images in a step."""

    def __init__(self, run: Run, batch: int) -> None:
        self.spec, self.batch, parts = run.spec, batch, run.splits.parts
        self.validated = sum(len(parts[part]) for part in run.splits.of_sources("val"))
        if run.spec.eval_all:
            self.validated = sum(map(len, parts.values()))
        self.tested = sum(len(parts[part]) for part in reported_parts(run.splits))
        self.steps: list[float] | None = []
        self.scoring: float | None = None  # seconds for an image

    @contextlib.contextmanager
    def timing_validation(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.scoring = self.scoring or (time.monotonic() - started) / self.validated

    def after(self, step: int, seconds: float) -> float | None:
        """Take a step's time. Return the seconds left: once, as soon as they can be told."""
        if self.steps is None:
            return None
        self.steps.append(seconds)
        if len(timed := self.steps[1:]) < _TIMED_STEPS or sum(timed) < _TIMED_SECONDS:
            return None
        self.steps, hparams, left = None, self.spec.hparams, self.spec.steps - step - 1
        scoring = self.scoring or median(timed) * _SCORING_SHARE / self.batch
        validations = left / self.spec.checkpoint_freq * (1 + hparams["eoa"])
        models = 2 + hparams["swad"] + hparams["eoa"]
        return left * median(timed) + scoring * (
            validations * self.validated + models * self.tested
        )
