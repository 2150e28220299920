"""The time and the disk that jobs will take, from a miniature of one job of each kind."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from dgproto_algo.backbones import starts_pretrained
from dgproto_algo.errors import UserError
from dgproto_algo.progress import progress_bar
from dgproto_algo.reporting.selection import grouped
from dgproto_algo.spec.catalog import DATASETS
from dgproto_algo.spec.plugins import load_plugins
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.store.folder import RunFolder
from sweeps import preflight, worker
from sweeps.launchers import Options, local
from sweeps.plan import Job
from sweeps.probe import Cost, measure
from sweeps.status import job_status
from sweeps.task import Task

_FEATURES = (*preflight.NETWORK, "image_size", "map_size", "precision")


@dataclass(frozen=True)
class Estimate:
    """``seconds`` pass from the launch to the end, with so many ``workers``."""

    seconds: float
    workers: int
    run_bytes: float
    feature_bytes: float


class _TimedTask(Task):
    seconds = 0.0

    def run(self, environment: Mapping[str, str]) -> None:
        started = time.monotonic()
        super().run(environment)
        self.seconds = time.monotonic() - started


def estimate(jobs: Sequence[Job], options: Options) -> Estimate:
    """Time the jobs on this machine, and with as many beside each as the sweep would have.

    Raises:
        UserError: they cannot run here, as when the data is elsewhere.
    """
    local.check_device(options.device)
    slots = min(len(local.slots(options)), len(jobs)) if options.launcher == "local" else 1
    workers = slots if options.launcher == "local" else min(options.jobs or 1, len(jobs))
    kinds = grouped(jobs, lambda job: job.kind)
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.redirect_stdout(sys.stderr):  # this fills the caches of images and weights
            firsts = [same[0].moved(Path(scratch)) for same in kinds.values()]
            sizes = preflight.check_jobs(firsts, [])
        typical = [_typical(same, sizes[same[0].name]) for same in kinds.values()]
        probes = itertools.islice(itertools.cycle(typical), max(len(kinds), slots))
        specs = [job.moved(Path(scratch, str(index))).spec for index, job in enumerate(probes)]
        started = time.monotonic()
        worker.wait(worker.start(tuple, options.cpus_per_job, {}, os.devnull))
        loading = 2 * (time.monotonic() - started)  # of libraries: the launcher's, and its jobs'
        measured = _measured(specs, dataclasses.replace(options, jobs=slots))
    costs = dict(zip(kinds, measured, strict=False))
    feature_seconds = feature_bytes = 0.0
    for same in grouped(jobs, lambda job: _features_of(job.spec)).values():
        if lacking := {costs[job.kind] for job in same if costs[job.kind].feature_bytes}:
            feature_seconds += median(cost.feature_seconds for cost in lacking)
            feature_bytes += max(cost.feature_bytes for cost in lacking)
    ends = [loading + feature_seconds / workers] * workers
    for job in jobs:
        heapq.heapreplace(ends, ends[0] + costs[job.kind].seconds * job_status(job).share_left)
    return Estimate(max(ends), workers, sum(costs[job.kind].bytes for job in jobs), feature_bytes)


def _features_of(spec: RunSpec) -> str:
    """Random weights depend on the seed, and generated images on the trial."""
    seed = None if starts_pretrained(spec.hparams) or spec.hparams["weights"] else spec.seed
    trial = DATASETS[spec.dataset].generated and spec.trial_seed
    return repr([spec.dataset, seed, trial, *map(spec.hparams.get, _FEATURES)])


def _typical(jobs: Sequence[Job], sizes: Sequence[int]) -> Job:
    """Return the job whose batch, and then whose held-out domains, are nearest the mean size."""

    def held_out(job: Job) -> int:
        return sum(sizes[int(env)] for env in job.spec.test_envs or ())

    batch = fmean(job.spec.hparams["batch_size"] for job in jobs)
    images = fmean(map(held_out, jobs))
    return min(
        jobs,
        key=lambda job: (abs(job.spec.hparams["batch_size"] - batch), abs(held_out(job) - images)),
    )


def _measured(specs: Sequence[RunSpec], options: Options) -> list[Cost]:
    """Run each miniature as a job is run, and add what its process takes to start and to end."""
    tasks = [
        _TimedTask(
            functools.partial(_probe, spec),
            RunFolder(spec.output_dir),
            options.cpus_per_job,
            0,
        )
        for spec in specs
    ]
    with (
        contextlib.closing(local.run(tasks, options)) as ending,
        progress_bar(
            "Timing each kind of job", len(tasks), "job", silent=True, mininterval=0
        ) as bar,
    ):
        for task in ending:
            if not _report(task.folder).exists():
                cause = (
                    task.folder.failure.read_text("utf-8") if task.folder.failure.exists() else ""
                )
                raise UserError(f"{task.folder.path.name}: {cause.strip() or 'it ended early'}")
            bar.update()
    costs = []
    for task in tasks:
        within, seconds, *rest = json.loads(_report(task.folder).read_text())
        costs.append(Cost(seconds + task.seconds - within, *rest))
    return costs


def _report(folder: RunFolder) -> Path:
    return folder.path / "cost.json"


def _probe(spec: RunSpec) -> None:
    load_plugins(spec.plugin)
    started = time.monotonic()
    cost = dataclasses.astuple(measure(spec, time.monotonic))
    _report(RunFolder(spec.output_dir)).write_text(json.dumps([time.monotonic() - started, *cost]))
