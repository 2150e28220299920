"""What can be known of a sweep before its first job: its disk, its data and its weights."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dgproto_algo.caveats import caveat, recording_caveats
from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.machine import bytes_text, free_bytes
from dgproto_algo.spec.catalog import DATASETS
from dgproto_algo.spec.shared import NOISE_KEYS
from dgproto_algo.store.folder import read_json
from sweeps.plan import Job

# Bytes in a copy of the weights, ProtoCollab's additions included. Others count as ResNet-50.
_WEIGHTS = {"resnet18": 46e6, "resnet34": 87e6, "mnist_cnn": 2e6, "digits_cnn": 1.6e6}
_RESNET50 = 100e6
_OTHER_FILES = 0.5e6


def run_bytes(job: Job) -> float:
    """Estimate the size of a finished run."""
    hparams = job.hparams
    copies = 0 if job.spec.skip_model_save else 2 + hparams["swad"] + hparams["eoa"]
    networks = 2 if job.spec.algorithm == "MIRO" else 1
    size = _WEIGHTS.get(hparams["backbone"].partition(".")[0], _RESNET50)
    return copies * networks * size + _OTHER_FILES


def disk_text(jobs: Sequence[Job]) -> str:
    text = f"about {bytes_text(sum(map(run_bytes, jobs)))} of run folders"
    caches = {(DATASETS[str(job.spec.dataset)].sizes, job.hparams["image_size"]) for job in jobs}
    cache = sum(sum(sizes) * 3 * side**2 for sizes, side in caches if sizes)
    return f"{text} and {bytes_text(cache)} of image cache" if cache else text


def check_disk(jobs: Sequence[Job], output_dir: Path) -> None:
    needed, free = sum(map(run_bytes, jobs)), free_bytes(output_dir)
    if needed > free:
        raise UserError(
            f"the runs need about {bytes_text(needed)} but {output_dir} has {bytes_text(free)} "
            "free; --skip_model_save keeps only the results"
        )


@recording_caveats()  # so that a warning that many jobs share is printed once
def check_jobs(jobs: Sequence[Job]) -> None:
    """Refuse now whatever a job would refuse later.

    This loads each dataset and builds each network once, which also fills the caches of images
    and weights before any GPU waits for them.
    """
    import torch

    from dgproto_algo.data.dataset import DomainData
    from dgproto_algo.data.splits import Splits
    from dgproto_algo.training.precision import resolve_precision
    from dgproto_algo.training.preparation import Run

    cpu = torch.device("cpu")
    loaded: dict[object, DomainData] = {}
    splits: dict[object, Splits] = {}
    built = set()
    outdated: dict[str, list[str]] = defaultdict(list)
    for job in jobs:
        spec, hparams = job.spec, job.hparams
        info = DATASETS[str(spec.dataset)]
        decoding = hparams["image_size"], hparams["pixel_range"], spec.source_flags()
        source = spec.dataset, repr(decoding), info.generated and spec.trial_seed
        fractions = spec.holdout_fraction, spec.uda_holdout_fraction
        noise = [hparams[key] for key in NOISE_KEYS]
        cut = source, repr((spec.test_envs, spec.trial_seed, fractions, noise))
        with _naming(job):
            resolved = resolve_precision(hparams, cpu, job.folder)
            run = Run.prepare(spec, resolved, loaded.get(source), splits=splits.get(cut))
            loaded[source], splits[cut] = run.data, run.splits
            if info.domains and len(info.domains) != len(run.data.domains):
                raise UserError(f"a sweep needs all {len(info.domains)} domains of {spec.dataset}")
            if job.folder.settings.exists():
                run.refuse_another(read_json(job.folder.settings))
            if not job.folder.done.exists():
                run.check_batch_fits()
            elif job.folder.summary.exists():
                summary = read_json(job.folder.summary)
                outdated[run.other_revisions(summary)].append(job.name)
                if edited := run.edited_plugins(summary):
                    caveat(f"{edited} was edited after some jobs finished, which are not redone")
            keys = (
                "backbone",
                "pretrained",
                "weights",
                "weights_part",
                "freeze_until",
                "image_size",
            )
            network = spec.algorithm, *(hparams[key] for key in keys)
            if network not in built and not job.folder.done.exists():
                run.build(cpu, spec.hparams_and_factory()[1])
                built.add(network)
    for revisions, names in outdated.items():
        if revisions:
            warn(
                f"{len(names)} finished jobs are of {revisions}, and tables keep them apart from "
                f"new ones; delete their folders to retrain them: {some(names, 3)}"
            )


@contextlib.contextmanager
def _naming(job: Job) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{job.name}: {error}") from error
