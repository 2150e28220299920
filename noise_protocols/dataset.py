"""Label noise for any map-style dataset."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from noise_protocols.protocols import corrupt_labels


class NoisyDataset:
    """A view of an ``(x, y, ...)`` dataset with corrupted labels. The original is not changed.

    Wrap the training split only. Pass ``labels`` if you have them and :func:`labels_of` would
    have to load every sample.

    Attributes:
        clean_targets: the original labels.
        targets: the labels that this dataset returns.
        changed: the indices where the two differ.
    """

    def __init__(
        self,
        dataset: Any,
        num_classes: int,
        noise_type: str,
        rate: float,
        seed: int = 0,
        labels: ArrayLike | None = None,
        matrix: ArrayLike | None = None,
        scores: ArrayLike | None = None,
    ) -> None:
        self.dataset = dataset
        self.clean_targets = labels_of(dataset) if labels is None else np.array(labels)
        if len(self.clean_targets) != len(dataset):
            raise ValueError(f"got {len(self.clean_targets)} labels for {len(dataset)} samples")
        self.targets = corrupt_labels(
            self.clean_targets, num_classes, noise_type, rate, seed, matrix, scores
        )
        self.changed = np.flatnonzero(self.targets != self.clean_targets)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        label = int(self.targets[index])
        x, y, *rest = self.dataset[index]
        if int(y) != self.clean_targets[index]:
            raise ValueError(
                f"sample {index} has label {int(y)}, but the dataset listed "
                f"{self.clean_targets[index]} for it; pass the true labels as labels="
            )
        # The label keeps its type, so that batches collate as before.
        return x, y * 0 + label, *rest


def labels_of(dataset: Any) -> NDArray[np.int64]:
    """Return every label of ``dataset``, without loading its samples where it lists them.

    That covers datasets with ``targets`` (as in torchvision), and PyTorch's ``TensorDataset``,
    ``Subset`` and ``ConcatDataset``. Any other dataset is read once from end to end.
    """
    kind = type(dataset).__name__
    if kind == "TensorDataset":
        return np.array(dataset.tensors[1].tolist()).reshape(len(dataset))
    if kind == "Subset":
        return labels_of(dataset.dataset)[np.asarray(dataset.indices, dtype=np.int64)]
    if kind == "ConcatDataset":
        return np.concatenate([labels_of(part) for part in dataset.datasets])
    targets = getattr(dataset, "targets", None)
    if targets is not None and getattr(dataset, "target_transform", None) is None:
        return np.asarray(targets).copy()
    return np.array([np.asarray(dataset[index][1]).item() for index in range(len(dataset))])
