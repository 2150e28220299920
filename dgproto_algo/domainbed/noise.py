"""Label noise inside DomainBed's own loop.

DomainBed builds a dataset first and splits it afterwards, and only the split sees the trial seed.
So a dataset that is asked for noise merely marks its source domains, and ``misc.split_dataset``
corrupts the training part of a marked domain. The labels equal those of the built-in runner.
"""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from dgproto_algo.caveats import NO_NOISY_SOURCE, caveat, noise_far_from
from dgproto_algo.data.noise import check_rate_names, mean_rate, rate_in
from dgproto_algo.data.splits import check_matrix_fits, noise_seed
from dgproto_algo.domainbed import script
from dgproto_algo.domainbed.classes import check_classes
from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import Hparams, Scope
from dgproto_algo.spec.owners import all_hparams
from dgproto_algo.spec.resolve import asks_for_noise, check_overrides
from dgproto_algo.spec.shared import NOISE_KEYS
from dgproto_algo.store.folder import RunFolder
from noise_protocols import NoisyDataset, labels_of
from noise_protocols.registry import REGISTERED


@dataclass
class _Noise:
    """One dataset's noise settings, and the rows of its ``noise.csv`` by domain.

    ``counts`` holds the wrong and all training labels of each of the ``sources`` split so far.
    """

    num_classes: int
    settings: Hparams
    data_dir: Any
    sources: int
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    rows: dict[str, list[Sequence[object]]] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceDomain:
    """A source domain, still clean, that is to be corrupted when it is split."""

    dataset: Any
    name: str
    noise: _Noise

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def corrupt(self, out: Any, in_: Any, seed: int) -> tuple[Any, Any]:
        """All of ``out`` is validation in DomainBed's loop, so ``noisy_val`` covers all of it."""
        labels, settings = labels_of(self.dataset), self.noise.settings
        rate = settings["noise_rate"]
        protocol = self.noise.num_classes, settings["noise_type"], rate_in(rate, self.name)
        parts = {"val": out, "in": in_}
        changes: dict[int, int] = {}
        for name in ("in", "val") if settings.get("noisy_val") else ("in",):
            keys = parts[name].keys
            parts[name] = noisy = NoisyDataset(
                parts[name],
                *protocol,
                noise_seed(seed, name),
                labels[keys],
                settings.get("noise_matrix"),
            )
            changes |= {keys[at]: int(noisy.targets[at]) for at in noisy.changed}
        self._record(labels, dict(sorted(changes.items())))
        counts = self.noise.counts
        counts[self.name] = len(parts["in"].changed), len(parts["in"])
        if len(counts) == self.noise.sources:
            wrong, total = map(sum, zip(*counts.values(), strict=True))
            nominal = mean_rate(rate, {name: size for name, (_, size) in counts.items()})
            if not nominal:
                caveat(NO_NOISY_SOURCE)
            elif far := noise_far_from(nominal, wrong / max(total, 1)):
                caveat(far)
        return parts["val"], parts["in"]

    def _record(self, labels: Any, changes: dict[int, int]) -> None:
        args = script.train_args()
        if args is None:
            return
        classes = getattr(self.dataset, "classes", range(self.noise.num_classes))
        samples = getattr(self.dataset, "samples", None)
        self.noise.rows[self.name] = [
            (
                self.name,
                index,
                os.path.relpath(samples[index][0], self.noise.data_dir) if samples else "",
                classes[labels[index]],
                classes[label],
            )
            for index, label in changes.items()
        ]
        print(f"Noise: {len(changes)} labels changed in domain {self.name}")
        rows = [row for rows in self.noise.rows.values() for row in rows]
        RunFolder(args.output_dir).write_noise(rows)


def extend(datasets: ModuleType) -> None:
    _patch_split(import_module("domainbed.lib.misc"))
    base = datasets.MultipleDomainDataset
    classes = [base]
    for member in classes:  # the list grows
        classes += member.__subclasses__()
        _mark_when_built(member)
    base.__init_subclass__ = classmethod(_mark_when_built)  # for datasets defined later


def _mark_when_built(dataset_class: Any) -> None:
    original = vars(dataset_class).get("__init__")
    if original is None:
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given = dict(zip(("root", "test_envs", "hparams"), args, strict=False)) | kwargs
        hparams, outermost = given.get("hparams"), type(self).__init__ is __init__
        if not outermost or not isinstance(hparams, dict):
            return
        noisy = asks_for_noise(hparams)
        if noisy or script.claimed() or _for_our_algorithm(hparams):
            check_classes(self)
        if noisy:
            _mark(self, given.get("root"), given["test_envs"], hparams)

    dataset_class.__init__ = __init__


def _for_our_algorithm(hparams: Hparams) -> bool:
    """Outside DomainBed's script, its keys are the only sign of one."""
    given = [hparam for name, hparam in all_hparams().items() if name in hparams]
    return any(hparam.algorithm and hparam.scope != Scope.DOMAINBED for hparam in given)


def _mark(dataset: Any, root: Any, test_envs: list[int], hparams: Hparams) -> None:
    given = {key: hparams[key] for key in NOISE_KEYS if key in hparams}
    settings = check_overrides("", given, NOISE_KEYS)
    if settings["noise_type"] == "instance":  # its datasets give only augmented images
        raise UserError(
            "DomainBed's loop cannot draw instance noise; run `dgproto train` with the same flags"
        )
    check_matrix_fits(settings.get("noise_matrix"), dataset.num_classes)
    if "noise_matrix" in settings:  # so that the run's records hold the numbers, not a file's name
        hparams["noise_matrix"] = settings["noise_matrix"]
    kind = REGISTERED[settings["noise_type"]]
    script.record_part("noise", kind.corrupt, kind.revision)
    sources = sum(env not in test_envs for env in range(len(dataset)))
    noise = _Noise(dataset.num_classes, settings, root, sources)
    labels = dict(enumerate(dataset.ENVIRONMENTS or ()))
    dataset.datasets = domains = list(dataset)
    names = [
        Path(domain.root).name if hasattr(domain, "samples") else labels.get(env, str(env))
        for env, domain in enumerate(domains)
    ]
    check_rate_names(settings["noise_rate"], names)
    for env, domain in enumerate(domains):
        if env not in test_envs:
            domains[env] = SourceDomain(domain, names[env], noise)
            if dataset[env] is not domains[env]:
                raise UserError(f"noise needs {type(dataset).__name__}'s domains in its .datasets")


def _patch_split(misc: ModuleType) -> None:
    original = misc.split_dataset

    @functools.wraps(original)
    def split_dataset(dataset: Any, n: int, seed: int = 0) -> tuple[Any, Any]:
        out, in_ = original(dataset, n, seed)
        return dataset.corrupt(out, in_, seed) if isinstance(dataset, SourceDomain) else (out, in_)

    vars(misc)["split_dataset"] = split_dataset
