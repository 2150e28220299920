"""Where each job of a sweep stands, read from its folder."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from dgproto_algo.errors import UserError
from dgproto_algo.store.folder import RunFolder, read_json, read_lines
from dgproto_algo.text import duration_text
from sweeps.plan import Job

STATES = ("done", "running", "queued", "cut off", "failed", "not started")


@dataclass(frozen=True)
class JobStatus:
    """A job's state, its steps and seconds so far, and the cause if it failed."""

    job: Job
    state: str
    steps: int = 0
    seconds: float = 0.0
    cause: str = ""

    @property
    def share_left(self) -> float:
        return 0 if self.state == "done" else 1 - self.steps / max(self.job.spec.steps, 1)


def timing_file(folder: RunFolder) -> Path:
    """It has the ``seconds`` of a job that ran in one sitting, from its start to its end."""
    return folder.path / "timing.json"


def job_status(job: Job, queued: Collection[str] = ()) -> JobStatus:
    folder = job.folder
    progress = 0, 0.0
    with contextlib.suppress(UserError, LookupError):
        last = read_lines(folder.curve)[0][-1]
        progress = last["step"] + 1, last["seconds"]
    if folder.done.exists():
        with contextlib.suppress(UserError, LookupError):
            progress = progress[0], read_json(timing_file(folder))["seconds"]
        return JobStatus(job, "done", *progress)
    if folder.is_locked():
        return JobStatus(job, "running", *progress)
    if job.name in queued:
        return JobStatus(job, "queued", *progress)
    if folder.failure.exists():
        return JobStatus(job, "failed", cause=folder.failure.read_text("utf-8").strip())
    return JobStatus(job, "cut off" if folder.settings.exists() else "not started", *progress)


def seconds_left(statuses: Sequence[JobStatus]) -> float | None:
    """Estimate the work left for one worker, from jobs of the same kind or else from all.

    Only a finished job tells what it takes to start and to score the tests, so those come first.
    """
    finished, running = defaultdict(list), defaultdict(list)
    for status in statuses:
        if status.state == "done" and status.seconds:
            finished[status.job.kind].append(status.seconds)
        elif status.steps > 1:
            running[status.job.kind].append(status.seconds / (1 - status.share_left))
    # The median, since the first jobs also fill the caches.
    if not (whole := {kind: median(times) for kind, times in (running | finished).items()}):
        return None
    usual, waiting = fmean(whole.values()), (s for s in statuses if s.state != "failed")
    return sum(status.share_left * whole.get(status.job.kind, usual) for status in waiting)


def status_text(statuses: Sequence[JobStatus], workers: int) -> str:
    """The time left is for the jobs that run now or, if none does, for so many ``workers``."""
    lines = []
    for status in statuses:
        if status.state == "failed":
            lines.append(f"failed   {status.job.name}: {status.cause}")
        elif status.state in ("running", "cut off"):
            progress = f"{status.steps} of {status.job.spec.steps} steps"
            lines.append(f"{status.state}  {status.job.name}: {progress}")
    counts = Counter(status.state for status in statuses)
    shown = [state for state in STATES if counts[state] or state in ("done", "running", "failed")]
    lines.append(
        f"{len(statuses)} jobs: {', '.join(f'{counts[state]} {state}' for state in shown)}"
    )
    if counts["done"] + counts["failed"] < len(statuses):
        left, workers = seconds_left(statuses), counts["running"] or workers
        lines.append(
            "Time left: unknown until a job has reached a checkpoint"
            if left is None
            else f"Time left: about {duration_text(left / workers)}, {workers} at a time"
        )
    return "\n".join(lines)
