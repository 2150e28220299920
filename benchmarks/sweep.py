"""Time a sweep of short runs on cached features, here and in another installed release."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

GRID = {
    "datasets": ["PACS"],
    "algorithms": ["ERM"],
    "trials": 3,
    "vary": {"noise_rate": [0, 0.4]},
    "hparams": {
        "backbone": "facebook/dinov2-small",
        "freeze_until": "all",
        "map_size": 1,
        "image_size": 112,
        "data_augmentation": False,
        "lr": 1e-3,
        "swad": True,
        "noise_type": "symm_exc",
    },
}


def sweep(python: str, work: Path, flags: list[str]) -> tuple[float, dict[str, dict]]:
    """Return the seconds that the sweep takes, and its runs' summaries."""
    with tempfile.TemporaryDirectory(dir=work) as output:
        command = [python, "-m", "sweeps", "launch", *flags, "--output_dir", output]
        started = time.perf_counter()
        subprocess.run(command, cwd=work, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        found = Path(output).glob("*/summary.json")
        return seconds, {file.parent.name: json.loads(file.read_bytes()) for file in found}


def compare(pythons: dict[str, str], work: Path, flags: list[str], repeats: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in pythons}
    runs, figures = {}, []
    for _ in range(repeats):
        for name, python in pythons.items():
            taken, runs[name] = sweep(python, work, flags)
            seconds[name].append(taken)
    for name, found in runs.items():
        training = median(summary["seconds"] for summary in found.values())
        each = ", ".join(f"{taken:.0f}" for taken in seconds[name])
        print(f"{name}: {len(found)} runs in {each} s; a run trains for {training:.1f} s")
        figures.append({job: run["selections"]["swad"]["ood_acc"] for job, run in found.items()})
    ratio = median(seconds["other"]) / median(seconds["this"])
    print(f"{ratio:.2f}× as fast; the same OOD figures: {figures[0] == figures[1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="holds PACS, or a sample of it")
    parser.add_argument("--other", metavar="PYTHON", required=True, help="of the other release")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, nargs="+", default=[501, 1001])
    args = parser.parse_args()
    pythons = {"other": str(Path(args.other).absolute()), "this": sys.executable}
    flags = ["--data_dir", str(Path(args.data_dir).absolute()), "--device", "cpu"]
    with tempfile.TemporaryDirectory() as work:
        Path(work, "grid.json").write_text(json.dumps(GRID))
        Path(work, "one.json").write_text(json.dumps(GRID | {"trials": 1, "test_envs": [0]}))
        for python in pythons.values():  # fills the caches
            sweep(python, Path(work), ["one.json", *flags, "--steps", "1"])
        for steps in args.steps:
            compare(pythons, Path(work), ["grid.json", *flags, "--steps", str(steps)], args.repeats)


if __name__ == "__main__":
    main()
