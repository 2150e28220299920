"""Expand blocks into checked jobs, each with a folder named after its settings."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dgproto_algo.data.load import domain_names
from dgproto_algo.errors import UserError, warn
from dgproto_algo.hparams.spec import Hparams, seed_hash
from dgproto_algo.spec import registry
from dgproto_algo.spec.owners import all_hparams, hparams_of
from dgproto_algo.spec.plugins import load_plugins, locate
from dgproto_algo.spec.resolve import declared_for, declared_values, search_seed
from dgproto_algo.spec.run import IDENTITY, LISTS, RunSpec, held_out_indices
from dgproto_algo.store.folder import RunFolder
from dgproto_algo.workflows.ensemble import ensemble_name
from sweeps.grid import Block


@dataclass(frozen=True)
class Job:
    """One run. ``changes`` holds its hyper-parameters where they are not the defaults or draws."""

    spec: RunSpec
    hparams: Hparams
    changes: Hparams

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.spec.output_dir)

    @property
    def name(self) -> str:
        return self.folder.path.name


@dataclass
class Plan:
    """The jobs by name, and the members of each ensemble by its folder."""

    jobs: dict[str, Job] = field(default_factory=dict)
    ensembles: dict[Path, list[Job]] = field(default_factory=dict)

    def add(self, job: Job) -> Job:
        """Return the job, or the same one if it is planned already."""
        planned = self.jobs.setdefault(job.name, job)
        files = ([j.hparams["weights"], j.spec.fixes, *j.spec.manifest] for j in (planned, job))
        for first, second in zip(*files, strict=True):
            if first != second:
                raise UserError(
                    f"{first} and {second} need different names: "
                    "a job knows its weights, manifests and fixes by the file's name alone"
                )
        return planned


def check_keys(blocks: Sequence[Block]) -> None:
    """Refuse an algorithm's key in a block that lacks the algorithm."""
    for block in blocks:
        load_plugins(block.plugins)
        for hparams in block.hparam_sets():
            _check_owners(hparams, block.algorithms)


def make_plan(blocks: Sequence[Block], base: RunSpec, overrides: Hparams) -> Plan:
    """Plan every block, with ``base`` for the flags that are no part of a job's identity.

    Jobs come trial by trial, so that a sweep that is cut short leaves whole trials.
    """
    plan = Plan()
    load_plugins([*base.plugin, *(plugin for block in blocks for plugin in block.plugins)])
    _check_owners(overrides, [name for block in blocks for name in block.algorithms])
    varied = {name for block in blocks for table in (*block.variants, block.vary) for name in table}
    if flattened := sorted(varied & overrides.keys()):
        warn(f"--hparams fixes {', '.join(flattened)}, which the grid varies; those jobs merge")
    for block in blocks:
        for members in _expand(block, base, overrides):
            members = list(map(plan.add, members))
            if len(members) > 1:
                first = members[0].spec
                name = _name(
                    first, ensemble_name([first.algorithm], "eoa"), [j.name for j in members]
                )
                plan.ensembles[Path(base.output_dir, name)] = members
    plan.jobs = dict(sorted(plan.jobs.items(), key=lambda item: item[1].spec.trial_seed))
    return plan


def _check_owners(hparams: Hparams, algorithms: list[str]) -> None:
    for name, hparam in all_hparams().items():
        if (
            name in hparams
            and hparam.algorithm
            and not any(name in _own_keys(a) for a in algorithms)
        ):
            raise UserError(f"{name} belongs to {hparam.algorithm}, which is not in the grid")


def _own_keys(algorithm: str) -> set[str]:
    if not registry.has_algorithm(algorithm):
        return registry.fallback().own_keys(algorithm)
    return {name for name, hparam in hparams_of(algorithm).items() if hparam.algorithm}


def _expand(block: Block, base: RunSpec, overrides: Hparams) -> Iterator[list[Job]]:
    """Yield each job in a list of its own, or together with the other members of its ensemble."""
    shared = ("steps", "checkpoint_freq", "holdout_fraction", "uda_holdout_fraction", "task")
    base = dataclasses.replace(base, **{name: getattr(block, name) for name in shared})
    base = dataclasses.replace(base, **block.source_flags() | base.source_flags())
    plugins = dict.fromkeys(map(locate, [*base.plugin, *block.plugins]))
    base = dataclasses.replace(base, plugin=list(plugins))
    owned = {name for name, hparam in all_hparams().items() if hparam.algorithm}
    owned |= {name for algorithm in block.algorithms for name in _own_keys(algorithm)}
    foreign = {algorithm: owned - _own_keys(algorithm) for algorithm in block.algorithms}
    for dataset in block.datasets:
        held_outs = _held_outs(block.test_envs, _domains(dataset, base))
        combinations = itertools.product(
            block.hparam_sets(),
            block.algorithms,
            held_outs,
            range(block.n_hparams_from, block.n_hparams),
            range(block.trials),
        )
        for hparams, algorithm, held_out, hparams_seed, trial in combinations:
            spec = dataclasses.replace(
                base,
                algorithm=algorithm,
                dataset=dataset,
                test_envs=held_out,
                hparams=_without(foreign[algorithm], block, hparams | overrides),
                hparams_seed=hparams_seed,
                trial_seed=trial,
                # Leave-one-out selection compares every checkpoint of single and paired runs.
                eval_all=block.eval_all or any(len(held) == 2 for held in held_outs),
            )
            # Algorithms share a seed, and so their batches, which tightens paired differences.
            seeds = [
                seed_hash(dataset, held_out, hparams_seed, trial, m) for m in range(block.ensemble)
            ]
            specs = [dataclasses.replace(spec, seed=seed).checked() for seed in seeds]
            yield [_job(member, searching=block.n_hparams > 1) for member in specs]


def _without(foreign: set[str], block: Block, hparams: Hparams) -> Hparams:
    """Leave out the keys that belong to other algorithms, and turn on what an ensemble needs."""
    kept = {k: v for k, v in hparams.items() if k not in foreign}
    for name in ("weights", "noise_matrix"):
        if isinstance(kept.get(name), str):  # jobs may start in another working directory
            kept[name] = str(Path(kept[name]).expanduser().absolute())
    return kept | {"eoa": True} if block.ensemble > 1 else kept


def _domains(dataset: str, spec: RunSpec) -> Sequence[str]:
    with contextlib.redirect_stderr(io.StringIO()):  # its warnings come again when it is loaded
        return domain_names(dataset, spec.data_dir, spec)


def _held_outs(test_envs: Any, domains: Sequence[str]) -> list[list[int]]:
    singles = [[env] for env in range(len(domains))]
    if test_envs == "each":
        choices: list[Any] = singles if len(domains) > 1 else [[]]
    elif test_envs == "pairs":
        choices = singles + [list(pair) for pair in itertools.combinations(range(len(domains)), 2)]
    else:
        choices = [[]] if test_envs == "none" else test_envs
    return [held_out_indices(c if isinstance(c, list) else [c], domains) for c in choices]


def _job(spec: RunSpec, searching: bool) -> Job:
    assert spec.dataset is not None
    hparams, _ = spec.hparams_and_factory()
    seed = search_seed(spec.hparams_seed, spec.trial_seed)
    usual = declared_values(spec.algorithm, spec.dataset, seed)
    # Only what differs, so that a hyper-parameter added in a later release renames no folder.
    changes = {name: value for name, value in hparams.items() if usual.get(name) != value}
    if searching:  # a search with a key fixed is another search, even where a draw has that value
        known = all_hparams() | {h.name: h for h in declared_for(spec.algorithm) if h.algorithm}
        fixed = sorted(spec.overrides.keys() & known.keys())
        changes |= {name: hparams[name] for name in fixed if known[name].search}
    if "weights" in changes:
        changes["weights"] = Path(changes["weights"]).name
    changes = {k: v for k, v in changes.items() if k not in ("resnet18", "resnet50_augmix")}
    identity = {name: getattr(spec, name) for name in IDENTITY} | {"hparams": changes}
    identity |= spec.source_flags()
    if spec.manifest:
        identity["manifest"] = [Path(file).name for file in spec.manifest]
    if spec.fixes:
        identity["fixes"] = Path(spec.fixes).name
    output_dir = str(Path(spec.output_dir, _name(spec, spec.algorithm, identity)))
    return Job(dataclasses.replace(spec, output_dir=output_dir), hparams, changes)


def _name(spec: RunSpec, algorithm: str, identity: object) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
    held_out = "_".join(map(str, spec.test_envs)) or "none"
    algorithm = algorithm.replace("(", "_").replace(")", "")
    return f"{spec.dataset}-{algorithm}-env{held_out}-trial{spec.trial_seed}-{digest}"


def train_flags(spec: RunSpec) -> list[str]:
    """Return the arguments of ``dgproto train``. Values follow ``=``, so none passes for a flag."""
    flags = ["--test_envs", *map(str, spec.test_envs or ["none"])]
    flags += [f"--{name}={value}" for name in LISTS[1:] for value in getattr(spec, name)]
    for name, value in dataclasses.asdict(spec).items():
        if name not in LISTS and value is not None and value is not False:
            flags.append(f"--{name}" if value is True else f"--{name}={value}")
    return flags
