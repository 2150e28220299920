"""The one form in which every dataset reaches the runner."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Pixels(Protocol):
    """Images as uint8 ``[N, S, S, C]``: an array, a memory map, or files decoded on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: Indices, /) -> Any: ...


@dataclass(frozen=True)
class DomainData:
    """All images of a dataset, numbered domain after domain.

    Attributes:
        sizes: the number of images in each domain.
        fingerprint: a digest of the contents and labels, the same wherever the data lies.
        paths: each image's file, relative to ``--data_dir``; None for generated data.
        original_sizes: each file's ``(width, height)``, in which random crops are drawn.
        skipped: the unreadable files that were left out, each with its fault.
        differences: how a benchmark differs from its official form, in words.
        splits, groups, true_labels: as in :class:`ImageTable`.
        content: a digest of the images alone.
        pixel_range: the black and white of deep pixels, whether stated or found.
        fixes: by image, its label in the source and in ``--fixes``, where -1 drops it.
        decoded_anew: returns the same images with other fields of their :class:`Decoding`.
    """

    classes: list[str]
    domains: list[str]
    sizes: list[int]
    labels: Indices
    pixels: Pixels
    fingerprint: str
    paths: list[str] | None = None
    original_sizes: NDArray[np.int32] | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    splits: Indices | None = None
    groups: Indices | None = None
    true_labels: Indices | None = None
    content: str = ""
    pixel_range: Sequence[float] | None = None
    fixes: dict[int, tuple[int, int]] = field(default_factory=dict)
    decoded_anew: Callable[..., Pixels] | None = None

    @cached_property
    def kept(self) -> NDArray[np.bool_]:
        """Mark the images that no fix drops."""
        kept = np.ones(len(self.labels), bool)
        kept[[image for image, (_, label) in self.fixes.items() if label < 0]] = False
        return kept

    @cached_property
    def truth(self) -> Indices:
        """The true labels where they are known, and else the given ones."""
        known = self.true_labels
        return self.labels if known is None else np.where(known < 0, self.labels, known)

    @cached_property
    def starts(self) -> list[int]:
        """The number of each domain's first image."""
        return np.cumsum([0, *self.sizes[:-1]]).tolist()

    @property
    def spans(self) -> list[Indices]:
        """The numbers of each domain's images."""
        return np.split(np.arange(len(self.labels)), self.starts[1:])

    def locate(self, image: int) -> tuple[str, int, str]:
        """Return an image's domain, its number within that, and its file if it has one."""
        env = bisect.bisect_right(self.starts, image) - 1
        return self.domains[env], image - self.starts[env], self.paths[image] if self.paths else ""

    def name_of(self, image: int) -> str:
        """Return an image's file or, without one, a name such as ``photo[3]``."""
        domain, index, path = self.locate(image)
        return path or f"{domain}[{index}]"

    @property
    def input_shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.pixels.shape
        return channels, height, width

    @property
    def from_files(self) -> bool:
        """As in DomainBed, only photographs are augmented and normalised."""
        return self.paths is not None or self.original_sizes is not None
