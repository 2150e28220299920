"""Score an ensemble of finished runs from their saved logits, and write it as a run of its own."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from dgproto_algo.caveats import as_records
from dgproto_algo.errors import UserError, some
from dgproto_algo.store.folder import Record, RunFolder, read_json
from dgproto_algo.store.metrics import figures_of, member_folders, stored_outputs
from dgproto_algo.store.migrate import caveats_of, merged_revisions, revisions_of

# Members with another trial seed or split would have trained on this one's test images.
_SHARED_ARGS = ("dataset", "test_envs", "trial_seed", "holdout_fraction", "uda_holdout_fraction")
_MEMBER_ARGS = (*_SHARED_ARGS, "algorithm", "seed", "steps", "checkpoint_freq")
_SHARED_HPARAMS = ("noise_type", "noise_rate", "noise_matrix", "noisy_val")
_COPIED = (
    *("fingerprint", "weights_digest", "classes", "domains", "sizes", "differences"),
    *("overrides", "declared", "plugins"),
)


def ensemble_name(algorithms: Sequence[str], selection: str) -> str:
    """``EoA`` is the paper's row: an ensemble of ERM's moving averages."""
    members = "+".join(sorted(set(algorithms)))
    if selection == "eoa":
        return "EoA" if members == "ERM" else f"EoA({members})"
    return f"Ensemble({members})"


def score_ensemble(
    members: Sequence[RunFolder], output: RunFolder, selection: str = "eoa"
) -> Record:
    """Sum the logits of each member's ``selection``, write ``output``, and return its summary.

    An earlier score of the same members is replaced: they may have been retrained since.
    """
    summary = ensemble_summary(members, output, selection)
    write_ensemble(output, summary)
    return summary


def write_ensemble(
    output: RunFolder, summary: Record, save: Callable[[], None] | None = None
) -> None:
    """``save`` writes any further files, once the folder is known to be this ensemble's."""
    with output.locked():
        if output.done.exists() or output.settings.exists() or output.records.exists():
            stored = read_json(output.summary) if output.summary.exists() else {}
            if not _same_ensemble(stored, summary) or _name(stored) != _name(summary):
                raise UserError(f"{output.path} holds a different run; choose another --output_dir")
        if save:
            save()
        output.write_json(output.summary, summary)
        output.mark_done()


def _name(summary: Record) -> str:
    return summary["args"]["algorithm"]


def members_retrained(folder: RunFolder, stored: Record) -> bool:
    """Say whether an ensemble's members, if they are still at hand, now give another result."""
    stored = stored | {"selections": stored.get("summed_logits", stored["selections"])}
    try:
        now = ensemble_summary(
            member_folders(folder, stored), folder, next(iter(stored["selections"]))
        )
    except UserError:
        return False
    ((name, then),) = stored["selections"].items()  # an earlier release's has fewer figures
    results = [
        ({key: s["selections"][name][key] for key in then}, s["fingerprint"], revisions_of(s))
        for s in (stored, now)
    ]
    return _same_ensemble(stored, now) and results[0] != results[1]


def _same_ensemble(stored: Record, summary: Record) -> bool:
    """Where the data lies does not count, nor does a key that one release lacked."""

    def same(old: Record, new: Record) -> bool:
        keys = (old["hparams"].keys() & new["hparams"].keys()) - {"weights"}
        return (
            old["run"] == new["run"]
            and all(old["args"][name] == new["args"][name] for name in _MEMBER_ARGS)
            and all(old["hparams"][key] == new["hparams"][key] for key in keys)
        )

    return (
        len(stored.get("members", ())) == len(summary["members"])
        and stored["selections"].keys() == summary["selections"].keys()
        and all(map(same, stored["members"], summary["members"]))
    )


def ensemble_summary(members: Sequence[RunFolder], output: RunFolder, selection: str) -> Record:
    if len(members) < 2:
        raise UserError("an ensemble takes at least two runs")
    summaries = [_member_summary(member, selection) for member in members]
    _check_members(members, summaries)
    first, outputs = summaries[0], stored_outputs(members, selection)
    algorithm = ensemble_name([s["args"]["algorithm"] for s in summaries], selection)
    caveats = {
        c.text: c for s in summaries for c in caveats_of(s) if c.selection in (None, selection)
    }
    return {name: first[name] for name in _COPIED if name in first} | {
        "revisions": merged_revisions(map(revisions_of, summaries)),
        "caveats": as_records(caveats.values()),
        "args": first["args"] | {"algorithm": algorithm, "output_dir": str(output.path)},
        "hparams": first["hparams"],
        "members": [
            {"run": os.path.relpath(member.path, output.path)}
            | {name: summary[name] for name in ("args", "hparams")}
            for member, summary in zip(members, summaries, strict=True)
        ],
        "selections": {selection: figures_of(outputs, first["domains"], first["classes"])},
    }


def _member_summary(member: RunFolder, selection: str) -> Record:
    if not (member.done.exists() and member.logits.exists()):
        raise UserError(f"{member.path} is not a finished run of `dgproto train`")
    summary = read_json(member.summary)
    if selection not in summary["selections"]:
        raise UserError(
            f"{member.path} has no {selection} model; train it with {selection}: true, or pass "
            f"--selection {' or '.join(summary['selections'])}"
        )
    return summary


def _check_members(members: Sequence[RunFolder], summaries: list[Record]) -> None:
    def shared(summary: Record) -> Record:
        return (
            {name: summary["args"][name] for name in _SHARED_ARGS}
            | {name: summary["hparams"].get(name) for name in _SHARED_HPARAMS}
            | {"data": summary["fingerprint"], "noise revision": revisions_of(summary).get("noise")}
        )

    seen: list[Any] = []
    for member, summary in zip(members, summaries, strict=True):
        if differing := [k for k, v in shared(summary).items() if v != shared(summaries[0])[k]]:
            raise UserError(
                f"{member.path} and {members[0].path} differ in {some(differing)}; members must "
                "share their data, splits and labels"
            )
        identity = [summary["args"][name] for name in ("algorithm", "seed", "steps")]
        # Keeping a further average does not make another model.
        training = {k: v for k, v in summary["hparams"].items() if k not in ("swad", "eoa")}
        if (identity := [*identity, training]) in seen:
            raise UserError(f"{member.path} repeats another member; give each its own --seed")
        seen.append(identity)
