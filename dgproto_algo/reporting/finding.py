"""Find the finished runs below folders and in files of figures, and count none twice."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.reporting import figures
from dgproto_algo.reporting.reading import FinishedRun, read_figures, read_folder
from dgproto_algo.spec.identity import told_apart
from dgproto_algo.store.folder import RunFolder

_MARKERS = {"results.jsonl", "summary.json", "run.json", "out.txt", "failure.txt", "slurm_job.txt"}


@dataclass
class Found:
    runs: list[FinishedRun] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    from_logits: bool = False


def find_runs(input_dirs: Iterable[str | os.PathLike[str]], from_logits: bool = False) -> Found:
    """Read every run, and every file of saved figures, at any depth.

    What cannot be used is named in a warning. With ``from_logits``, an earlier release's runs get
    the figures that their summaries lack.
    """
    found = Found(from_logits=from_logits)
    seen: set[str] = set()
    saved: list[Path] = []
    for input_dir in input_dirs:
        root = Path(input_dir).expanduser()
        if figures.has_suffix(root.name) and not root.is_dir():
            saved.append(root)
            continue
        if not root.is_dir():
            raise UserError(f"--input_dir {root} is not a folder")
        for path, files in _folders(root, seen):
            saved += [Path(path, name) for name in sorted(files) if figures.has_suffix(name)]
            if not _MARKERS.isdisjoint(files):
                _read_into(found, RunFolder(path))
    folders, found.runs = found.runs, []
    in_files = [read_figures(file) for file in dict.fromkeys(saved)]
    runs = list(itertools.chain(folders, *in_files))
    for run, setting in zip(runs, told_apart([(r.setting, r.spec) for r in runs]), strict=True):
        run.setting = setting
    _add_new(found, folders)
    in_folders = {run.identity for run in found.runs}
    for lines in in_files:
        _add_saved(found, lines, in_folders)
    if found.copies:
        warn(f"leaving out {len(found.copies)} copies of other runs: {some(found.copies, 3)}")
    if found.unfinished:
        warn(f"leaving out {len(found.unfinished)} unfinished runs: {some(found.unfinished, 3)}")
    return found


def _folders(root: Path, seen: set[str]) -> Iterator[tuple[str, list[str]]]:
    for path, folders, files in os.walk(root, followlinks=True, onerror=lambda e: warn(str(e))):
        real = os.path.realpath(path)
        folders[:] = [] if real in seen else sorted(f for f in folders if not f.startswith("."))
        if real not in seen:
            yield path, files
        seen.add(real)


def _add_new(found: Found, runs: list[FinishedRun]) -> None:
    """Add these runs, except any that repeats an earlier one's settings, seeds and figures."""
    seen = set()
    for run in runs:
        content = run.identity, repr(run.selections), run.in_acc.tobytes(), run.out_acc.tobytes()
        if content in seen:
            found.copies.append(run.path)
        else:
            found.runs.append(run)
        seen.add(content)


def _add_saved(found: Found, saved: list[FinishedRun], in_folders: set[object]) -> None:
    """Count no run twice: a file of figures may lie beside the runs that it was made of."""
    known = defaultdict(list)
    for run in found.runs:
        known[run.identity].append(run)
    for run in saved:
        same = known.get(run.identity, [])
        if same and all(other.selections != run.selections for other in same):
            warn(f"{run.path} has other figures than {same[0].path}; using the latter")
        elif same and run.identity not in in_folders:
            found.copies.append(run.path)
    _add_new(found, [run for run in saved if run.identity not in known])


def _read_into(found: Found, folder: RunFolder) -> None:
    if not folder.done.exists():
        found.unfinished.append(str(folder.path))
        return
    try:
        found.runs.append(read_folder(folder, found.from_logits))
    except UserError as error:
        found.damaged.append(str(folder.path))
        warn(f"skipping a run: {error}")
