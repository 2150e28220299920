"""A loaded dataset as training takes it: the table of images together with their pixels."""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.data.table import NO_CLASS, TEST, ImageTable
from dgproto_algo.errors import UserError
from dgproto_algo.groups import Indices


class Pixels(Protocol):
    """Images as uint8 ``[N, S, S, C]``: an array, a memory map, or files decoded on demand."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of images, their height and width, and the number of channels."""

    def __getitem__(self, indices: Indices, /) -> Any:
        """Return the images at these indices as one array."""


@dataclass(frozen=True, kw_only=True)
class DomainData(ImageTable):
    """A table of images with their pixels, their duplicates and any label fixes.

    Attributes:
        fingerprint: a digest of the contents and labels, the same wherever the data lies.
        original_sizes: each file's ``(width, height)``, in which random crops are drawn.
        skipped: the unreadable files that were left out, each with its fault.
        differences: how a benchmark differs from its official form, in words.
        digests: of each image's file or pixels; none for generated data.
        pixel_range: the values of black and white in images of over 8 bits, stated or fitted.
        resizing: how images were made square; see :class:`Decoding`.
        fixes: by image, its label in the source and in ``--fixes``, where -1 drops the image.
        fixed_rows: each fixed image's name and new class name, for ``applied_fixes.csv``.
        fix_notes: by image, what the column ``note`` of ``--fixes`` tells the review page.
        unfixed: with fixes, every image's label in the source.
        copies: ``[N, 2]``: the index of each image's first exact copy, and first copy of any kind.
        ignores_copies: whether splits ignore copies, as those of a named benchmark do.
        index: for a DataFrame, each image's label in its index.
        decoded_anew: decodes the images again with changed :class:`Decoding` fields, such as side.
    """

    pixels: Pixels
    fingerprint: str
    original_sizes: NDArray[np.int32] | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    digests: Sequence[str] = ()
    pixel_range: Sequence[float] | None = None
    resizing: str = "bilinear"
    fixes: dict[int, tuple[int, int]] = field(default_factory=dict)
    fixed_rows: list[tuple[str, str]] = field(default_factory=list)
    fix_notes: dict[int, str] = field(default_factory=dict)
    unfixed: Indices | None = None
    copies: Indices | None = None
    ignores_copies: bool = False
    index: Any = None
    decoded_anew: Callable[..., Pixels] | None = None

    @property
    def labels_before_fixes(self) -> Indices:
        """Every image's label in the source, whether or not fixes were applied."""
        return self.labels if self.unfixed is None else self.unfixed

    @property
    def is_fixed(self) -> NDArray[np.bool_]:
        """A mask of the images whose label ``--fixes`` has changed."""
        return self.labels != self.labels_before_fixes

    @cached_property
    def kept(self) -> NDArray[np.bool_]:
        """A mask of the images that ``--fixes`` does not drop."""
        kept = np.ones(len(self.labels), bool)
        kept[[image for image, (_, label) in self.fixes.items() if label < 0]] = False
        return kept

    @cached_property
    def originals(self) -> Indices | None:
        """Each image's first copy, by index; None if there are none or splits ignore copies."""
        if self.copies is None or self.ignores_copies:
            return None
        originals = self.copies[:, 1]
        return None if (originals == np.arange(len(originals))).all() else originals

    def with_classes_of_sources(self, held_out: Collection[int]) -> "DomainData":
        """Return the data with only the classes that source domains train or validate on.

        Labels are renumbered, and images of the other classes get the label ``NO_CLASS``. A single
        remaining class is a UserError.
        """
        is_seen = ~self.in_domains(held_out)
        if self.splits is not None:
            is_seen &= self.splits != TEST
        seen_classes = np.unique(self.labels[is_seen & self.kept])
        if len(seen_classes) in (0, len(self.classes)):
            return self
        if len(seen_classes) == 1:
            raise UserError(
                f"the source domains have only the class {self.classes[seen_classes[0]]}"
            )
        renumbered = np.full(len(self.classes), NO_CLASS)
        renumbered[seen_classes] = np.arange(len(seen_classes))
        truth = self.true_labels
        return dataclasses.replace(
            self,
            classes=[self.classes[label] for label in seen_classes],
            labels=renumbered[self.labels],
            unfixed=None if self.unfixed is None else renumbered[self.unfixed],
            true_labels=None if truth is None else np.where(truth < 0, truth, renumbered[truth]),
        )

    @cached_property
    def starts(self) -> list[int]:
        """The index of each domain's first image."""
        return np.cumsum([0, *self.sizes[:-1]]).tolist()

    @property
    def spans(self) -> list[Indices]:
        """For each domain, the indices of its images."""
        return np.split(np.arange(len(self.labels)), self.starts[1:])

    def in_domains(self, envs: Collection[int]) -> NDArray[np.bool_]:
        """Return a mask of the images that belong to the given domains."""
        return np.isin(self.envs, list(envs))

    def locate(self, image: int) -> tuple[str, int, str]:
        """Return an image's domain name, its index in the domain, and its path or ``""``."""
        env = bisect.bisect_right(self.starts, image) - 1
        return self.domains[env], image - self.starts[env], self.paths[image] if self.paths else ""

    def name_of(self, image: int) -> str:
        """Return an image's file or, without one, a name such as ``photo[3]``."""
        domain, index, path = self.locate(image)
        return path or f"{domain}[{index}]"

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The shape of one image as a network takes it: channels, height and width."""
        _, height, width, channels = self.pixels.shape
        return channels, height, width

    @property
    def from_files(self) -> bool:
        """Whether the images are photographs, which alone are augmented and normalised."""
        return bool(self.paths) or self.original_sizes is not None
