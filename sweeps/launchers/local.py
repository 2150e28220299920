"""A pool of processes on this machine: several to each visible GPU, or one to each core."""

import os
import queue
import re
import shutil
import subprocess
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from dgproto_algo.errors import UserError
from dgproto_algo.machine import memory_bytes, usable_cores
from sweeps.launchers import Options
from sweeps.task import Task

_MEMORY_PER_CPU_JOB = 4 * 2**30  # a ResNet-50 at the paper's batch


def visible_gpus() -> list[str]:
    """Return the GPUs as a child's ``CUDA_VISIBLE_DEVICES`` must name them."""
    import torch

    count, chosen = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return _mig_devices() or [str(index) for index in range(count)]
    names = [name.strip() for name in chosen.split(",")]
    # A process sees only one MIG device, so PyTorch counts one however many are named.
    return [name for name in names if name.startswith("MIG-")] or names[:count]


def _mig_devices() -> list[str]:
    """If any GPU is split, return every MIG device and every whole GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    cards = [re.findall(r"UUID: ([^)\s]+)", card) for card in listed.stdout.split("\nGPU ")]
    is_split = any(len(names) > 1 for names in cards)
    return [name for names in cards for name in names[1:] or names] if is_split else []


def _has_apple_gpu() -> bool:
    import torch

    return torch.backends.mps.is_available()


def check_device(device: str) -> None:
    """Refuse, before any data is read, a sweep that would miss this machine's GPU."""
    if device in ("auto", "cuda"):
        from dgproto_algo.training.devices import refuse_unusable_gpu

        refuse_unusable_gpu()


def slots(options: Options) -> list[dict[str, str]]:
    """Return the environment of each job that runs at one time."""
    gpus = visible_gpus() if options.device in ("auto", "cuda") else []
    if gpus:
        count = options.jobs or len(gpus) * options.jobs_per_gpu
        return [{"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} for index in range(count)]
    if options.device == "cuda":
        raise UserError("--device cuda: PyTorch sees no GPU")
    if options.device == "mps" or (options.device == "auto" and _has_apple_gpu()):
        return [{}] * (options.jobs or options.jobs_per_gpu)
    fitting = min(usable_cores() // options.cpus_per_job, memory_bytes() // _MEMORY_PER_CPU_JOB)
    return [{}] * (options.jobs or max(fitting, 1))


def run(tasks: Sequence[Task], options: Options) -> Generator[Task, None, None]:
    free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    for slot in slots(options):
        free.put(slot)

    def work(task: Task) -> Task:
        slot = free.get()
        try:
            task.run(slot)
        finally:
            free.put(slot)
        return task

    with ThreadPoolExecutor(free.qsize()) as threads:
        try:
            for future in as_completed([threads.submit(work, task) for task in tasks]):
                yield future.result()
        finally:
            for task in tasks:
                task.stop()
