"""Check the rows of paths and names that any source gives, and make the table of images."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgproto_algo.caveats import caveat
from dgproto_algo.data.sources.names import (
    EMPTY_LABEL,
    UNLABELLED,
    cell_key,
    group_key,
    unlabelled_among,
    usual_spellings,
)
from dgproto_algo.data.sources.paths import exist, splits_in_paths
from dgproto_algo.data.sources.rows import named_rows, refuse_rows
from dgproto_algo.data.sources.split_names import refuse_ambiguous_names, split_named
from dgproto_algo.data.table import NO_CLASS, ONE_DOMAIN, SPLITS, TEST, UNKNOWN, ImageTable
from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.groups import Indices
from dgproto_algo.spec.flags import COLUMNS, SourceFlags
from dgproto_algo.spec.registry import dataset_info
from dgproto_algo.text import name_key

# Another common copy of VLCS, whose names would sort into other indices.
_DOMAIN_ALIASES = {"caltech": "caltech101", "sun": "sun09", "pascal": "voc2007", "voc": "voc2007"}
_LIST = re.compile(r"(?s)[\[{].*['\",].*[\]}]")  # a list or a set, written out in one cell
_POOL_ADVICE = "; with --split_column none, the run makes its own splits"


def checked_rows(
    frame: pd.DataFrame, flags: SourceFlags, root: Path, base: Path | None
) -> pd.DataFrame:
    """Return a user's rows with spellings unified, splits numbered and repeated rows dropped.

    Raises UserError for empty cells, several labels, conflicting rows, or files missing below
    ``base``. Without ``base``, paths are mere names. The added sort key ``order`` of a file
    depends on its path alone.
    """
    if frame.empty:
        raise UserError(f"{root} lists no image")
    frame = frame.reset_index(drop=True).fillna("")
    is_labelled = ~frame.label.isin(unlabelled_among(frame.label.unique().tolist()))
    for name in ("label", "domain", "split"):
        if name in frame:
            advice = {"split": _POOL_ADVICE, "label": "; -1 marks an image as unlabelled"}.get(
                name, ""
            )
            is_empty = is_labelled & (frame[name] == "")
            refuse_rows(frame, is_empty, f"the {name} is empty", advice=advice)
    lists = [label for label in frame.label.unique() if _LIST.fullmatch(label)]
    refuse_rows(frame, frame.label.isin(lists), "there are several labels, or a list of them,")
    if "domain" not in frame:
        frame["domain"] = ONE_DOMAIN
    _unify_spellings(frame, ["domain"])
    _unify_spellings(frame, [name for name in ("label", "true_label") if name in frame])
    _number_splits(frame, flags, root, has_files=base is not None)
    frame = _without_repeats(frame)
    if "group" in frame:
        frame["group"] = _checked_groups(frame)
    if base is None:
        return frame.assign(order=frame.index)
    problem = f"files are missing (paths start at {base}; see --data_dir)"
    refuse_rows(frame, ~pd.Series(exist(frame.path.tolist(), base), frame.index), problem, "path")
    return frame.assign(order=list(map(folder_order, frame.path.tolist())))


def _number_splits(frame: pd.DataFrame, flags: SourceFlags, root: Path, has_files: bool) -> None:
    """Turn the column ``split`` into numbers in place, or add it from the paths' folders.

    Raises UserError for unknown or ambiguous splits, and for ``--given_splits`` without any.
    """
    may_infer = has_files and not ("split" in frame or flags.split_column)
    if may_infer and (folders := splits_in_paths(frame)) is not None:
        if not flags.given_splits:
            refuse_ambiguous_names(folders.unique())
        frame["split"] = folders
    if "split" in frame:
        splits = frame.split.map(split_named)
        problem = f"the split is none of {', '.join(SPLITS)}"
        refuse_rows(frame, splits.isna(), problem, "split", f"; write those names{_POOL_ADVICE}")
        frame["split"] = splits.astype(int)
    has_test = "split" in frame and (frame.split == TEST).any()
    if "possible_split" in frame and not has_test:
        heading = frame.possible_split.max()
        raise UserError(
            f"does the column {heading} mark the images of a split? If so, pass --split_column "
            f"{shlex.quote(heading)}; if not, rename it or pass --split_column none"
        )
    if flags.given_splits and "split" not in frame:
        raise UserError(f"--given_splits has no effect: {root.name} and its paths name no splits")


def _checked_groups(frame: pd.DataFrame) -> pd.Series:
    """Return the key of each image's group; an image without a group gets its own.

    Raises UserError for a group in two splits, or a column that looks like merged cells.
    """
    named = frame.group != ""
    starts_only = named.iloc[0] and not named.all() and frame.group[named].is_unique
    if starts_only and named.sum() > 1:
        problem = "no group has a second image, as if cells had been merged; the group is empty"
        refuse_rows(frame, ~named, problem, advice="; fill it in, or pass --group_column none")
    keys = {name: group_key(name) for name in frame.group.unique()}
    frame = frame.assign(key=frame.group.map(keys).where(named, "\0" + frame.path))
    if "split" in frame:
        advice = "; names such as P_007 and p7 are one group"
        is_divided = _disagree(frame, "key", "split")
        refuse_rows(frame, is_divided, "a group is in two splits", "group", advice)
    return frame.key


def table_of(
    frame: pd.DataFrame,
    dataset: str,
    *,
    base: Path,
    root: Path,
    classes: Sequence[str] = (),
    domains: Sequence[str] = (),
    left_out: Mapping[str, str] = {},
) -> ImageTable:
    """Return the rows as an ImageTable, with names as numbers, sorted by domain and ``order``.

    Unlabelled images, and those outside a benchmark's domains, are left out. ``classes`` and
    ``domains`` give the order of the names, which is otherwise sorted.
    """
    left_out = dict(left_out)

    def without(unused: Any, reason: str) -> pd.DataFrame:
        """Return the rows outside the mask ``unused``, and record why the others are left out."""
        left_out.update(dict.fromkeys(frame.path[unused].tolist(), reason))
        return frame[~unused] if unused.any() else frame

    if no_label := unlabelled_among(frame.label.unique().tolist()):
        if written := [label for label in no_label if label != EMPTY_LABEL]:
            caveat(f"leaving out the images whose label is {some(written)}, as unlabelled")
        if EMPTY_LABEL in no_label:
            caveat("leaving out the images that have no label")
        frame = without(frame.label.isin(no_label), "unlabelled")
    present = frame.domain.unique().tolist()
    listed = [name for name in domains if name in present] + sorted({*present} - {*domains})
    official = _official_names(listed, dataset_info(dataset).domains)
    frame = without(~frame.domain.isin(official), "in no domain of the benchmark")
    frame = frame.assign(env=frame.domain.map({name: env for env, name in enumerate(official)}))
    frame = frame.sort_values(["env", "order"])
    used_labels = set(frame.label.unique())
    rest = sorted(used_labels - {*classes})
    if all(map(str.isdecimal, rest)):
        rest.sort(key=int)
    names = [name for name in classes if name in used_labels] + rest
    if not names:
        raise UserError(f"{root} has no labelled image")
    for domain, domain_labels in frame.groupby("env").label.unique().items():
        if missing := sorted({*names} - {*domain_labels}):
            caveat(f"domain {[*official.values()][domain]} has no images of {some(missing)}")
    numbers = {name: number for number, name in enumerate(names)}
    true_labels, others = None, {}
    if "true_label" in frame:
        unknown = ["", UNLABELLED, *unlabelled_among(frame.true_label.unique().tolist())]
        truth = frame.true_label.map(dict.fromkeys(unknown, UNKNOWN) | numbers)
        true_labels = _integers(truth.fillna(NO_CLASS))
        others = dict(zip(frame.path[truth.isna()], frame.true_label[truth.isna()], strict=True))
    return ImageTable(
        base=base,
        root=root,
        domains=list(official.values()),
        classes=names,
        paths=frame.path.tolist(),
        sizes=np.bincount(frame.env, minlength=len(official)).tolist(),
        labels=_integers(frame.label.map(numbers)),
        splits=_integers(frame.split) if "split" in frame else None,
        groups=_integers(frame.group.factorize()[0]) if "group" in frame else None,
        group_names=[name.partition("\0")[0] for name in dict.fromkeys(frame.get("group", ()))],
        true_labels=true_labels,
        other_true_labels=others,
        left_out=left_out,
        rows=_integers(frame.row) if "row" in frame else None,
    )


def _integers(column: Any) -> Indices:
    """Return a column as an int64 array."""
    return np.array(column, dtype=np.int64)


def _official_names(domains: list[str], official: Sequence[str]) -> dict[str, str]:
    """Map each domain to its name in the benchmark, in the official order; warn of any others.

    Unless every official domain is present, in whatever spelling, each name maps to itself.
    """
    by_key = {_DOMAIN_ALIASES.get(name_key(name), name_key(name)): name for name in domains}
    if not official or not all(name_key(name) in by_key for name in official):
        return {name: name for name in domains}
    names = {by_key[name_key(name)]: name for name in official}
    if others := [name for name in domains if name not in names]:
        warn(f"ignoring folders that are not domains of the benchmark: {some(others)}")
    return names


def folder_order(path: str) -> str:
    """Return a key that sorts a manifest's paths in the order in which folders are read."""
    folder, _, name = path.rpartition("/")
    return folder.replace("/", "\2") + "\1" + name


def _unify_spellings(frame: pd.DataFrame, columns: list[str]) -> None:
    """Replace each name in these columns, in place, by its commonest spelling."""
    counts = pd.concat([frame[column] for column in columns]).value_counts()
    usual = usual_spellings(dict(counts.sort_index(ascending=False)), cell_key)
    for column in columns:
        frame[column] = frame[column].map(usual)


def _without_repeats(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with each path once. Equal repeats warn; conflicting ones are refused."""
    repeated = frame[frame.path.duplicated(keep=False)]
    for name in (name for name in COLUMNS[1:] if name in frame):
        problem = "is in two splits" if name == "split" else f"has two {name}s"
        refuse_rows(repeated, _disagree(repeated, "path", name), f"an image {problem}", "path")
    if len(repeated):
        repeats = named_rows(frame[frame.path.duplicated()])
        warn(f"an image is listed again, and is used only once, in {repeats}")
    return frame.drop_duplicates("path")


def _disagree(frame: pd.DataFrame, within: str, on: str) -> Any:
    """Return a mask of the rows that share a value of ``within`` but differ in column ``on``."""
    return frame.groupby(within)[on].transform("nunique") > 1
