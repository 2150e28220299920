"""Write a release's fixture. Run it with that release installed, in an empty folder:

    python write_743e865_splits.py 743e865_splits.tar.xz

The archive holds data that the release split otherwise than today: `train/` and `test/` folders,
which it pooled, with copies in and across the domains. Beside it are a run that was stopped, an
audit, and the logits that the release itself ends the run with.
"""

import shutil
import signal
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from dgproto_algo.cli.main import main
from dgproto_algo.training.loop import Trainer

NETWORK = '{"backbone": "digits_cnn", "image_size": 16}'
DATA = ["--data_dir", "data", "--device", "cpu"]
AUDIT = ["audit", *DATA, "--hparams", NETWORK]
TRAIN = ["train", *DATA, "--dataset", "Folders", "--algorithm", "ERM", "--steps", "9"]
TRAIN += ["--test_envs", "0", "--checkpoint_freq", "3", "--skip_model_save"]
TRAIN += ["--hparams", NETWORK.replace("}", ', "freeze_until": "all", "lr": 0.01}')]


def write(archive):
    random = np.random.default_rng(0)
    for name in ("cat", "dog"):
        images = random.integers(0, 256, (14, 16, 16, 3), np.uint8)
        for domain in ("art", "photo", "sketch"):
            for index, image in enumerate(images[random.integers(14, size=12)]):
                folder = Path("data", domain, "train" if index < 8 else "test", name)
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{index}.png")
    main([*TRAIN, "--output_dir", "run"])
    shutil.copy("run/logits.safetensors", "expected.safetensors")
    shutil.rmtree("run")
    advance = Trainer.advance

    def advance_until_step_4(trainer):
        advance(trainer)
        if trainer.step == 4:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(Trainer, "advance", advance_until_step_4):
        main([*TRAIN, "--output_dir", "run"])
    main([*AUDIT, "--output_dir", "audit"])
    Path("commands.txt").write_text("\n".join(map("\t".join, [TRAIN, AUDIT])))
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(Path().iterdir()):
            tar.add(path)


if __name__ == "__main__":
    write(sys.argv[1])
