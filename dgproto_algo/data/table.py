"""The table of images that every source becomes, before any image is read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dgproto_algo.text import name_key

ONE_DOMAIN = "all"  # the name of the domain of data that has none
TRAIN, VAL, TEST = range(3)
SPLITS = ("train", "val", "test")
UNKNOWN, NO_CLASS = -1, -2  # true labels that are not given, and that name no class

# Such as "train", "seg test", "val2017" or "testlist01".
_SPLIT_NAME = re.compile(
    r"(.* )?(?:(train(?:ing|val)?)|(val(?:id(?:ation|ate)?)?|crossval|dev)"
    r"|(eval(?:uation)?|test(?:ing)?|h[oe]ld ?out))"
    r" ?(set|data|split|list|labels|files|images|imgs)? ?\d*"
)
_ADDED_NAMES = re.compile(r"trainval|validate|evaluation|ld ?out|list|labels|files|images|imgs")


def split_named(name: str, first_rules: bool = False) -> int | None:
    """Return ``TRAIN``, ``VAL`` or ``TEST`` if the name is a usual one for that split."""
    found = _SPLIT_NAME.fullmatch(key := name_key(name))
    if found and first_rules and _ADDED_NAMES.search(key, len(found[1] or "")):
        return None
    return next(split for split in range(3) if found[split + 2]) if found else None


def names_a_test(names: Iterable[str]) -> bool:
    """Say whether one of these is a name for images that must not be trained on."""
    return any(split_named(name) in (VAL, TEST) for name in names)


@dataclass(frozen=True)
class ImageTable:
    """A row for each image, domain after domain. Paths are relative to ``base``.

    Attributes:
        root: the folder that was searched, or the manifest.
        splits: each image's ``TRAIN``, ``VAL`` or ``TEST``, if they are given.
        groups: numbers; the images of one stay in one split.
        true_labels: what tests are scored against, or else ``UNKNOWN`` or ``NO_CLASS``.
        left_out: each file or row that was given but has no row here, with the reason.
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
    left_out: dict[str, str] = field(default_factory=dict)
