"""The revisions and the caveats of a run, whichever release wrote it.

A revision is an integer on an algorithm, a noise type or a callback, raised whenever a
change moves its results. A run lists those that it used: more than one if it resumed across such
a change.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dgproto_algo import caveats
from dgproto_algo.caveats import Caveat
from dgproto_algo.errors import UserError
from dgproto_algo.spec.catalog import DATASETS
from dgproto_algo.spec.resolve import asks_for_noise
from dgproto_algo.store.folder import Record

Revisions = dict[str, list[int]]

_RELEASED_BACKBONE_LOSSES = ("lambda_align", "miro_lambda", "mmd_gamma", "sag_w_adv")


def revisions_of(record: Mapping[str, Any]) -> Revisions:
    """Return the revisions of a summary or a ``run.json``. One without any is at revision 1."""
    hparams = record.get("hparams", {})
    used = {"algorithm": True, "noise": asks_for_noise(hparams)}
    used["judge"] = hparams.get("clean_labels", False)
    used["crop"] = "fingerprint" in record and _augments(record)
    recorded = record.get("revisions", {})
    return {part: [1] for part in used if used[part]} | {
        part: sorted(map(int, numbers)) for part, numbers in recorded.items()
    }


def _augments(record: Mapping[str, Any]) -> bool:
    dataset = record["args"]["dataset"]
    generated = dataset in DATASETS and DATASETS[dataset].generated
    small = record.get("declared", {}).get("defaults", {}).get("image_size") == 28
    return record["hparams"].get("data_augmentation") and not (generated or small)


def merged_revisions(several: Iterable[Revisions]) -> Revisions:
    merged: Revisions = {}
    for revisions in several:
        for part, numbers in revisions.items():
            merged[part] = sorted({*merged.get(part, ()), *numbers})
    return merged


def revision_text(numbers: list[int]) -> str:
    return "+".join(map(str, numbers)) + " mixed" * (len(numbers) > 1)


@contextlib.contextmanager
def needing_plugins(run: Mapping[str, Any]) -> Iterator[None]:
    """Where a run's name is unknown, ask for its plugins. A file never decides what is imported."""
    try:
        yield
    except UserError as error:
        added = run["args"].get("dgproto", run)
        if not (plugins := run["args"].get("plugin") or added.get("plugins")):
            raise
        raise UserError(
            f"{str(error).partition(';')[0]}; the run was made with {', '.join(plugins)}, "
            "so pass that code with --plugin"
        ) from error


def caveats_of(summary: Mapping[str, Any]) -> list[Caveat]:
    if "caveats" in summary:
        return caveats.from_records(summary["caveats"])
    return list(_inferred(summary))


def cache_caveats(args: Record, hparams: Record) -> list[Caveat]:
    """The release without caveats shared a generated dataset's cached features between trials."""
    generated = args["dataset"] in DATASETS and DATASETS[args["dataset"]].generated
    at_risk = generated and hparams.get("freeze_until") and not args.get("no_cache")
    return [caveats.SHARED_FEATURES] if at_risk else []


def _inferred(summary: Mapping[str, Any]) -> Iterator[Caveat]:
    """Yield what the summary of a release without caveats shows of them."""
    args, hparams, selections = summary["args"], summary.get("hparams", {}), summary["selections"]
    if summary.get("differences"):
        yield caveats.incomplete(args["dataset"], summary["differences"])
    if summary.get("skipped_files"):
        yield caveats.skipped(len(summary["skipped_files"]))
    if selections.get("swad", {}).get("converged") is False:
        yield caveats.NO_VALLEY
    too_short = "eoa" in selections and hparams.get("eoa_start", 0) >= args["steps"]
    if too_short or selections.get("eoa", {}).get("started") is False:
        yield caveats.NO_AVERAGE
    if "cleaning" in summary and not any(r["flagged"] for r in summary["cleaning"]["rounds"]):
        yield Caveat("cleaning flagged no label")
    if hparams.get("freeze_until") == "all":
        yield from (caveats.idle_loss(key) for key in _RELEASED_BACKBONE_LOSSES if hparams.get(key))
    yield from cache_caveats(args, hparams)
    if hparams.get("noise_rate") and "changed_labels" in summary:
        real = summary["changed_labels"] / _corruptible(summary)
        yield from filter(None, [caveats.noise_far_from(hparams["noise_rate"], real)])


def _corruptible(summary: Mapping[str, Any]) -> int:
    """Count the images among which ``changed_labels`` were found."""
    args, count = summary["args"], 0
    for env, size in enumerate(summary["sizes"]):
        if env not in args["test_envs"]:
            out = int(size * args["holdout_fraction"])
            count += size - out + out // 2 * summary["hparams"]["noisy_val"]
    return count
