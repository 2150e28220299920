"""Label-noise protocols with exact counts, for label arrays and for any ``(x, y)`` dataset."""

from noise_protocols.dataset import NoisyDataset, labels_of
from noise_protocols.instance import instance_scores
from noise_protocols.protocols import NOISE_TYPES, corrupt_labels, transition_matrix
from noise_protocols.registry import register_noise

__all__ = [
    "NOISE_TYPES",
    "NoisyDataset",
    "corrupt_labels",
    "instance_scores",
    "labels_of",
    "register_noise",
    "transition_matrix",
]
