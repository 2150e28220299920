"""Noise types by name. Ours register as a user's do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class NoiseType:
    corrupt: Callable[..., Any]
    revision: int


REGISTERED: dict[str, NoiseType] = {}


def register_noise(name: str, revision: int = 1) -> Callable[[Function], Function]:
    """Register a function ``(labels, num_classes, rate, rng)`` that returns the new labels.

    It must draw from ``rng`` alone. Raise ``revision`` whenever a change moves its draws.
    """
    if not isinstance(name, str) or not name:
        raise ValueError('register_noise takes a name, as in @register_noise("my_noise")')

    def register(corrupt: Function) -> Function:
        owner = REGISTERED[name].corrupt.__module__ if name in REGISTERED else corrupt.__module__
        if owner != corrupt.__module__:  # a notebook's cell may be run twice
            raise ValueError(f"the noise name {name!r} is in use by {owner}; choose another")
        REGISTERED[name] = NoiseType(corrupt, revision)
        return corrupt

    return register


class Random(np.random.RandomState):
    """Unlike ``Generator``, this has the same stream in every NumPy release."""

    def integers(self, low: Any, high: Any = None, size: Any = None) -> Any:
        return self.randint(low, high, size, dtype=np.int64)
