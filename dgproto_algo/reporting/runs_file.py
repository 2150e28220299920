"""A sweep's results in one small file, from which its tables can be made anywhere."""

import json
from collections.abc import Iterable
from pathlib import Path

from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.reporting.reading import FinishedRun
from dgproto_algo.spec.resolve import parse_overrides
from dgproto_algo.store.folder import FORMAT, Record

_PLACES = ("data_dir", "output_dir", "cache_dir", "plugin")
_LEFT_OUT = ("_by_domain", "val_by_class")
_KEPT = (
    *("fingerprint", "weights_digest", "domains", "differences"),
    *("real_noise_rate", "cleaning", "seconds", "device", "declared", "plugins"),
    *("revisions", "code", "caveats"),
)


def is_runs_file(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(".runs.jsonl")


def runs_text(runs: Iterable[FinishedRun]) -> str:
    return "".join(json.dumps(_line(run), separators=(",", ":")) + "\n" for run in runs)


def _line(run: FinishedRun) -> Record:
    """Return what tables need of a run's summary, with no path in it."""
    if run.record is None:
        raise UserError(f"only our runner's runs can be saved in a runs file, not {run.path}")
    has_folder = Path(run.path).is_dir()
    summary = (run.record.with_all_figures() if has_folder else run.record).summary
    record = {"format": FORMAT, "name": Path(run.path).resolve().name} | _settings(summary)
    record |= {name: summary[name] for name in _KEPT if name in summary}
    record["selections"] = {
        name: {key: value for key, value in chosen.items() if not key.endswith(_LEFT_OUT)}
        for name, chosen in summary["selections"].items()
    }
    if "members" in summary:
        record["members"] = list(map(_settings, summary["members"]))
    return record


def _settings(run: Record) -> Record:
    args = {name: value for name, value in run["args"].items() if name not in _PLACES}
    if "manifest" in args:
        args["manifest"] = [Path(file).name for file in args["manifest"]]
    if args.get("fixes"):
        args["fixes"] = Path(args["fixes"]).name
    asked = args.get("hparams")  # text, except in a runs file
    args["hparams"] = _without_folders(asked if isinstance(asked, dict) else parse_overrides(asked))
    given = {name: _without_folders(run[name]) for name in ("hparams", "overrides")}
    return {"args": args} | given | {name: run[name] for name in ("weights_digest", "code")}


def _without_folders(hparams: Hparams) -> Hparams:
    files = [name for name in ("weights", "noise_matrix") if isinstance(hparams.get(name), str)]
    return hparams | {name: Path(hparams[name]).name for name in files}
