"""Read one finished run, ours or DomainBed's, and keep what tables need."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dgproto_algo.caveats import Caveat, from_records
from dgproto_algo.errors import UserError, warn
from dgproto_algo.hparams.spec import integer
from dgproto_algo.spec.catalog import DATASETS
from dgproto_algo.spec.identity import Pairs, Setting, pinned_keys, setting_of
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.store import migrate
from dgproto_algo.store.folder import Record, RunFolder, check_format, read_json, read_lines
from dgproto_algo.store.record import RunRecord

OPTIMISER_KEYS = ("lr", "batch_size", "weight_decay")
_COUNT = integer(0)
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)


@dataclass(slots=True)
class FinishedRun:
    """One run, without the bulk of its records.

    Attributes:
        pinned: see :func:`pinned_keys`.
        optimiser: its learning rate, batch size and weight decay.
        in_acc, out_acc: ``[records, domains]``; NaN where a figure is missing or void.
        every_step: whether the records cover every checkpoint.
        selections: the summary's, for our runs.
        noisy_in_acc: like ``in_acc``, for a held-out pair scored against noisy labels.
        metrics: each selection's further figures, such as ``id_worst`` or ``id_by_class/cat``.
        tuned: its values of the keys that validation is to choose among.
    """

    path: str
    spec: RunSpec
    setting: Setting
    pinned: Pairs
    trial: int
    held_out: tuple[int, ...]
    hparams_seed: int
    optimiser: tuple[float | None, ...]
    steps: list[int]
    in_acc: NDArray[np.float64]
    out_acc: NDArray[np.float64]
    every_step: bool
    selections: dict[str, Record] = field(default_factory=dict)
    differences: tuple[str, ...] = ()
    seed: int | None = None
    caveats: list[Caveat] = field(default_factory=list)
    noisy_in_acc: NDArray[np.float64] | None = None
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    tuned: Pairs = ()

    @property
    def identity(self) -> object:
        """What the run was asked to do. A copy has the same, and so has a rerun."""
        asked = self.setting, self.pinned, self.trial, self.held_out, self.hparams_seed, self.seed
        return *asked, *self.selections


def read_folder(folder: RunFolder, from_logits: bool) -> FinishedRun:
    """Read a run that is done. Whatever is wrong with it raises a :class:`UserError`."""
    ours = folder.summary.exists() or folder.settings.exists()
    with _blaming(folder.summary if ours else folder.records):
        return _read_ours(folder, from_logits) if ours else _read_domainbeds(folder)


def read_figures(file: Path) -> list[FinishedRun]:
    lines, torn = read_lines(file)
    if torn:
        raise UserError(f"{file} is damaged: its last line is cut short")
    with _blaming(file):
        return [
            _ours(
                RunRecord(RunFolder(file / s["name"]), migrate.current(check_format(s, file))), []
            )
            for s in lines
        ]


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    """Report malformed content as damage to this file."""
    try:
        yield
    except UserError:
        raise
    except _MALFORMED as error:
        raise UserError(f"{file} is damaged ({error!r})") from error


def _read_ours(folder: RunFolder, from_logits: bool) -> FinishedRun:
    record = RunRecord(folder, migrate.current(read_json(folder.summary)))
    record = record.with_all_figures() if from_logits else record
    summary = record.summary
    records: list[Record] = []
    if "members" not in summary:
        try:
            records = _whole_attempt(folder, summary["selections"]["last"]["step"] + 1)
        except (UserError, KeyError, TypeError) as error:
            warn(f"skipping {folder.records} and using the summary alone: {error}")
    run = _ours(record, records)
    if record.members and record.members_retrained():
        _note(run, "the ensemble's members were retrained after it was scored; score it again")
    return run


def _note(run: FinishedRun, text: str, where: object = None) -> None:
    """Warn of what bears on a run's figures and shows only when it is read."""
    warn(f"{where or run.path}: {text}")
    run.caveats.append(Caveat(text))


def _ours(record: RunRecord, records: list[Record]) -> FinishedRun:
    folder, summary = record.folder, record.summary
    run = _finished(folder, record.spec, records, summary["domains"], record.members)
    run.every_step = record.spec.eval_all
    for name, chosen in summary["selections"].items():
        ood = chosen["ood_acc"]
        if not all(0 <= x <= 1 for x in (chosen["val_acc"], chosen["id_acc"] or 0, ood or 0)):
            raise UserError(f"{folder.summary} has an accuracy outside [0, 1] for {name}")
        run.selections[name] = {
            k: chosen.get(k) for k in ("val_acc", "id_acc", "ood_acc", "converged")
        }
        run.metrics[name] = {
            key.removesuffix("_acc"): value
            for key, value in chosen.items()
            if key.endswith(("_balanced_acc", "_worst_acc")) and value is not None
        }
        for key in ("id_by_class", "ood_by_class"):
            run.metrics[name] |= {f"{key}/{c}": value for c, value in chosen.get(key, {}).items()}
    run.differences = tuple(summary.get("differences", ()))
    run.caveats = record.caveats
    return run


def _read_domainbeds(folder: RunFolder) -> FinishedRun:
    records = _whole_attempt(folder, None)
    first = records[0]
    count = next(env for env in itertools.count() if f"env{env}_out_acc" not in first)
    if not count or any(not 0 <= env < count for env in first["args"]["test_envs"]):
        raise UserError(f"{folder.records} has no accuracy for its held-out domain")
    info = DATASETS.get(first["args"]["dataset"])
    known = info.domains if info and len(info.domains) == count else ()
    domains = known or tuple(f"env{env}" for env in range(count))
    settings = migrate.of_domainbed(first, steps=records[-1]["step"] + 1)
    run = _finished(folder, RunSpec.from_json(settings), records, domains)
    run.caveats = from_records(settings.get("caveats", ()))
    if np.isnan(run.out_acc).any():
        _note(run, "steps with NaN or missing figures could not be selected", folder.records)
    return run


def _whole_attempt(folder: RunFolder, steps: int | None) -> list[Record]:
    """Return the last complete attempt's records: a rerun of DomainBed appends to the old ones."""
    records, torn = read_lines(folder.records)
    attempts: list[list[Record]] = []
    taken: set[int] = set()
    for record in records:
        record["step"] = _COUNT.check(f"the step in {folder.records}", record["step"])
        if not attempts or record["step"] in taken or record["args"] != attempts[-1][0]["args"]:
            attempts.append([])
            taken = set()
        attempts[-1].append(record)
        taken.add(record["step"])
    furthest = max((record["step"] for record in records), default=0)
    for attempt in reversed(attempts):
        attempt.sort(key=lambda record: record["step"])
        # Without --steps only `done` vouches for the end, and it does not vouch for a torn file.
        budget = steps or attempt[0]["args"].get("steps")
        if attempt[-1]["step"] + 1 == (budget or (None if torn else furthest + 1)):
            if torn:
                warn(f"{folder.records} ends in a torn line, after its last step")
            if len(attempts) > 1:
                warn(f"{folder.records} holds {len(attempts)} attempts; using the last whole one")
            return attempt
    raise UserError(f"{folder.records} is damaged: it stops before the run's last step")


def _finished(
    folder: RunFolder,
    spec: RunSpec,
    records: list[Record],
    domains: Sequence[str],
    members: Sequence[RunSpec] = (),
) -> FinishedRun:
    keys = [f"env{env}_{part}_acc" for part in ("in", "out") for env in range(len(domains))]
    table = np.array([[r.get(key) for key in keys] for r in records], dtype=float)
    table = table.reshape(len(records), len(keys))
    if ((table < 0) | (table > 1)).any():
        raise UserError(f"{folder.records} has an accuracy outside [0, 1]")
    # A diverged model still predicts some class, and so has an accuracy.
    losses = {key for record in records[:1] + records[-1:] for key in record if "loss" in key}
    table[[not math.isfinite(sum(r.get(key) or 0 for key in losses)) for r in records]] = np.nan
    held_out = tuple(sorted(map(int, spec.test_envs or ())))
    return FinishedRun(
        path=str(folder.path),
        spec=spec,
        setting=setting_of(spec, domains, members),
        pinned=pinned_keys(spec),
        trial=int(spec.trial_seed),
        held_out=held_out,
        hparams_seed=int(spec.hparams_seed),
        optimiser=tuple(spec.hparams.get(name) for name in OPTIMISER_KEYS),
        steps=[record["step"] for record in records],
        in_acc=table[:, : len(domains)],
        out_acc=table[:, len(domains) :],
        every_step=True,
        seed=spec.seed,
        noisy_in_acc=_noisy_table(records, held_out, len(domains)),
    )


def _noisy_table(
    records: list[Record], held_out: tuple[int, ...], count: int
) -> NDArray[np.float64] | None:
    keys = [f"env{env}_noisy_in_acc" for env in range(count)]
    if len(held_out) != 2 or not records or not all(keys[held_out[0]] in r for r in records):
        return None
    return np.array([[record.get(key) for key in keys] for record in records], dtype=float)
