"""A sweep's per-run figures in one small file, from which its tables can be made anywhere."""

import json
from collections.abc import Iterable
from pathlib import Path

from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.spec.resolve import parse_overrides
from dgproto_algo.store.folder import FORMAT, Record, RunFolder
from dgproto_algo.store.record import RunRecord

SUFFIX = ".runs.jsonl"

_PLACES = ("data_dir", "output_dir", "cache_dir", "plugin")
_LEFT_OUT = ("_by_domain", "val_by_class")
_KEPT = (
    *("fingerprint", "weights_digest", "domains", "differences"),
    *("real_noise_rate", "cleaning", "seconds", "device", "declared", "plugins"),
    *("revisions", "code", "caveats"),
)


def has_suffix(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(SUFFIX)


def portable(folder: RunFolder) -> Record:
    """Return what tables need of a run's summary, with no path in it."""
    summary = RunRecord.read(folder).with_all_figures().summary
    record = {"format": FORMAT, "name": folder.path.resolve().name} | _settings(summary)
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
    args["hparams"] = _without_folders(parse_overrides(args.get("hparams")))
    given = {name: _without_folders(run[name]) for name in ("hparams", "overrides") if name in run}
    return {"args": args} | given | {name: run[name] for name in ("weights_digest", "code")}


def _without_folders(hparams: Hparams) -> Hparams:
    files = [name for name in ("weights", "noise_matrix") if isinstance(hparams.get(name), str)]
    return hparams | {name: Path(hparams[name]).name for name in files}


def figures_text(paths: Iterable[str]) -> str:
    """Return one line for each of these run folders."""
    folders = list(map(RunFolder, paths))
    for folder in folders:
        if not folder.summary.exists():
            raise UserError(f"only our runner's folders can be saved as figures, not {folder.path}")
    return "".join(json.dumps(portable(folder), separators=(",", ":")) + "\n" for folder in folders)
