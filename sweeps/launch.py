"""Launch a sweep: check its jobs, run the unfinished ones, and score its ensembles."""

import contextlib
import functools
import shlex
import signal
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from dgproto_algo.errors import DgprotoError, warn
from dgproto_algo.machine import bytes_text
from dgproto_algo.progress import progress_bar
from dgproto_algo.spec.rows import pairs_text
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.store.folder import RunFolder
from dgproto_algo.text import counted
from dgproto_algo.workflows.ensemble import score_ensemble
from dgproto_algo.workflows.train import train_spec
from sweeps import preflight, redo
from sweeps.job_list import JobList
from sweeps.launchers import Options, launcher_module, local
from sweeps.plan import Plan
from sweeps.status import is_scored, report, timing_file
from sweeps.task import Task


def job_listing(plan: Plan) -> str:
    """Return a line for each job: its name, and its hyper-parameters that are not defaults."""
    lines = (f"{job.name}  {pairs_text(tuple(job.changes.items()))}" for job in plan.jobs.values())
    return "\n".join(line.rstrip() for line in lines)


def dry_run_summary(plan: Plan, redo_patterns: Sequence[str] | None = None) -> str:
    """Return a text that counts the jobs by method, the jobs left to run, and the disk needed."""
    restarting = redo.jobs_to_restart(plan, redo_patterns)
    replacing = redo.jobs_to_replace(plan) | restarting
    jobs = redo.with_replacements(plan, replacing)
    todo = [job for job in jobs if job.name in restarting or not job.folder.done.exists()]
    methods = Counter(
        f"{job.spec.recipe} recipe" if job.spec.recipe else job.spec.algorithm for job in jobs
    )
    text = "".join(f"{method}: {counted(count, 'job')}\n" for method, count in methods.items())
    text += counted(len(jobs), "job")
    if plan.ensembles:
        text += f" and {counted(len(plan.ensembles), 'ensemble')} of them"
    text += f"; {len(todo)} to run"
    if replacing:
        text += f" ({len(replacing)} of them again)"
    if todo:
        saves = bytes_text(max(map(preflight.save_bytes, todo)))
        text += f", each with up to {saves} of saves until it ends"
        text += f", in about {bytes_text(sum(map(preflight.run_bytes, todo)))} of run folders"
    if cache := preflight.image_bytes(todo):
        text += f" and {bytes_text(cache)} of image cache"
    return text


def launch(
    plan: Plan,
    options: Options,
    redo_patterns: Sequence[str] | None = None,
    finished_elsewhere: Collection[str] = (),
) -> int:
    """Check and run the unfinished jobs, score ensembles, and print the status.

    Returns 1 if a job failed, or else 0. ``redo_patterns`` are the values of ``--redo``, and
    ``finished_elsewhere`` has the names of the runs in the files of ``--finished``.
    """
    launcher = launcher_module(options.launcher)
    restarting = redo.jobs_to_restart(plan, redo_patterns)
    replacing = redo.jobs_to_replace(plan) | restarting
    jobs = redo.with_replacements(plan, replacing)
    for name in replacing:
        redo.prepare_replacement(plan.jobs[name], restart=name in restarting)
    todo = [job for job in jobs if not job.folder.done.exists()]
    is_private_ray = options.launcher == "ray" and options.ray_address == "local"
    if todo and (launcher is local or is_private_ray):
        local.check_device(options.device)
    print(f"Checking {counted(len(jobs), 'job')}; {len(todo)} left to run", flush=True)
    preflight.check_jobs(jobs)
    preflight.check_disk(todo, options.output_dir)  # after check_jobs has filled the image caches
    if replacing:
        print(redo.replacement_notice(plan, replacing), flush=True)
    sweep = JobList.of(plan, options.output_dir, replacing)
    sweep.save(finished_elsewhere)
    redo.record_requests(plan, restarting, redo_patterns or ())
    for name in replacing:
        _swap_if_finished(plan, sweep, name)
    tasks = [
        Task(functools.partial(_train, job.spec), job.folder, options.cpus_per_job, options.retries)
        for job in todo
    ]
    ended = failed = 0
    if tasks:
        run = contextlib.closing(launcher.run(tasks, options))
        bar = progress_bar("Sweep", len(tasks), "job", mininterval=0, disable=options.no_wait)
        with _sigterm_as_interrupt(), run as tasks_ending, bar:
            for task in tasks_ending:
                ended += 1
                failed += not task.folder.done.exists()
                _swap_if_finished(plan, sweep, task.folder.path.name)
                bar.set_postfix(failed=failed, refresh=False)
                bar.update()
    is_cut_short = launcher is local and ended < len(tasks)
    if not is_cut_short:
        _score_ensembles(plan, sweep)
    print(report(sweep, options.jobs or 1))
    if is_cut_short:
        left = counted(len(tasks) - ended, "job")
        print(f"Stopped by --time_limit with {left} left; repeat the command to go on")
        if not ended and not any(task.is_stopped for task in tasks):
            warn("checking the jobs took so long that none could start; raise --time_limit")
    print(f"For the tables: dgproto collect --input_dir {shlex.quote(str(options.output_dir))}")
    return int(failed > 0)


def _score_ensembles(plan: Plan, sweep: JobList) -> None:
    """Score and save each ensemble that has no current result, if all its members are final."""
    for path, members in plan.ensembles.items():
        folders = [job.folder for job in members]
        is_replacing = any(sweep.jobs[job.name].is_replacement for job in members)
        is_ready = all(folder.done.exists() for folder in folders) and not is_replacing
        if is_ready and not is_scored(RunFolder(path), folders):
            score_ensemble(folders, RunFolder(path))


def _swap_if_finished(plan: Plan, sweep: JobList, name: str) -> None:
    """If the job's rerun has finished, move it into the old run's place and save the job list."""
    if sweep.jobs[name].is_replacement and redo.swap_in(plan, name):
        sweep.jobs[name].is_replacement = False
        sweep.save()


def _train(spec: RunSpec) -> None:
    """Check the GPU and train one job. Unless the run resumed, write its time to timing.json."""
    local.check_device(spec.device)  # the launcher cannot check a cluster's nodes
    folder = RunFolder(spec.output_dir)
    started = time.monotonic()
    is_fresh = not folder.settings.exists()
    train_spec(spec)
    if is_fresh:
        with contextlib.suppress(DgprotoError), folder.locked():  # the timing is optional
            folder.write_json(timing_file(folder), {"seconds": time.monotonic() - started})


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM raise ``KeyboardInterrupt`` in the enclosed code, so that jobs get to save.

    Does nothing outside the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
