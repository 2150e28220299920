"""Write a release's fixture. Run it with that release installed, outside the checkout:

    python write_5f3091a.py 5f3091a.tar.xz

The archive holds a grid, its sweep with one job stopped, the sweep's runs file, and under
`expected/` what the release itself made of them. Frozen backbones keep it small.
"""

import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest import mock

from dgproto_algo.results.ensemble import score_ensemble
from dgproto_algo.results.runfiles import RunFolder
from dgproto_algo.training.config import RunConfig

from dgproto_algo.cli.main import main
from dgproto_algo.training.loop import Trainer
from sweeps.grid import load_grid
from sweeps.plan import make_plan, train_flags

GRID = """\
format = 1
datasets = ["RotatedDigits"]
test_envs = [1]
trials = 1
steps = 13
checkpoint_freq = 3

[hparams]
freeze_until = "all"
batch_size = 8
noise_type = "symm_exc"
noise_rate = 0.4
noisy_val = true

[[runs]]
algorithms = ["ProtoCollab", "ERM"]
hparams = { swad = true, eoa = true, eoa_start = 2, clean_labels = true, proj_dim = 2 }

[[runs]]
algorithms = ["ERM"]
ensemble = 2
"""


def write(archive):
    Path("grid.toml").write_text(GRID)
    Path("expected").mkdir()
    plan = make_plan(load_grid("./grid.toml"), RunConfig(output_dir="sweep", device="cpu"), {})
    _, stopped, *members = jobs = list(plan.jobs.values())
    for job in jobs:
        main(["train", *train_flags(job.config), *["--skip_model_save"] * (job in members)])
    for path in plan.ensembles:
        score_ensemble([job.folder for job in members], RunFolder(path))
    for output in ("sweep.runs.jsonl", "expected/cells.json"):
        main(["collect", "--input_dir", "sweep", "--output", output])
    shutil.copy(stopped.folder.logits, "expected")
    shutil.rmtree(stopped.folder.path)
    advance = Trainer.advance

    def advance_until_step_7(trainer):
        advance(trainer)
        if trainer.step == 7:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(Trainer, "advance", advance_until_step_7):
        main(["train", *train_flags(stopped.config)])
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for name in ("grid.toml", "sweep", "sweep.runs.jsonl", "expected"):
            tar.add(name)


if __name__ == "__main__":
    write(sys.argv[1])
