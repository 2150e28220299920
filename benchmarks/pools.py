"""Samples of Office-31, PACS and CIFAR-10N with their frozen features, for other benchmarks."""

import argparse
import contextlib
import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from torch import Tensor

from dgproto_algo.workflows.audit import features_of


@dataclass(frozen=True)
class Pool:
    """``table`` has a ``path`` and a ``true_label``, and a ``domain`` or else people's labels."""

    name: str
    table: pd.DataFrame
    features: Tensor


def add_sources(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data_dir", help="holds PACS")
    add("--office", help="the folder of Office-31's three domains")
    add("--cifar", nargs=2, metavar=("LABELS", "DIR"), help="CIFAR-10N's manifest, and its images")


def digest(path: str) -> bytes:
    return hashlib.sha256(path.encode()).digest()


def samples(
    args: argparse.Namespace, sizes: Mapping[str, int]
) -> dict[str, tuple[Path, pd.DataFrame]]:
    """Return each given source's folder and so many of its rows, from each domain in turn."""
    found = {}
    if args.office:
        found["Office-31"] = Path(args.office), _tree(Path(args.office))
    if args.data_dir:
        found["PACS"] = Path(args.data_dir, "PACS"), _tree(Path(args.data_dir, "PACS"))
    if args.cifar:
        found["CIFAR-10N"] = Path(args.cifar[1]), pd.read_csv(args.cifar[0])
    return {name: (root, table.head(sizes[name])) for name, (root, table) in found.items()}


def _tree(root: Path) -> pd.DataFrame:
    paths = [file.relative_to(root) for file in root.rglob("*") if file.suffix in (".jpg", ".png")]
    rows = [(path.as_posix(), path.parts[0], path.parent.name) for path in paths]
    rows.sort(key=lambda row: digest(row[0])[1:])
    table = pd.DataFrame(rows, columns=["path", "domain", "true_label"])
    return table.iloc[table.groupby("domain").cumcount().argsort(kind="stable")].reset_index(
        drop=True
    )


def pool_of(name: str, root: Path, table: pd.DataFrame, backbone: str) -> Pool:
    given = pd.DataFrame({"path": [str(root / p) for p in table.path], "label": table.true_label})
    with contextlib.redirect_stdout(sys.stderr):
        data, images, features, *_ = features_of(given, hparams={"backbone": backbone})
    return Pool(name, table.loc[data.index[images]].reset_index(drop=True), features)
