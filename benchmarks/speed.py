"""Our runner side by side with DomainBed: ``python -m benchmarks.speed --data_dir DIR``.

The other side is the checkout in ``DOMAINBED_DIR`` or, without one, ``benchmarks/plain.py``. Both
get the same images, weights, batch, steps and checkpoints, and take turns.
"""

import argparse
import json
import multiprocessing
import os
import platform
import shutil
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import timm
import torch
from torchvision.models import get_model_weights

from benchmarks import parts, plain, processes
from dgproto_algo.cli.options import add_flags
from dgproto_algo.data.sources.layout import read_layout
from dgproto_algo.machine import usable_cores
from dgproto_algo.spec.flags import SPEED_SWITCHES

# PACS's 9,991 images go with a checkpoint every 100 steps; fewer go with that many fewer steps.
IMAGES_PER_STEP = 100
# Of the whole of PACS with art_painting held out: the images, and those that we score.
FULL = {"steps": 5001, "checkpoints": 51, "images": 9991, "validation": 793, "final": 3635}

Samples = dict[str, list[float]]


def link_subset(data_dir: str, count: int, target: Path) -> int:
    layout = read_layout("PACS", data_dir)
    chosen = np.unique(np.linspace(0, len(layout.paths) - 1, count).round().astype(int))
    for path in (layout.paths[index] for index in chosen):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (target / path).symlink_to((layout.base / path).resolve())
    return len(chosen)


def lend_weights(setup: parts.Setup) -> None:
    """Put our backbone's weights where torchvision, and so the other side, looks for its own."""
    url = get_model_weights(setup.architecture)["IMAGENET1K_V1"].url
    (folder := setup.work / "torch" / "hub" / "checkpoints").mkdir(parents=True)
    weights = timm.create_model(setup.backbone, pretrained=True).state_dict()
    torch.save(weights, folder / url.rpartition("/")[2])
    os.environ["TORCH_HOME"] = str(setup.work / "torch")


def time_parts(setup: parts.Setup, rounds: int) -> tuple[Samples, float]:
    spawn = multiprocessing.get_context("spawn")
    samples: Samples = defaultdict(list)
    calls = 20 if setup.device == "cuda" else 1
    with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as ours:
        theirs.submit(parts.prepare_theirs, setup).result()
        operations = ours.submit(parts.prepare_ours, setup).result()
        jobs = [("their", theirs, job) for job in ("data", "evaluation", "step")]
        jobs += [
            ("our", ours, job) for job in ("ProtoCollab", "ERM", "matrix", "data", "evaluation")
        ]
        for turn in range(rounds + 1):  # the first warms up
            for side, pool, job in jobs[:: -1 if turn % 2 else 1]:
                taken = pool.submit(parts.seconds, job, calls).result()
                samples[f"{side} {job}"] += [taken] * (turn > 0)
    return samples, operations


def time_runs(
    setup: parts.Setup, steps: int, every: int, repeats: int, breakdown: bool = True
) -> tuple[Samples, Samples]:
    common = ["--data_dir", setup.work / "data", "--steps", steps, "--checkpoint_freq", every]
    folder = ["--dataset", "PACS", "--output_dir", setup.work / "run"]
    theirs = [plain.__file__, setup.architecture, *common]
    if setup.checkout is not None:
        hparams = json.dumps(setup.their_hparams)
        theirs = ["-m", "domainbed.scripts.train", *common, *folder, "--hparams", hparams]
    ours = ["-m", "dgproto_algo", "train", "--algorithm", "ProtoCollab", *common, *folder]
    ours += ["--hparams", setup.our_hparams, "--cache_dir", setup.work / "cache"]
    ours += [f"--{name}" for name in setup.switches]
    commands = {"cold": ours, "theirs": theirs, "warm": ours, "all splits": [*ours, "--eval_all"]}
    if not breakdown:
        commands = {"theirs": theirs, "warm": ours}  # time_parts has filled the cache
    seconds, memory = defaultdict(list), defaultdict(list)
    for _ in range(repeats):
        if breakdown:
            shutil.rmtree(setup.work / "cache", ignore_errors=True)
        for name, words in commands.items():
            shutil.rmtree(setup.work / "run", ignore_errors=True)
            place = (setup.checkout, {"DGPROTO_NO_HOOK": "1"}) if name == "theirs" else ()
            taken, peak = processes.measure(words, *place)
            seconds[name].append(taken)
            memory[name].append(peak)
    return seconds, memory


def row(what: str, theirs: float, ours: float, unit: str = "s") -> str:
    return f"| {what} | {theirs:.3g} {unit} | {ours:.3g} {unit} | {theirs / ours:.2f}× |"


def report_parts(samples: Samples, operations: float, setup: parts.Setup) -> None:
    t = {name: median(values) for name, values in samples.items()}
    step = t["our ProtoCollab"]
    print(row("Step: their ERM, our ProtoCollab with its data path", t["their step"], step))
    print(row("Data path of a step", t["their data"], t["our data"]))
    print(
        row(f"Evaluation of {parts.EVAL_IMAGES} images", t["their evaluation"], t["our evaluation"])
    )
    each = {side: t[f"{side} evaluation"] / parts.EVAL_IMAGES for side in ("their", "our")}
    scored = FULL["checkpoints"] * FULL["validation"] + 2 * FULL["final"]
    theirs = FULL["steps"] * t["their step"] + FULL["checkpoints"] * FULL["images"] * each["their"]
    ours = FULL["steps"] * step + scored * each["our"]
    print(row("Full PACS, 5,001 steps, projected from those", theirs / 3600, ours / 3600, "h"))
    rate = 2 * parts.MATRIX_SIDE[setup.device] ** 3 / t["our matrix"]
    pairs = zip(samples["our ProtoCollab"], samples["our ERM"], strict=True)
    print(f"| Our ProtoCollab step over our ERM step | | | {median(a / b for a, b in pairs):.3f} |")
    print(f"| Sampling and augmentation, of our step | | {t['our data'] / step:.1%} | |")
    shares = [f"{operations / seconds / rate:.0%}" for seconds in (t["their step"], step)]
    print(f"| Step's share of the matrix rate, {rate / 1e9:.0f} GFLOP/s | {' | '.join(shares)} | |")


def report_runs(seconds: Samples, memory: Samples) -> None:
    t = {name: median(values) for name, values in seconds.items()}
    print(row("Whole run, warm cache", t["theirs"], t["warm"]))
    each = [", ".join(f"{taken:.0f}" for taken in seconds[name]) for name in ("theirs", "warm")]
    print(f"| ... each timing | {each[0]} s | {each[1]} s | |")
    if "cold" in t:
        print(row("... from faster code: we too score every split", t["theirs"], t["all splits"]))
        print(f"| ... from evaluation left out | | | {t['all splits'] / t['warm']:.2f}× |")
        print(row("Whole run, cold cache", t["theirs"], t["cold"]))
    theirs, ours = (median(memory[name]) / 1e9 for name in ("theirs", "warm"))
    print(row("Peak memory, all processes", theirs, ours, "GB"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data_dir", required=True, help="holds PACS, or a sample of it")
    add("--backbone", default="resnet50.tv_in1k", help="timm's weights for resnet50 or resnet18")
    add("--images", type=int, default=700, help="which also sets the steps between checkpoints")
    add("--steps", type=int, default=22)
    add("--rounds", type=int, default=7, help="timings of each part")
    add("--repeats", type=int, default=3, help="timings of each whole run; 0 skips them")
    add("--no_breakdown", action="store_true", help="time no cold run, and none with --eval_all")
    add("--precision", default="default")
    add_flags(parser, *SPEED_SWITCHES)
    args = parser.parse_args()
    checkout = Path(found).resolve() if (found := os.environ.get("DOMAINBED_DIR")) else None
    device = "cuda" if torch.cuda.is_available() else "cpu"
    switches = tuple(name for name in SPEED_SWITCHES if name in args)
    with tempfile.TemporaryDirectory() as work:
        setup = parts.Setup(args.backbone, Path(work), checkout, device, args.precision, switches)
        images = link_subset(args.data_dir, args.images, setup.work / "data")
        every = max(round(images / IMAGES_PER_STEP), 1)
        lend_weights(setup)
        hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
        print(f"{args.backbone} on {hardware}, {usable_cores()} cores, torch {torch.__version__}")
        print(f"{images} images, {args.steps} steps, a checkpoint every {every}")
        print(
            f"Medians of {args.rounds} timings of each part, and {args.repeats} of each whole run"
        )
        timings = time_parts(setup, args.rounds)
        other = "DomainBed" if checkout else "Plain PyTorch"
        print(f"\n| | {other} | Ours | Ratio |\n|---|--:|--:|--:|")
        report_parts(*timings, setup)
        if args.repeats:
            report_runs(*time_runs(setup, args.steps, every, args.repeats, not args.no_breakdown))
    help_seconds, hook_seconds = processes.start_up_seconds()
    print(f"\n--help takes {help_seconds:.2f} s; the hook adds {1000 * hook_seconds:.1f} ms")


if __name__ == "__main__":
    main()
