"""The older form in which a run remembered the images that it had seen."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.spec.catalog import BENCHMARKS
from dgproto_algo.store.folder import RunFolder, read_json


def with_known_groups(seen: dict[str, NDArray[Any]], folder: RunFolder) -> dict[str, NDArray[Any]]:
    """Return what a run stored of its images, with empty ``group_keys`` if it can have had none.

    ``c768cfd`` stored no groups. Folders have none; a label file or a table may have had some.
    """
    if "group_keys" in seen:
        return seen
    args = read_json(folder.summary)["args"] if folder.summary.exists() else {}
    if args.get("dataset") in ("Folders", *BENCHMARKS) and not args.get("manifest"):
        return seen | {"group_keys": np.zeros(0, np.int64)}
    return seen


def among_signatures(images: Any, signatures: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the ``images`` (``[N, S, S, 3]``, read by index) whose signature ``c768cfd`` stored.

    A signature is a fixed projection of a 16 px thumbnail to 32 numbers.
    """
    projection = np.random.RandomState(0).standard_normal((768, 32)) / np.sqrt(768 * 32)
    is_seen = []
    for index in range(images.shape[0]):
        pixels = images[[index]][0]
        positions, edges = np.arange(len(pixels)), np.arange(17) * len(pixels) / 16
        in_cell = (positions + 1 > edges[:-1, None]) & (positions < edges[1:, None])
        pooling = in_cell / in_cell.sum(axis=1, keepdims=True)
        thumbnail = np.einsum("ah,hwc,bw->cab", pooling, pixels, pooling, optimize=True)
        distances = np.linalg.norm(signatures - thumbnail.ravel() @ projection, axis=1)
        is_seen.append(distances.min() <= 1e-3)
    return np.array(is_seen)
