"""Check a DataFrame of paths and labels, and turn it into a table of images."""

import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dgproto_algo.caveats import caveat
from dgproto_algo.data.sources.layout import in_official_order
from dgproto_algo.data.table import ONE_DOMAIN, SPLITS, ImageTable, split_named
from dgproto_algo.errors import UserError, nearest, some, warn
from dgproto_algo.spec.flags import COLUMNS, SourceFlags
from dgproto_algo.spec.registry import dataset_info
from dgproto_algo.text import name_key


def chosen_columns(frame: pd.DataFrame, flags: SourceFlags, origin: str) -> pd.DataFrame:
    """Return the columns that we use, as text under their usual names, with ``origin`` and ``row``.

    The frame's index holds the numbers by which the user knows its rows.
    """
    headings, chosen = [str(heading) for heading in frame.columns], {}
    asked = {name: flags.column(name) for name in COLUMNS}
    taken = {name_key(heading) for heading in asked.values() if heading}
    spare = [h for h in headings if name_key(h) not in {*taken, *map(name_key, COLUMNS)}]
    for name, heading in asked.items():
        if heading == "none" or (not heading and name_key(name) in taken):
            continue
        places = [at for at, h in enumerate(headings) if name_key(h) == name_key(heading or name)]
        if len(places) > 1:
            raise UserError(f"{origin} has {len(places)} columns named {heading or name}")
        if places:
            chosen[name] = _as_text(frame.iloc[:, places[0]])
        elif not heading and (match := nearest(name, spare, cutoff=0.8)):
            warn(f"{origin}: ignoring the column {match}; --{name}_column takes it as the {name}")
    for name, heading in asked.items():
        if name not in chosen and (name in ("path", "label") or heading not in (None, "none")):
            raise UserError(
                f"{origin} has no column {heading or name}, only "
                f"{some(filter(None, headings), 12)}; choose one with --{name}_column"
            )
    table = pd.DataFrame({name: column.array for name, column in chosen.items()})
    return table.assign(origin=origin, row=frame.index)[(table != "").any(axis=1)]


def _as_text(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f":  # as whole numbers become beside an empty cell
        column = column.convert_dtypes()
    return column.astype("string").fillna("").str.strip().str.strip("\0\x1a")


def table_of(
    frame: pd.DataFrame,
    dataset: str,
    base: Path,
    root: Path,
    classes: Sequence[str] = (),
    domains: Sequence[str] = (),
    files: bool = True,
) -> ImageTable:
    """Check rows from :func:`chosen_columns`. Neither their order nor labels affect the table's.

    ``classes`` and ``domains`` give an order, if it is not that of the names. Without ``files``,
    paths are mere names.
    """
    if frame.empty:
        raise UserError(f"{root} lists no image")
    frame = frame.reset_index(drop=True)
    for name in ("path", "label", "domain", "split"):
        if name in frame:
            refuse_rows(frame, frame[name].fillna("") == "", f"the {name} is empty")
    frame = frame.fillna("")
    frame["path"] = [relative_path(path, base) for path in frame.path.tolist()]
    if "domain" not in frame:
        frame["domain"] = ONE_DOMAIN
    _unify_spellings(frame, ["domain"])
    _unify_spellings(frame, labels := [name for name in ("label", "true_label") if name in frame])
    if "split" in frame:
        splits = frame.split.map({name: split_named(name) for name in frame.split.unique()})
        refuse_rows(frame, splits.isna(), f"the split is none of {', '.join(SPLITS)}", "split")
        frame["split"] = splits.astype(int)
    frame = _without_repeats(frame)
    if "group" in frame:  # an image without one is a group by itself
        frame["group"] = frame.group.str.casefold().where(frame.group != "", "\0" + frame.path)
        if "split" in frame:
            refuse_rows(
                frame, _disagree(frame, "group", "split"), "a group is in two splits", "group"
            )
    if files:
        folder = f"{base}{os.sep}"
        there = [os.path.isfile(os.path.join(folder, path)) for path in frame.path.tolist()]  # noqa: PTH113, PTH118
        problem = f"files are missing (paths start at {base}; see --data_dir)"
        refuse_rows(frame, ~pd.Series(there, frame.index), problem, "path")
    present = frame.domain.unique().tolist()
    listed = [name for name in domains if name in present] + sorted({*present} - {*domains})
    ordered = in_official_order({name: name for name in listed}, dataset_info(dataset))
    frame["env"] = frame.domain.map({given: env for env, given in enumerate(ordered.values())})
    frame["order"] = list(map(_folder_order, frame.path.tolist())) if files else frame.index
    frame = frame.dropna(subset="env").astype({"env": int}).sort_values(["env", "order"])
    found = {name for column in labels for name in frame[column].unique()} - {""}
    names = [name for name in classes if name in found] + _sorted_classes(found - {*classes})
    if len(names) < 2:
        raise UserError(f"{root} has only the class {names[0]}; it takes at least 2")
    numbers = {name: number for number, name in enumerate(names)} | {"": -1}
    return ImageTable(
        base=base,
        root=root,
        domains=list(ordered),
        classes=names,
        paths=frame.path.tolist(),
        envs=frame.env.tolist(),
        labels=frame.label.map(numbers).tolist(),
        splits=frame.split.tolist() if "split" in frame else None,
        groups=frame.group.factorize()[0].tolist() if "group" in frame else None,
        true_labels=frame.true_label.map(numbers).tolist() if "true_label" in frame else None,
    )


def relative_path(path: str, base: Path) -> str:
    path = posixpath.normpath(path.replace("\\", "/"))
    if path.startswith(("/", "~")):
        path = os.path.expanduser(path).removeprefix(f"{base.absolute()}/")  # noqa: PTH111
    return path


def _folder_order(path: str) -> str:
    """Sort as a tree of folders is read, so that a manifest of one gets the same splits."""
    folder, _, name = path.rpartition("/")
    return folder.replace("/", "\2") + "\1" + name


def _sorted_classes(names: Iterable[str]) -> list[str]:
    names = sorted(names)
    return sorted(names, key=int) if all(map(str.isdecimal, names)) else names


def _unify_spellings(frame: pd.DataFrame, columns: list[str]) -> None:
    """Give names that differ in case their commonest spelling. Single letters may be classes."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name, count in pd.concat([frame[c] for c in columns]).value_counts().items():
        key = unicodedata.normalize("NFC", " ".join(str(name).split()))
        spellings[key.casefold() if len(key) > 1 else key][str(name)] = count
    usual: dict[str, str] = {}
    for counts in spellings.values():
        commonest = max(counts, key=lambda name: (counts[name], name))
        usual |= dict.fromkeys(counts, unicodedata.normalize("NFC", commonest))
        if len(counts) > 1:
            caveat(f"taking {some(map(repr, sorted(counts)))} as one name")
    for column in columns:
        frame[column] = frame[column].map(usual)


def _without_repeats(frame: pd.DataFrame) -> pd.DataFrame:
    repeated = frame[frame.path.duplicated(keep=False)]
    for name in (name for name in COLUMNS[1:] if name in frame):
        problem = "is in two splits" if name == "split" else f"has two {name}s"
        refuse_rows(repeated, _disagree(repeated, "path", name), f"an image {problem}", "path")
    if len(repeated):
        warn(
            f"taking an image once that is listed again, in {_rows(frame[frame.path.duplicated()])}"
        )
    return frame.drop_duplicates("path")


def _disagree(frame: pd.DataFrame, within: str, on: str) -> Any:
    return frame.groupby(within)[on].transform("nunique") > 1


def refuse_rows(frame: pd.DataFrame, wrong: Any, problem: str, shown: str | None = None) -> None:
    if wrong.any():
        rows = frame[wrong].sort_values(shown, kind="stable") if shown else frame[wrong]
        raise UserError(f"{problem} in {_rows(rows, shown)}")


def _rows(frame: pd.DataFrame, shown: str | None = None, most: int = 6) -> str:
    several, names = frame.origin.nunique() > 1, []
    for row in frame.head(most).itertuples():
        name = f"{row.origin} row {row.row}" if several else f"row {row.row}"
        names.append(f"{name} ({getattr(row, shown)})" if shown else name)
    more = f" and {len(frame) - most:,} more" if len(frame) > most else ""
    listed = ", ".join(names) + more
    return listed if several else f"{frame.origin.iloc[0]}, {listed}"
