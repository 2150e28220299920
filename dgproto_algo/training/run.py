"""Everything that one run works with, put together and checked before its folder is touched."""

import dataclasses
import functools
import hashlib
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dgproto_algo.algorithm import algorithm_class
from dgproto_algo.backbones import Backbone
from dgproto_algo.catalog import ALGORITHMS
from dgproto_algo.caveats import caveat, noise_far_from
from dgproto_algo.cleaning import verdict
from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.feed import Feed, Images
from dgproto_algo.data.load import load_dataset
from dgproto_algo.data.splits import Splits, check_splits, make_splits, real_noise_rate
from dgproto_algo.errors import UserError, some
from dgproto_algo.hparams import Hparams
from dgproto_algo.hparams.resolve import declared_values
from dgproto_algo.machine import bytes_text, cache_home, memory_bytes
from dgproto_algo.results.provenance import Revisions, revision_text, revisions_of
from dgproto_algo.results.runfiles import Record, RunFolder
from dgproto_algo.training.config import IDENTITY, RunConfig, held_out_indices
from dgproto_algo.training.speed import set_precision
from noise_protocols import protocols

# Takes DomainBed's four arguments, and returns something with our Algorithm's step() and predict().
Factory = Callable[[tuple[int, int, int], int, int, Hparams], Any]


@dataclass(frozen=True)
class Run:
    """A checked configuration with its data. ``config.test_envs`` holds indices."""

    config: RunConfig
    hparams: Hparams
    data: DomainData
    splits: Splits
    folder: RunFolder
    weights_digest: str | None

    @classmethod
    def prepare(cls, config: RunConfig, hparams: Hparams, data: DomainData | None = None) -> "Run":
        """Load the data, unless it is given, and split it."""
        assert config.dataset is not None
        weights_digest = _file_digest(hparams["weights"])
        data = data or load_dataset(
            config.dataset,
            config.data_dir,
            hparams["image_size"],
            config.trial_seed,
            None if config.no_cache else cache_home(config.cache_dir),
            config.skip_unreadable,
        )
        held_out = held_out_indices(config.test_envs, data.domains)
        fractions = config.holdout_fraction, config.uda_holdout_fraction
        splits = make_splits(data, held_out, config.trial_seed, hparams, *fractions)
        check_splits(splits, data)
        if far := noise_far_from(hparams["noise_rate"], real_noise_rate(splits, data)):
            caveat(far)
        if config.task == "domain_adaptation" and not splits.of_held_out("uda"):
            raise UserError("--uda_holdout_fraction leaves no unlabelled image to adapt to")
        config = dataclasses.replace(config, test_envs=held_out)
        return cls(config, hparams, data, splits, RunFolder(config.output_dir), weights_digest)

    @classmethod
    def reopen(
        cls, folder: RunFolder, summary: Record, data_dir: str | None, cache_dir: str | None = None
    ) -> "Run":
        """Return a finished run with its data, which may have moved to ``data_dir``."""
        config = RunConfig(**summary["args"])
        config = dataclasses.replace(
            config,
            data_dir=data_dir or config.data_dir,
            cache_dir=cache_dir,
            output_dir=str(folder.path),
        )
        defaults = declared_values(config.algorithm, str(config.dataset))  # for keys added since
        run = cls.prepare(config, defaults | summary["hparams"] | {"weights": None})
        if run.data.fingerprint != summary["fingerprint"]:
            raise UserError(f"the data is not what {folder.path} was trained on; see --data_dir")
        return run

    def with_first_weights(self, summary: Record) -> "Run":
        """Return this reopened run with the weights file that it started from, if it had one."""
        weights = summary["hparams"]["weights"]
        if (digest := _file_digest(weights)) != summary["weights_digest"]:
            raise UserError(f"{weights} has changed since {self.folder.path} was trained")
        hparams = self.hparams | {"weights": weights}
        return dataclasses.replace(self, hparams=hparams, weights_digest=digest)

    def revisions(self) -> Revisions:
        """Return the revisions of the installed code that this run uses."""
        name, hparams = self.config.algorithm, self.hparams
        found = {"algorithm": [algorithm_class(name).revision if name in ALGORITHMS else 1]}
        if hparams["noise_rate"]:
            found["noise"] = [protocols.REVISIONS[hparams["noise_type"]]]
        if hparams["clean_labels"]:
            found["judge"] = [verdict.REVISION]
        return found

    def other_revisions(self, summary: Record) -> str:
        """Say where this run, as it finished, was not of the installed revisions."""
        installed = self.revisions()
        return ", ".join(
            f"{part} revision {revision_text(numbers)} (installed: {installed[part][0]})"
            for part, numbers in revisions_of(summary).items()
            if installed.get(part, numbers) != numbers
        )

    def check_batch_fits(self) -> None:
        """Refuse a batch whose images alone exceed the memory. Cached features may be smaller."""
        count = self.hparams["batch_size"] * len(self.splits.sources)
        needed = 4 * count * math.prod(self.data.input_shape)
        if needed > memory_bytes() and not self.hparams["freeze_until"]:
            raise UserError(
                f"batch_size is too large: a step's {count:,} images take {bytes_text(needed)}, "
                f"and this machine has {bytes_text(memory_bytes())}"
            )

    def settings(self) -> dict[str, Any]:
        """Return the content of ``run.json``."""
        return {
            "args": self.config.as_args(),
            "hparams": self.hparams,
            "fingerprint": self.data.fingerprint,
            "weights_digest": self.weights_digest,
            "revisions": self.revisions(),
        }

    def refuse_another(self, stored: dict[str, Any]) -> None:
        """Refuse the folder if its stored settings differ. Where files lie does not count."""
        # A key that an older release lacked was, in effect, at its default.
        defaults = declared_values(self.config.algorithm, str(self.config.dataset))
        mine = _identity(self.settings())
        theirs = _identity(stored | {"hparams": defaults | stored["hparams"]})
        differences = [
            f"{name} is {theirs[name]} there and {value} here"
            for name, value in mine.items()
            if theirs.get(name, value) != value
        ]
        if differences:
            raise UserError(
                f"{self.folder.path} holds a different run ({some(differences, 3)}); "
                "choose another --output_dir"
            )

    def model_header(self) -> dict[str, Any]:
        """Return what ``model.pkl`` holds beside the weights."""
        return {
            "args": self.config.as_args(),
            "model_input_shape": self.data.input_shape,
            "model_num_classes": len(self.data.classes),
            "model_num_domains": len(self.splits.sources),
            "model_hparams": self.hparams,
            "classes": self.data.classes,
        }

    def build(self, device: torch.device, factory: Factory | None = None) -> tuple[Any, Feed]:
        """Seed every generator, and return a fresh algorithm with its feed."""
        random.seed(self.config.seed)
        np.random.seed(self.config.seed)  # noqa: NPY002 (DomainBed's algorithms draw from it)
        torch.manual_seed(self.config.seed)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        set_precision(self.hparams["precision"])
        shape = self.data.input_shape, len(self.data.classes), len(self.splits.sources)
        algorithm = (factory or algorithm_class(self.config.algorithm))(*shape, self.hparams)
        if _file_digest(self.hparams["weights"]) != self.weights_digest:
            raise UserError(f"{self.hparams['weights']} changed while the run was starting")
        algorithm.to(device).train()
        backbone = backbone_of(algorithm)
        images = Images(self.data, backbone.mean, backbone.std, device)
        return algorithm, Feed(images, self.splits, self.hparams, self.config.seed)


def backbone_of(algorithm: torch.nn.Module) -> Backbone:
    return next(module for module in algorithm.modules() if isinstance(module, Backbone))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device.index or 0)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("--device mps: PyTorch sees no Apple GPU")
    return device


def _identity(settings: dict[str, Any]) -> dict[str, Any]:
    return (
        {f"--{name}": settings["args"][name] for name in IDENTITY}
        | settings["hparams"]
        | {"weights": settings["weights_digest"], "the data's fingerprint": settings["fingerprint"]}
    )


def _file_digest(path: str | None) -> str | None:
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
