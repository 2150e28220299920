"""Read manifests: CSV, TSV, Parquet and xlsx files, and lists of ``path label`` lines."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from dgproto_algo.data.sources.frames import chosen_columns, table_of
from dgproto_algo.data.table import SPLITS, ImageTable, split_named
from dgproto_algo.errors import UserError
from dgproto_algo.spec.flags import SourceFlags
from dgproto_algo.text import name_key, read_text

_TITLE_ROWS = 50  # the most that may stand above the headings
_LIST_LINE = re.compile(r"\s*(\S.*\.\w+)[ \t]+(\S+)\s*")


def read_manifests(dataset: str, data_dir: str | None, flags: SourceFlags) -> ImageTable:
    """Join the manifests. Several may be named after their splits, as ``clipart_test.txt`` is."""
    files = [Path(file).expanduser() for file in flags.manifest]
    base = Path(data_dir).expanduser() if data_dir else files[0].parent
    if not data_dir and any(file.parent.resolve() != base.resolve() for file in files):
        raise UserError("the manifests lie in several folders; --data_dir says where paths start")
    frames = [read_manifest(file, flags) for file in files]
    named = [_split_of(file) for file in files]
    if len(files) > 1 and any(named) and flags.split_column != "none":
        pairs = zip(frames, named, strict=True)
        frames = [f if "split" in f else f.assign(split=name or "train") for f, name in pairs]
    frame = pd.concat(frames, ignore_index=True)
    if "from_list" in frame:
        frame = _named_by_folders(frame, flags)
    return table_of(frame, dataset, base, files[0])


def _split_of(file: Path) -> str | None:
    splits = map(split_named, name_key(file.stem).split())
    found = {SPLITS[split] for split in splits if split is not None}
    return found.pop() if len(found) == 1 else None


def read_manifest(file: Path, flags: SourceFlags) -> pd.DataFrame:
    try:
        if file.suffix.lower() in (".parquet", ".pq"):
            frame = pd.read_parquet(file)
            return chosen_columns(frame.set_axis(range(1, len(frame) + 1)), flags, file.name)
        if file.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            return _from_workbook(file, flags)
        return _from_text(read_text(file), file.name, flags)
    except UserError:
        raise
    except UnicodeError:
        raise UserError(f'{file} is not Unicode text; save it as "CSV UTF-8"') from None
    except ImportError as error:
        raise UserError(f'reading {file.name} needs dgproto\'s "tables" extra: {error}') from error
    except Exception as error:  # whatever an arbitrary file provokes in pandas's readers
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise UserError(f"cannot read {file}: {cause}") from error


def _headings_at(rows: Iterable[Sequence[object]], flags: SourceFlags) -> int | None:
    """Return the place of the first row that names the path's or the label's column, and more."""
    wanted = {name_key(flags.column(name) or name) for name in ("path", "label")}
    for at, row in enumerate(rows):
        cells = {name_key(str(cell)) for cell in row} - {""}
        if len(cells) > 1 and cells & wanted:
            return at
    return None


def _below_headings(cells: pd.DataFrame, above: int, flags: SourceFlags, name: str) -> pd.DataFrame:
    """``cells`` starts with the headings, which have ``above`` rows over them."""
    rows = cells.iloc[1:].set_axis(cells.iloc[0].fillna(""), axis=1)
    return chosen_columns(rows.set_axis(range(above + 2, above + 1 + len(cells))), flags, name)


def _from_workbook(file: Path, flags: SourceFlags) -> pd.DataFrame:
    sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=str, keep_default_na=False)
    starts = {name: _headings_at(s.head(_TITLE_ROWS).values, flags) for name, s in sheets.items()}
    found = {name: at for name, at in starts.items() if at is not None}
    if len(found) > 1:
        raise UserError(f"{file} has labels on the sheets {', '.join(map(str, found))}; keep one")
    sheet, at = found.popitem() if found else (next(iter(sheets)), 0)
    return _below_headings(sheets[sheet].iloc[at:], at, flags, file.name)


def _from_text(text: str, name: str, flags: SourceFlags) -> pd.DataFrame:
    if not text.strip():
        raise UserError(f"{name} is empty")
    *first, _ = (text + "\n").split("\n", _TITLE_ROWS)
    starts = {
        sep: _headings_at(
            (next(csv.reader([line], delimiter=sep, skipinitialspace=True), []) for line in first),
            flags,
        )
        for sep in ",;\t|"
    }
    found = [(at, sep) for sep, at in starts.items() if at is not None]
    if not found and any(map(_LIST_LINE.fullmatch, first)):
        return _from_list(text, name)
    at, sep = min(found) if found else (0, max(",;\t", key=first[0].count))
    cells = pd.read_csv(
        io.StringIO(text),
        sep=sep,
        header=None,
        skiprows=at,
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return _below_headings(cells, at, flags, name)


def _from_list(text: str, name: str) -> pd.DataFrame:
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        if found := _LIST_LINE.fullmatch(line):
            rows.append((found[1].replace("\\", "/"), found[2], number))
        elif line.strip() and line.lower().split() != ["path", "label"]:
            raise UserError(
                f"{name} has no row of headings with path and label, and as a list, its line "
                f"{number} is not `path label`: {line.strip()[:80]}"
            )
    return pd.DataFrame(rows, columns=["path", "label", "row"]).assign(origin=name, from_list=True)


def _named_by_folders(frame: pd.DataFrame, flags: SourceFlags) -> pd.DataFrame:
    """Lists have only numbers. Take domains and class names from paths, where they are there."""
    folders = [os.path.normpath(path).split(os.sep)[:-1] or [""] for path in frame.path.tolist()]  # noqa: PTH206
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071 (of lists, so folder by folder)
    if all(len(parts) > shared + 1 for parts in folders) and flags.domain_column != "none":
        tops = pd.Series([parts[shared] for parts in folders])
        has_classes = frame.label.groupby(tops).nunique().min() > 1
        if has_classes and all(split_named(top) is None for top in tops.unique()):
            frame["domain"] = tops
    names = pd.Series([parts[-1] for parts in folders])
    pairs = set(zip(frame.label.tolist(), names.tolist(), strict=True))
    if len(pairs) == frame.label.nunique() == names.nunique() and frame.label.str.isdecimal().all():
        frame["label"] = names
    return frame
