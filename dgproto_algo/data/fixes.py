"""Apply ``fixes.csv``: other labels for some images, and others left out."""

import dataclasses
import hashlib
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.sources.manifests import read_manifest
from dgproto_algo.data.sources.paths import relative_path
from dgproto_algo.data.sources.rows import refuse_rows
from dgproto_algo.errors import UserError, warn
from dgproto_algo.spec.flags import SourceFlags
from dgproto_algo.text import csv_cell, name_key, printable

_FLAGS = SourceFlags(domain_column="none", split_column="none", group_column="none")


def with_fixes(data: DomainData, file: Path, base: Path) -> DomainData:
    """Return the fixed data. Every image keeps its number, and so its split."""
    rows = read_manifest(file, _FLAGS).reset_index(drop=True)
    refuse_rows(rows, rows.path == "", "the path is empty")
    images = _by_spelling([data.name_of(image) for image in range(len(data.labels))])
    paths = rows.path.map(lambda path: _composed(relative_path(path, base)))
    rows["image"] = rows.path.map(images).fillna(paths.map(images))
    rows = rows[~(rows.image.isna() & paths.isin(map(_composed, data.left_out)))]
    refuse_rows(rows, rows.image.isna(), f"a fix matches no image below {base}", "path")
    whole = {name.removesuffix(".0"): number for number, name in enumerate(data.classes)}
    classes = whole | _by_spelling(data.classes) | {"": -1}
    rows["number"] = [classes.get(name, classes.get(_loosely(name))) for name in rows.label]
    refuse_rows(rows, rows.number.isna(), "a fix names no class of the data", "label")
    conflicts = rows.groupby("image").number.transform("nunique") > 1
    refuse_rows(rows, conflicts, "an image has two different fixes", "path")
    fixes = dict(sorted(zip(map(int, rows.image), map(int, rows.number), strict=True)))
    labels = data.labels.copy()
    labels[list(fixes)] = list(fixes.values())
    changed = np.flatnonzero(labels != data.labels)
    if not len(changed):
        warn(f"{file} changes no label and drops no image")
    digest = hashlib.sha256(ascii((data.fingerprint, changed.tolist())).encode() + labels.tobytes())
    fixed = dataclasses.replace(
        data,
        labels=np.where(labels < 0, data.labels, labels),
        unfixed=data.labels if len(changed) else None,
        fixes={image: (int(data.labels[image]), label) for image, label in fixes.items()},
        fixed_rows=[(data.name_of(image), [*data.classes, ""][y]) for image, y in fixes.items()],
        left_out=data.left_out
        | {data.name_of(i): "dropped by a fix" for i in fixes if fixes[i] < 0},
        fingerprint=digest.hexdigest()[:16] if len(changed) else data.fingerprint,
    )
    for name, span in zip(data.domains, data.spans, strict=True):
        if not fixed.kept[span].any():
            raise UserError(f"{file} drops every image of {name}")
    return fixed


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _loosely(name: str) -> str:
    return "\0" + name_key(name)


def _by_spelling(names: list[str]) -> dict[str, int]:
    """Number the names, also as our CSV files write them and, where only one fits, as typed."""
    numbers: dict[str, int] = {}
    for spell in (
        _loosely,
        _composed,
        lambda name: str(csv_cell(printable(name))).strip(),
        lambda name: printable(name).strip(),
        str,
    ):
        spelt = list(map(spell, names))
        counts = Counter(spelt)
        numbers |= {name: number for number, name in enumerate(spelt) if counts[name] == 1}
    return numbers
