"""What a run reads, by its configuration: the images, and any file of weights."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.load import load_dataset
from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.machine import cache_home
from dgproto_algo.spec.run import RunSpec


def load_data(
    spec: RunSpec, hparams: Hparams, objects: Any = None, quiet: bool = False
) -> DomainData:
    return load_dataset(
        str(spec.dataset),
        spec.data_dir,
        image_size=hparams["image_size"],
        trial_seed=spec.trial_seed,
        cache=None if spec.no_cache else cache_home(spec.cache_dir),
        skip_unreadable=spec.skip_unreadable,
        quiet=quiet,
        flags=spec,
        pixel_range=hparams.get("pixel_range"),
        objects=objects,
    )


def file_digest(path: str | None) -> str | None:
    if path is None:
        return None
    try:
        file = Path(path).expanduser()
        return _digest_once(file.resolve(), file.stat().st_ctime_ns)
    except OSError as error:
        raise UserError(f"cannot read the weights file {path}: {error.strerror}") from error


@functools.cache  # a sweep asks for each of its jobs
def _digest_once(path: Path, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
