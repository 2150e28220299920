"""Tell which spellings name one class, domain or group, and which labels mean "none"."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from dgproto_algo.caveats import caveat
from dgproto_algo.errors import some
from dgproto_algo.text import name_key, plain_name

UNLABELLED = "-1"
EMPTY_LABEL = "_unlabeled"  # what we write for an image to which a JSON file gives no label
_NO_LABEL = ("unlabelled", "unlabeled", "no label")  # FiftyOne's _unlabeled, Datumaro's no_label
_GROUP_PUNCTUATION = re.compile("[#,'\N{RIGHT SINGLE QUOTATION MARK}\N{EN DASH}]")
_LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)")
_SPACE_UNLESS_BETWEEN_DIGITS = re.compile(r"(?<!\d) | (?!\d)")  # 1_12 is not 11_2


def unlabelled_among(labels: Collection[str]) -> list[str]:
    """Return the labels that mean "no label", such as -1.

    In labels of ±1, -1 is a class. So is ``no_label`` beside a class such as ``torn_label``.
    """
    words = [label for label in labels if name_key(label) in _NO_LABEL]
    if any("label" in name_key(label) for label in {*labels} - {*words}):
        words = [word for word in words if word.startswith("_")]
    others = {label.removeprefix("+") for label in {*labels} - {*words}}
    if UNLABELLED in others and others != {"-1", "1"}:
        return sorted([*words, UNLABELLED])
    return sorted(words)


def cell_key(name: str) -> str:
    """Return the key by which two cells of a table are spellings of one class or domain.

    Unlike :func:`name_key`, it keeps ``a`` from ``A``, and ``rot-30`` from ``rot_30``.
    """
    plain, key = plain_name(name), name_key(name)
    if len(plain) == 1 or len(key) == 1:
        return plain
    return plain.casefold() if re.search(r"\d", plain) else key


def group_key(name: str) -> str:
    """Return the key by which two cells are spellings of one group, such as a patient.

    It joins more than :func:`cell_key`, since a group taken for two would leak across splits:
    ``P_007``, ``p-7`` and ``P#7`` all give ``p7``. Runs store digests of these keys, so a change
    here needs another name for ``group_keys`` in ``seen.safetensors``.
    """
    key = _LEADING_ZEROS.sub("", name_key(_GROUP_PUNCTUATION.sub(" ", name)))
    return _SPACE_UNLESS_BETWEEN_DIGITS.sub("", key) or name


def usual_spellings(counts: Mapping[str, int], key: Callable[[str], str]) -> dict[str, str]:
    """Map each name to the commonest spelling with the same ``key``; give a caveat on variants."""
    variants, usual = defaultdict(list), dict[str, str]()
    for name in counts:
        variants[key(name)].append(name)
    for names in variants.values():
        commonest = max(names, key=lambda name: (counts[name], plain_name(name) == name))
        usual |= dict.fromkeys(names, commonest)
        if len(names) > 1:
            caveat(f"taking {some(map(repr, sorted(names)))} as one name")
    return {name: unicodedata.normalize("NFC", chosen) for name, chosen in usual.items()}
