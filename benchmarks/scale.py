"""Time the start of a run, and measure its private memory, as a folder grows to 100,000 images."""

import argparse
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

HPARAMS = {"backbone": "digits_cnn", "image_size": 64}


def grow(root: Path, start: int, end: int) -> None:
    random = np.random.default_rng(start)
    for index in range(start, end):
        folder = root / f"domain{index % 4}" / f"class{index // 4 % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")


def start(root: Path, output: Path) -> tuple[float, float, float]:
    """Return the seconds to the first bar and to the training bar, and the private MB by then."""
    words = ["--dataset", "Folders", "--data_dir", root / "data", "--cache_dir", root / "cache"]
    words += ["--output_dir", output, "--hparams", json.dumps(HPARAMS)]
    started, first_bar, seen = time.perf_counter(), 0.0, b""
    command = [sys.executable, "-m", "dgproto_algo", "train", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert isinstance(process.stderr, io.BufferedReader)
        while b"Training" not in seen:
            if not (text := process.stderr.read1()):
                sys.exit(seen.decode())
            seen += text
            first_bar = first_bar or time.perf_counter() - started
        training = time.perf_counter() - started
        memory = psutil.Process(process.pid).memory_info()
        process.kill()
    return first_bar, training, (memory.rss - memory.shared) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 50_000, 100_000])
    sizes = parser.parse_args().sizes
    print("| Images | First bar | Training starts, cold cache | warm cache | Private memory |")
    print("|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as work:
        for before, size in zip([0, *sizes], sizes, strict=False):
            grow(Path(work, "data"), before, size)
            bar, cold, memory = start(Path(work), Path(work, f"cold{size}"))
            _, warm, _ = start(Path(work), Path(work, f"warm{size}"))
            print(f"| {size:,} | {bar:.1f} s | {cold:.1f} s | {warm:.1f} s | {memory:.0f} MB |")


if __name__ == "__main__":
    main()
