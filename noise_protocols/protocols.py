"""The symmetric noise protocols of NLNL (Kim et al., 2019)."""

from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

NOISE_TYPES = ("none", "symm_inc", "symm_exc")


def transition_matrix(num_classes: int, noise_type: str, rate: float) -> NDArray[np.float64]:
    """Return ``T`` of shape ``[C, C]``, where ``T[i, j]`` is P(label j | true class i)."""
    _check_protocol(num_classes, noise_type, rate)
    identity = np.eye(num_classes)
    if rate == 0:
        return identity
    if noise_type == "symm_inc":
        redrawn = np.full_like(identity, 1 / num_classes)
    else:
        redrawn = (1 - identity) / (num_classes - 1)
    return (1 - rate) * identity + rate * redrawn


def corrupt_labels(
    labels: ArrayLike, num_classes: int, noise_type: str, rate: float, seed: int
) -> NDArray[np.int64]:
    """Return a copy of ``labels`` in which ``round(rate * n)`` of each class's n are redrawn.

    ``symm_exc`` redraws from the other classes and ``symm_inc`` from all of them. The result
    depends on the arguments alone, and for one seed a higher rate extends a lower rate's changes.
    """
    _check_protocol(num_classes, noise_type, rate)
    clean = _as_labels(labels, num_classes)
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise ValueError(f"seed must be an integer from 0 to 2**32 - 1, got {seed!r}")
    noisy = clean.copy()
    if rate == 0:
        return noisy
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    random = np.random.RandomState(seed)
    lowest_shift = 0 if noise_type == "symm_inc" else 1
    for label in np.unique(clean):
        members = random.permutation(np.flatnonzero(clean == label))
        shifts = random.randint(lowest_shift, num_classes, size=len(members), dtype=np.int64)
        count = round(rate * len(members))
        noisy[members[:count]] = (label + shifts[:count]) % num_classes
    return noisy


def _check_protocol(num_classes: int, noise_type: str, rate: float) -> None:
    if noise_type not in NOISE_TYPES:
        raise ValueError(f"noise_type must be one of {', '.join(NOISE_TYPES)}, got {noise_type!r}")
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"the noise rate must be a number from 0 to 1, got {rate!r}")
    if noise_type == "none" and rate > 0:
        raise ValueError(f"a noise rate of {rate} needs a noise_type other than 'none'")
    fewest = 2 if rate > 0 else 1
    if not isinstance(num_classes, Integral) or num_classes < fewest:
        raise ValueError(f"num_classes must be an integer, at least {fewest}, got {num_classes!r}")


def _as_labels(labels: ArrayLike, num_classes: int) -> NDArray[np.int64]:
    array = np.asarray(labels)
    if array.ndim != 1:
        raise ValueError(f"labels must be one-dimensional, got shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"labels must be integers, got {array.dtype}")
    outside = array[(array < 0) | (array >= num_classes)]
    if outside.size:
        raise ValueError(f"labels must lie from 0 to {num_classes - 1}, found {outside[0]}")
    return array.astype(np.int64)
