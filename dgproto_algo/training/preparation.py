"""Everything that one run works with, put together and checked before its folder is touched."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dgproto_algo.algorithms.base import algorithm_class, as_trainable
from dgproto_algo.backbones import Backbone
from dgproto_algo.caveats import caveat
from dgproto_algo.data import augment
from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.feed import Feed, Images
from dgproto_algo.data.load import reads_as_seen
from dgproto_algo.data.splits import (
    Splits,
    check_noise_rate,
    check_splits,
    make_splits,
    training_images,
)
from dgproto_algo.errors import UserError, some
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.machine import bytes_text, memory_bytes
from dgproto_algo.spec import registry
from dgproto_algo.spec.plugins import code_digests
from dgproto_algo.spec.resolve import declared_values, search_seed
from dgproto_algo.spec.run import IDENTITY, RunSpec, held_out_indices
from dgproto_algo.spec.shared import SHARED
from dgproto_algo.store.declared import declared_now
from dgproto_algo.store.folder import Record, RunFolder, read_json
from dgproto_algo.store.migrate import Revisions, needing_plugins, revision_text, revisions_of
from dgproto_algo.store.record import Settings
from dgproto_algo.training.inputs import file_digest, load_data
from dgproto_algo.training.precision import set_precision
from noise_protocols.registry import REGISTERED

# Takes DomainBed's four arguments, and returns a module with Trainable's step() and predict().
Factory = Callable[[tuple[int, int, int], int, int, Hparams], Any]


@dataclass(frozen=True)
class Run:
    """A checked configuration with its data. ``spec.test_envs`` holds indices."""

    spec: RunSpec
    hparams: Hparams
    data: DomainData
    splits: Splits
    folder: RunFolder
    weights_digest: str | None

    @classmethod
    def prepare(
        cls,
        spec: RunSpec,
        hparams: Hparams,
        data: DomainData | None = None,
        objects: Any = None,
        splits: Splits | None = None,
    ) -> "Run":
        """Load the data and split it, unless the results are given."""
        assert spec.dataset is not None
        weights_digest = file_digest(hparams["weights"])
        data = data or load_data(spec, hparams, objects)
        held_out = held_out_indices(spec.test_envs, data.domains)
        fractions = spec.holdout_fraction, spec.uda_holdout_fraction
        if splits is None:
            splits = make_splits(data, held_out, spec.trial_seed, hparams, *fractions)
        check_splits(splits, data)
        check_noise_rate(splits, data, hparams["noise_rate"])
        _check_domains(spec.algorithm, splits, data)
        if spec.task == "domain_adaptation" and not splits.of_held_out("uda"):
            raise UserError("--uda_holdout_fraction leaves no unlabelled image to adapt to")
        spec = dataclasses.replace(spec, test_envs=held_out)
        return cls(spec, hparams, data, splits, RunFolder(spec.output_dir), weights_digest)

    @classmethod
    def reopen(
        cls, folder: RunFolder, summary: Record, data_dir: str | None, cache_dir: str | None = None
    ) -> "Run":
        """Return a finished run with its data, which may have moved to ``data_dir``."""
        spec = RunSpec(**summary["args"])
        if spec.dataset == "InMemory":
            raise UserError(f"{folder.path} was trained on data in Python, which is not on disk")
        with needing_plugins(summary):
            registry.dataset_info(str(spec.dataset))
            SHARED["noise_type"].rule.check("noise_type", summary["hparams"]["noise_type"])
        spec = dataclasses.replace(
            spec,
            data_dir=data_dir or spec.data_dir,
            cache_dir=cache_dir,
            output_dir=str(folder.path),
            fixes=spec.fixes and str(folder.fixes),  # the user's file may have changed since
        )
        defaults = declared_values(spec.algorithm, str(spec.dataset))  # for keys added since
        run = cls.prepare(spec, defaults | summary["hparams"] | {"weights": None})
        if run.data.fingerprint != summary["fingerprint"]:
            raise UserError(f"the data is not what {folder.path} was trained on; see --data_dir")
        return run

    def with_first_weights(self, summary: Record) -> "Run":
        """Return this reopened run with the weights file that it started from, if it had one."""
        weights = summary["hparams"]["weights"]
        if (digest := file_digest(weights)) != summary["weights_digest"]:
            raise UserError(f"{weights} has changed since {self.folder.path} was trained")
        hparams = self.hparams | {"weights": weights}
        return dataclasses.replace(self, hparams=hparams, weights_digest=digest)

    def callback_classes(self) -> list[Any]:
        classes = registry.callback_classes()
        return [cls for cls in classes if cls.switch is None or self.hparams.get(cls.switch)]

    def _algorithm_class(self) -> Any:
        name = self.spec.algorithm
        return algorithm_class(name) if registry.has_algorithm(name) else None

    @functools.cached_property
    def crop(self) -> int | None:
        """The revision of the augmentation, if there is any. A run keeps the one it began with."""
        if not (self.hparams["data_augmentation"] and self.data.from_files):
            return None
        if self.folder.settings.exists():
            return revisions_of(read_json(self.folder.settings)).get("crop", [1])[0]
        return augment.REVISION

    def revisions(self) -> Revisions:
        """Return the revisions of the installed code that this run uses."""
        found = {"algorithm": [getattr(self._algorithm_class(), "revision", 1)]}
        if self.hparams["noise_rate"]:
            found["noise"] = [REGISTERED[self.hparams["noise_type"]].revision]
        if self.crop:
            found["crop"] = [self.crop]
        for callback in self.callback_classes():
            found |= callback.revisions()
        return found

    @functools.cached_property
    def plugins(self) -> dict[str, str]:
        """The modules, other than ours, whose code this run uses, each with a digest of it."""
        classes = filter(None, [self._algorithm_class(), *self.callback_classes()])
        parts = [base for cls in classes for base in cls.__mro__ if hasattr(base, "revision")]
        load = registry.dataset_info(str(self.spec.dataset)).load
        noise = REGISTERED[self.hparams["noise_type"]].corrupt
        return code_digests(filter(None, [*parts, noise, load]))

    def edited_plugins(self, stored: Mapping[str, Any]) -> str:
        then = stored.get("plugins", {})
        return ", ".join(n for n, digest in self.plugins.items() if then.get(n, digest) != digest)

    def other_revisions(self, summary: Mapping[str, Any]) -> str:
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

    def settings(self) -> Settings:
        """Return the content of ``run.json``."""
        spec, dataset = self.spec, str(self.spec.dataset)
        declared, overrides = declared_now(spec.algorithm, dataset), dict(spec.overrides)
        if self._algorithm_class():  # whose hparams a caller may have changed after resolving them
            seed = search_seed(spec.hparams_seed, spec.trial_seed)
            drawn = declared_values(spec.algorithm, dataset, seed)
            used = {name: self.hparams.get(name, drawn[name]) for name in declared["searched"]}
            overrides = {k: value for k, value in used.items() if value != drawn[k]} | overrides
        return {
            "args": spec.as_args(),
            "hparams": self.hparams,
            "overrides": overrides,
            "declared": declared,
            "plugins": self.plugins,
            "fingerprint": self.data.fingerprint,
            "weights_digest": self.weights_digest,
            "revisions": self.revisions(),
        }

    def refuse_another(self, stored: dict[str, Any]) -> None:
        """Refuse the folder if its stored settings differ. Where files lie does not count."""
        # A key that an older release lacked was, in effect, at its default.
        defaults = declared_values(self.spec.algorithm, str(self.spec.dataset))
        mine = _identity(self.settings())
        theirs = _identity(stored | {"hparams": defaults | stored["hparams"]})
        # One that is no longer declared, as without a plugin, must have been at its default.
        then = stored.get("declared", {}).get("defaults", {})
        mine |= {name: value for name, value in then.items() if name not in mine}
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

    def input_facts(self, images: Images) -> dict[str, Any]:
        """Return how an image becomes the network's input."""
        facts = {"shape": self.data.input_shape, "mean": images.mean, "std": images.std}
        as_seen = reads_as_seen(str(self.spec.dataset))
        return facts | {"as_seen": as_seen, "pixel_range": self.data.pixel_range}

    def model_header(self, images: Images | None = None) -> dict[str, Any]:
        """Return what ``model.pkl`` holds beside the weights."""
        return {
            "args": self.spec.as_args(),
            "model_input_shape": self.data.input_shape,
            "model_num_classes": len(self.data.classes),
            "model_num_domains": len(self.splits.sources),
            "model_hparams": self.hparams,
            "classes": self.data.classes,
            "training_images": len(training_images(self.splits)),
            "plugins": self.plugins,
            "input": images and self.input_facts(images),
        }

    def build(self, device: torch.device, factory: Factory | None = None) -> tuple[Any, Feed]:
        """Seed every generator, and return a fresh algorithm with its feed."""
        random.seed(self.spec.seed)
        np.random.seed(self.spec.seed)  # noqa: NPY002 (DomainBed's algorithms draw from it)
        torch.manual_seed(self.spec.seed)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
        set_precision(self.hparams["precision"])
        shape = self.data.input_shape, len(self.data.classes), len(self.splits.sources)
        factory = factory or algorithm_class(self.spec.algorithm)
        algorithm = as_trainable(factory(*shape, self.hparams))
        algorithm.prepare(len(training_images(self.splits)), self.spec.steps or 0)
        if file_digest(self.hparams["weights"]) != self.weights_digest:
            raise UserError(f"{self.hparams['weights']} changed while the run was starting")
        algorithm.to(device).train()
        backbone = backbone_of(algorithm)
        images = Images(self.data, backbone.mean, backbone.std, device)
        return algorithm, Feed(images, self.splits, self.hparams, self.spec.seed, self.crop)


def _check_domains(name: str, splits: Splits, data: DomainData) -> None:
    if registry.has_algorithm(name) and algorithm_class(name).needs_domains:
        if len(data.domains) == 1:
            raise UserError(f"{name} works between domains, and this data has only one")
        if len(splits.sources) == 1:
            caveat(f"{name} works between domains, and with a single source it is plain ERM")


def backbone_of(algorithm: torch.nn.Module) -> Backbone:
    return next(module for module in algorithm.modules() if isinstance(module, Backbone))


def _identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    return (
        {f"--{name}": settings["args"][name] for name in IDENTITY}
        | settings["hparams"]
        | {"weights": settings["weights_digest"], "the data's fingerprint": settings["fingerprint"]}
    )
