"""Read users' text files, normalise names, and write plain tables and safe CSV."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_BETWEEN_WORDS = re.compile(r"(?<=\w)(?![ -]-\d)[ -]+(?=\w)")  # but not before a negative number
_INVISIBLE = str.maketrans("", "", "\u00ad\u200b\u200e\u200f\u2060\ufeff")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, with line endings normalised."""
    with path.open("rb") as file:
        return path.read_text(json.detect_encoding(file.read(4)))


def trimmed_name(name: str) -> str:
    """Return a name without invisible letters, extra spaces or the punctuation after its words."""
    name = name.translate(_INVISIBLE)
    has_words = any(letter.isalnum() for letter in name)  # unlike Morse code's "-."
    return " ".join(name.rstrip(" .,;:。、" if has_words else " ").split()) or name


def plain_name(name: str) -> str:
    """Return a name trimmed and in NFKC form, in which full-width letters are ordinary ones."""
    return trimmed_name(unicodedata.normalize("NFKC", name))


def name_key(name: str) -> str:
    """Return a key to compare names by, which ignores case and treats _ and - as spaces.

    A minus sign is kept, so that ``A-`` differs from ``A``, and ``rot_-30`` from ``rot_30``.
    """
    key = " ".join(plain_name(name).casefold().replace("_", " ").split()) or name
    return _BETWEEN_WORDS.sub(" ", key)


def printable(text: str) -> str:
    """Return the text with a file name's non-UTF-8 bytes as backslash escapes, safe to print."""
    return text.encode(errors="backslashreplace").decode()


def csv_cell(value: object) -> object:
    """Return the value, with an apostrophe before text that a spreadsheet would run."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and not NUMBER.fullmatch(str(value)) else value


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a header and rows as CSV, escaping cells that a spreadsheet would run as formulas."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(csv_cell, row) for row in rows)


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Return rows as a text table: the first ``left`` columns flush left, the rest flush right."""
    from tabulate import tabulate  # with wcwidth, a CJK character takes two columns

    sides = ["left" if column < left else "right" for column in range(len(rows[0]))]
    return tabulate(
        rows, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True
    )


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return the count and the noun, as in "1 job" or "2 jobs". ``plural`` replaces noun + s."""
    return f"{count} {noun}" if count == 1 else f"{count} {plural or noun + 's'}"


def duration_text(seconds: float) -> str:
    """Return a duration as ``h:mm:ss``."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
