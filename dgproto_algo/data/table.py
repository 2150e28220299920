"""The table of images that every source becomes, before any image is read."""

import re
from dataclasses import dataclass
from pathlib import Path

from dgproto_algo.text import name_key

ONE_DOMAIN = "all"  # the name of the domain of data that has none
TRAIN, VAL, TEST = range(3)
SPLITS = ("train", "val", "test")

# Such as "train", "seg test" or "val2017".
_SPLIT_NAME = re.compile(
    r"(.* )?(?:(train(?:ing)?)|(val(?:id(?:ation)?)?|crossval|dev)|(eval|test(?:ing)?))"
    r" ?(set|data|split|\d+)?"
)


def split_named(name: str) -> int | None:
    """Return ``TRAIN``, ``VAL`` or ``TEST`` if the name is a usual one for that split."""
    found = _SPLIT_NAME.fullmatch(name_key(name))
    return next(split for split in range(3) if found[split + 2]) if found else None


@dataclass(frozen=True)
class ImageTable:
    """A row for each image, domain after domain. Paths are relative to ``base``.

    Attributes:
        root: the folder that was searched, or the manifest.
        splits: each image's ``TRAIN``, ``VAL`` or ``TEST``, if they are given.
        groups: numbers; the images of one stay in one split.
        true_labels: what tests are scored against; -1 where it is not known.
    """

    base: Path
    root: Path
    domains: list[str]
    classes: list[str]
    paths: list[str]
    envs: list[int]
    labels: list[int]
    splits: list[int] | None = None
    groups: list[int] | None = None
    true_labels: list[int] | None = None
