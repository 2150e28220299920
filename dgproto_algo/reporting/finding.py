"""Find the finished runs below folders and in runs files, and count none twice."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.reading import FinishedRun, read_folder, read_runs_file
from dgproto_algo.reporting.runs_file import is_runs_file
from dgproto_algo.reporting.selection import by_row
from dgproto_algo.spec.rows import disambiguated_settings
from dgproto_algo.store.folder import RunFolder
from dgproto_algo.text import counted

# A folder that has any of these files is a run's.
_MARKERS = {"results.jsonl", "summary.json", "run.json", "out.txt", "failure.txt", "slurm_job.txt"}


@dataclass
class FoundRuns:
    """The finished runs, and the number of runs that are left out for each reason."""

    runs: list[FinishedRun]
    left_out: dict[str, int]

    def summary_line(self) -> str:
        """Return the line that counts the finished runs and those left out."""
        counts = " and ".join(f"{n} {reason}" for reason, n in self.left_out.items() if n)
        total = counted(len(self.runs), "finished run")
        return f"{total}; {counts} left out." if counts else f"{total}."


def find_runs(input_dirs: Sequence[str | os.PathLike[str]], from_logits: bool = False) -> FoundRuns:
    """Return the finished runs in these folders, at any depth, and in these runs files.

    A warning names what cannot be used. With ``from_logits``, the metrics that an earlier release's
    summaries lack are computed from their stored logits.
    """
    runs, unfinished, damaged = [], [], []
    for source in _search(input_dirs):
        if isinstance(source, Path):
            runs += read_runs_file(source)
        elif not source.done.exists():
            unfinished.append(str(source.path))
        else:
            try:
                runs.append(read_folder(source, from_logits))
            except UserError as error:
                damaged.append(str(source.path))
                warn(f"skipping a run: {error}")
    settings = disambiguated_settings([(run.setting, run.spec) for run in runs])
    for run, setting in zip(runs, settings, strict=True):
        run.setting = setting
    reruns = []
    for same in _groups_with_same_seeds(runs):
        _, *others = _remove_repeated_results(same)
        reruns += [run.path for run in others]
    copies = [run.path for run in runs if not (run.selections or run.steps)]
    runs = [run for run in runs if run.selections or run.steps]
    if reruns:
        count = counted(len(reruns), "rerun")
        warn(f"averaging {count} with other runs of the same seed: {some(reruns, 3)}")
    if copies:
        count = counted(len(copies), "copy of another run", plural="copies of other runs")
        warn(f"leaving out {count}: {some(copies, 3)}")
    if unfinished:
        warn(f"leaving out {counted(len(unfinished), 'unfinished run')}: {some(unfinished, 3)}")
    if not runs:
        advice = "let a run finish first" if unfinished else "check --input_dir"
        raise UserError(f"there is no finished run in {some(input_dirs)}; {advice}")
    left_out = {"unfinished": len(unfinished), "damaged": len(damaged), "copied": len(copies)}
    return FoundRuns(runs, left_out)


def _search(input_dirs: Iterable[str | os.PathLike[str]]) -> Iterator[RunFolder | Path]:
    """Yield the run folders, and then the runs files, each once however many links lead to it."""
    seen: set[str] = set()
    files: dict[str, Path] = {}
    for root in (Path(input_dir).expanduser() for input_dir in input_dirs):
        if is_runs_file(root.name) and not root.is_dir():
            files.setdefault(os.path.realpath(root), root)
            continue
        if not root.is_dir():
            raise UserError(f"--input_dir {root} is not a folder, nor a .runs.jsonl file")
        for path, folders, names in os.walk(root, followlinks=True, onerror=lambda e: warn(str(e))):
            if (real := os.path.realpath(path)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(path, name) for name in sorted(names) if is_runs_file(name)):
                files.setdefault(os.path.realpath(file), file)
            if not _MARKERS.isdisjoint(names):
                yield RunFolder(path)
    yield from files.values()


def _groups_with_same_seeds(runs: list[FinishedRun]) -> Iterator[list[FinishedRun]]:
    """Yield each group of runs that were asked to train the same model."""
    for row in by_row(runs).values():
        by_seed = group_by(row, lambda r: (r.trial, r.held_out, r.spec.hparams_seed, r.spec.seed))
        yield from (same for same in by_seed.values() if len(same) > 1)


def _remove_repeated_results(same: list[FinishedRun]) -> list[FinishedRun]:
    """Delete from each run the results that a fuller run has too, and return the original runs.

    A run repeats another if they agree wherever both have a result. It may add to it, as one with
    ``swad`` does. A copy is left with nothing, and a rerun with other results keeps them all.
    """
    same = sorted(same, key=_fullest_first)
    results, originals = {run: _plain_accuracies(run) for run in same}, []
    for index, run in enumerate(same):
        twins = [earlier for earlier in same[:index] if _agree(results[run], results[earlier])]
        for twin in twins:
            run.steps, run.curves = [], {}
            for name in run.selections.keys() & twin.selections.keys():
                twin.selections[name] = run.selections.pop(name) | twin.selections[name]
        if not twins:
            originals.append(run)
    return originals


def _agree(first: dict[object, object], second: dict[object, object]) -> bool:
    """Return whether two runs' results are equal wherever both have one."""
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _fullest_first(run: FinishedRun) -> tuple[object, ...]:
    """Return a sort key that puts the run with the most results first, in any order of input.

    A run's folder comes before a line that was saved from it in a runs file.
    """
    is_saved = not Path(run.path).is_dir()
    return -len(run.steps), not run.has_every_checkpoint, is_saved, -len(run.selections), run.path


def _plain_accuracies(run: FinishedRun) -> dict[object, object]:
    """Return the run's plain accuracies, which every release stored, by selection and by step."""
    found: dict[object, object] = {}
    for name, accuracies in run.selections.items():
        found[name] = [accuracies.get(metric) for metric in ("val", "id", "ood")]
    for index, step in enumerate(run.steps):
        found[step] = [run.curves[split][index].tobytes() for split in ("in", "out")]
    return found
