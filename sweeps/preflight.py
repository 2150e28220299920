"""Check a sweep before its first job starts: its disk space, its data and its weights."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dgproto_algo.caveats import recording_caveats
from dgproto_algo.errors import DifferentRunError, UserError, some, warn
from dgproto_algo.machine import bytes_text, free_bytes
from dgproto_algo.spec import identity
from dgproto_algo.spec.catalog import DATASETS
from dgproto_algo.spec.code import ignoring_state
from dgproto_algo.store.folder import DamagedError
from dgproto_algo.text import counted
from dgproto_algo.workflows.resolve import algorithm_of
from sweeps.plan import Job

# One copy of the weights, with ProtoCollab's additions. Any other backbone counts as a ResNet-50.
_WEIGHT_BYTES = {"resnet18": 46e6, "resnet34": 87e6, "mnist_cnn": 2e6, "digits_cnn": 1.6e6}
_RESNET50_BYTES = 100e6
_BYTES_WITHOUT_BACKBONE = 5e6
_OTHER_FILES_BYTES = 0.5e6
_LARGE_PHOTO_SIDE = 4000  # pixels along the longer side
_NETWORK_KEYS = ("backbone", "pretrained", "weights", "weights_part", "freeze_until")


def run_bytes(job: Job) -> float:
    """Return the estimated bytes of the job's folder once finished, mostly its saved weights."""
    hparams = job.spec.hparams
    copies = 0 if job.spec.skip_model_save else 2 + hparams["swad"] + hparams["eoa"]
    return copies * _weights_bytes(job) + _OTHER_FILES_BYTES


def save_bytes(job: Job) -> float:
    """Return the estimated bytes of an unfinished job's two saves for resuming, at their peak."""
    hparams = job.spec.hparams
    copies = 4 + 6 * hparams["swad"] + 3 * hparams["eoa"] + hparams["clean_labels"]
    return 2 * copies * _weights_bytes(job)


def _weights_bytes(job: Job) -> float:
    """Return the estimated bytes of one stored copy of the job's weights."""
    hparams = job.spec.hparams
    networks = 2 if job.spec.algorithm == "MIRO" else 1
    size = _WEIGHT_BYTES.get(hparams["backbone"].partition(".")[0], _RESNET50_BYTES)
    if hparams["freeze_until"] == "all" and hparams["pretrained"] and not hparams["weights"]:
        size = min(size, _BYTES_WITHOUT_BACKBONE)  # frozen weights from the hub are not stored
    return networks * size


def image_bytes(jobs: Sequence[Job]) -> float:
    """Return the estimated bytes of the benchmarks' image caches that these jobs share.

    A dataset has a cache of resized images, and with augmentation one that crops are cut from.
    """
    from dgproto_algo.data.augment import source_side

    caches = {}
    for spec in (job.spec for job in jobs):
        info, side = DATASETS[spec.dataset], spec.hparams["image_size"]
        if spec.no_cache or not info.sizes:
            continue
        caches[spec.dataset, "resized", side] = sum(info.sizes) * 3 * side**2
        if spec.hparams["data_augmentation"] and not info.small:
            side = source_side(side, np.array(info.image_side or _LARGE_PHOTO_SIDE))
            caches[spec.dataset, "for crops", side] = sum(info.sizes) * 3 * side**2
    return sum(caches.values())


def check_disk(jobs: Sequence[Job], output_dir: Path) -> None:
    """Raise ``UserError`` if the jobs' estimated size exceeds the free space in ``output_dir``."""
    needed, free = sum(map(run_bytes, jobs)), free_bytes(output_dir)
    if needed > free:
        raise UserError(
            f"the runs need about {bytes_text(needed)} but {output_dir} has {bytes_text(free)} "
            "free; make room, or pass --skip_model_save to keep only the results"
        )


@recording_caveats()  # so that a warning that many jobs share is printed once
def check_jobs(jobs: Sequence[Job]) -> None:
    """Set up each job on the CPU without training, and raise the first ``UserError`` of any.

    This loads each dataset and builds each network once, which also fills the caches of images
    and weights before any GPU waits for them. Warns of finished jobs of other code revisions.
    """
    import torch

    from dgproto_algo.data.dataset import DomainData
    from dgproto_algo.data.splits import Splits
    from dgproto_algo.training.preparation import Run, load_data

    cpu = torch.device("cpu")
    loaded: dict[object, DomainData] = {}
    splits: dict[object, Splits] = {}
    built = set()
    outdated: dict[str, list[str]] = defaultdict(list)
    for job in jobs:
        try:
            spec, hparams, info = job.spec, job.spec.hparams, DATASETS[job.spec.dataset]
            decoding = hparams["image_size"], hparams["pixel_range"], spec.source_flags()
            data_key = spec.dataset, repr(decoding), info.generated and spec.trial_seed
            split_key = data_key, repr(identity.settings_of(spec, identity.EXAMPLES))
            if data_key not in loaded:
                loaded[data_key] = load_data(spec)
            if info.domains and len(info.domains) != len(loaded[data_key].domains):
                raise UserError(
                    f"a sweep needs all {len(info.domains)} domains of {spec.dataset}, but the "
                    f"data has {len(loaded[data_key].domains)}; check --data_dir"
                )
            algorithm = algorithm_of(spec)
            run = Run.set_up(spec, algorithm, cpu, loaded[data_key], splits.get(split_key))
            splits[split_key] = run.splits
            if record := run.finished(algorithm):
                outdated[run.other_revisions(record)].append(job.name)
                continue
            run.check_batch_fits()
            cache_key = spec.dataset, repr(decoding), hparams["data_augmentation"]
            network_key = spec.algorithm, cache_key, *map(hparams.get, _NETWORK_KEYS)
            if network_key not in built:
                with ignoring_state(spec.parts(algorithm).values()):
                    run.feed(run.build(algorithm, cpu)[1])  # which fills the crops' cache
                built.add(network_key)
        except UserError as error:
            advice = "; or replace it with --redo" if isinstance(error, DifferentRunError) else ""
            if isinstance(error, DamagedError) and job.folder.done.exists():
                advice = f"; copy it again, or train anew with --redo {job.name}"
            raise UserError(f"{job.name}: {error}{advice}") from error
    for revisions, names in outdated.items():
        if revisions:
            warn(
                f"{counted(len(names), 'finished job')} ran with other code: {revisions}. Tables "
                f"keep old and new runs apart; to retrain, launch with --redo: {some(names, 3)}"
            )
