"""Where each job of a sweep stands, read from its folder."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from dgproto_algo.errors import UserError
from dgproto_algo.store.folder import read_lines
from dgproto_algo.text import duration_text
from sweeps.plan import Job

STATES = ("done", "running", "queued", "cut off", "failed", "not started")


@dataclass(frozen=True)
class JobStatus:
    """A job's state, the steps and seconds at its last checkpoint, and the cause if it failed."""

    job: Job
    state: str
    steps: int = 0
    seconds: float = 0.0
    cause: str = ""

    @property
    def steps_left(self) -> int:
        return 0 if self.state == "done" else (self.job.spec.steps or 0) - self.steps


def job_status(job: Job, queued: Collection[str] = ()) -> JobStatus:
    folder = job.folder
    progress = 0, 0.0
    with contextlib.suppress(UserError, LookupError):
        last = read_lines(folder.curve)[0][-1]
        progress = last["step"] + 1, last["seconds"]
    if folder.done.exists():
        return JobStatus(job, "done", *progress)
    if folder.is_locked():
        return JobStatus(job, "running", *progress)
    if job.name in queued:
        return JobStatus(job, "queued", *progress)
    if folder.failure.exists():
        return JobStatus(job, "failed", cause=folder.failure.read_text("utf-8").strip())
    return JobStatus(job, "cut off" if folder.settings.exists() else "not started", *progress)


def seconds_left(statuses: Sequence[JobStatus]) -> float | None:
    """Estimate the work left for one worker, from the pace of like jobs or else of all."""

    def kind(status: JobStatus) -> tuple[object, ...]:
        return (
            status.job.spec.algorithm,
            status.job.spec.dataset,
            status.job.spec.hparams["backbone"],
        )

    paces = defaultdict(list)
    for status in statuses:
        if status.steps > 1:
            paces[kind(status)].append(status.seconds / status.steps)
    if not paces:
        return None
    general = [fmean(pace) for pace in paces.values()]
    waiting = [status for status in statuses if status.state != "failed"]
    return sum(status.steps_left * fmean(paces.get(kind(status), general)) for status in waiting)


def status_text(statuses: Sequence[JobStatus]) -> str:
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
        left, workers = seconds_left(statuses), max(counts["running"], 1)
        lines.append(
            "Time left: unknown until a job has reached a checkpoint"
            if left is None
            else f"Time left: about {duration_text(left / workers)} of steps, {workers} at a time"
        )
    return "\n".join(lines)
