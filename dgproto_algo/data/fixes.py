"""Apply ``fixes.csv``: other labels for some images, and others left out."""

import dataclasses
import hashlib
import os
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgproto_algo.data.cache import cache_key
from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.sources.columns import UNLABELLED
from dgproto_algo.data.sources.manifests import read_manifest
from dgproto_algo.data.sources.paths import relative_path
from dgproto_algo.data.sources.rows import refuse_rows
from dgproto_algo.errors import UserError, nearest, some, warn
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
    advice = "; if you have deleted those files, delete their rows too"
    refuse_rows(rows, rows.image.isna(), f"a fix matches no image below {base}", "path", advice)
    whole = {name.removesuffix(".0"): number for number, name in enumerate(data.classes)}
    classes = whole | _by_spelling(data.classes) | {"": -1}
    classes.setdefault(UNLABELLED, -1)
    is_new = rows.label.map(lambda name: name not in classes and _loosely(name) not in classes)
    data = _with_classes(data, rows[is_new.astype(bool)])
    classes = {_loosely(name): number for number, name in enumerate(data.classes)} | classes
    rows["number"] = [classes.get(name, classes.get(_loosely(name))) for name in rows.label]
    conflicts = rows.groupby("image").number.transform("nunique") > 1
    refuse_rows(rows, conflicts, "an image has two different fixes", "path")
    fixes = dict(sorted(zip(map(int, rows.image), map(int, rows.number), strict=True)))
    labels = data.labels.copy()
    labels[list(fixes)] = list(fixes.values())
    changed = np.flatnonzero(labels != data.labels)
    if not len(changed):
        warn("the fixes change no label and drop no image")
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
            raise UserError(f"the fixes drop every image of {name}")
    return fixed


def as_path_and_label(
    fixes: pd.DataFrame | pd.Series, dataset: Any, path_column: str | None, label_column: str | None
) -> pd.DataFrame:
    """Take the two columns of a user's fixes. Without paths, their index is that of ``dataset``."""
    fixes = fixes.to_frame("label") if isinstance(fixes, pd.Series) else fixes

    def column(frame: pd.DataFrame, *names: str | None) -> pd.Series | None:
        found = (frame[name] for name in names if name in frame)
        return next((each for each in found if each.map(_is_name, "ignore").all()), None)

    paths = column(fixes, "path", path_column or "image")
    is_by_index = paths is None
    if is_by_index and isinstance(dataset, pd.DataFrame):
        if not (dataset.index.is_unique and fixes.index.isin(dataset.index).all()):
            raise UserError("fixes without a column path need the dataset's index, without repeats")
        paths = column(dataset.loc[fixes.index], path_column or "path", "image")
    labels = column(fixes, label_column, "label")
    if paths is None or labels is None:
        raise UserError("fixes needs the columns path and label, as in the table of dg.audit")
    if is_by_index and labels.isna().any():
        raise UserError('some fixes have no label; write "" to drop an image, or use dropna()')
    return pd.DataFrame({"path": paths.array, "label": labels.array})


def _is_name(value: object) -> bool:
    return isinstance(value, os.PathLike) or pd.api.types.is_scalar(value)


def _with_classes(data: DomainData, rows: pd.DataFrame) -> DomainData:
    """Add the classes that these fixes name, after the others. A likely slip is refused."""
    added = {name_key(name): name for name in sorted(rows.label.unique(), reverse=True)}
    names = list(data.classes)
    for name in sorted(added.values()):
        if meant := next((other for other in names if _may_be_slip(name, other)), None):
            advice = f"; write {meant} or, for a class of its own, give an image that label first"
            refuse_rows(rows, rows.label == name, "a fix names nearly a class", "label", advice)
        names.append(name)
    if not added:
        return data
    print(f"The fixes add the classes {some(names[len(data.classes) :])}", file=sys.stderr)
    return dataclasses.replace(data, classes=names, fingerprint=cache_key(data.fingerprint, names))


def _may_be_slip(name: str, other: str) -> bool:
    """Other digits make another class, but a number among words is likelier an index."""
    if name.lstrip("+-").isdecimal() and not other.lstrip("+-").isdecimal():
        return not re.search(r"\d", other)
    if re.findall(r"\d+", name) != re.findall(r"\d+", other):
        return False
    return nearest(name, [other], cutoff=0.65) is not None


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
