"""Compare the time that `--dry_run` gives for a grid on PACS with the time that it then takes."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMON = {"backbone": "resnet18.tv_in1k", "image_size": 64}
COMMON |= {"noise_type": "symm_exc", "noise_rate": 0.4}
FROZEN = {"freeze_until": "all", "map_size": 1, "data_augmentation": False, "lr": 2e-3, "eoa": True}
GRIDS: dict[str, dict[str, object]] = {
    "features": {"algorithms": ["ERM", "GCE", "ProtoCollab"], "hparams": COMMON | FROZEN}
    | {"steps": 501, "checkpoint_freq": 100},
    "finetune": {"algorithms": ["ERM", "ProtoCollab"], "hparams": COMMON, "test_envs": ["photo"]}
    | {"steps": 61, "checkpoint_freq": 30},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the sweep.")
    parser.add_argument("grid", choices=GRIDS)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as root:
        grid = Path(root, "grid.json")
        grid.write_text(json.dumps({"datasets": "PACS", "trials": 1, **GRIDS[args.grid]}))
        command = [
            sys.executable,
            "-m",
            "sweeps",
            "launch",
            str(grid),
            "--output_dir",
            root,
            *flags,
        ]
        started = time.monotonic()
        said = subprocess.check_output([*command, "--dry_run"], text=True).splitlines()[-1]
        launched = time.monotonic()
        if not (found := re.search(r"Time: about (\d+):(\d+):(\d+)", said)):
            sys.exit("there is no estimate; pass --data_dir")
        subprocess.run(command, check=True)
        taken = time.monotonic() - launched
    estimated = 3600 * int(found[1]) + 60 * int(found[2]) + int(found[3])
    print(f"After {launched - started:.0f} s, --dry_run said: {said}")
    print(f"Estimated {estimated} s, and took {taken:.0f} s: {estimated / taken - 1:+.0%}")


if __name__ == "__main__":
    main()
