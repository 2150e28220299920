"""What a run is asked to do, checked as far as that is possible without the data. No torch here."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dgproto_algo.errors import UserError, unknown, warn
from dgproto_algo.hparams.spec import (
    BELOW_ONE,
    NON_NEGATIVE,
    Hparams,
    integer,
    number,
    one_of,
    plain,
)
from dgproto_algo.spec import registry
from dgproto_algo.spec.flags import SourceFlags
from dgproto_algo.spec.resolve import parse_overrides, resolve
from dgproto_algo.text import name_key

TASKS = ("domain_generalization", "domain_adaptation")

_SEED = integer(0, 2**32 - 1)
_RULES = {
    "task": one_of(*TASKS),
    "hparams_seed": _SEED,
    "trial_seed": _SEED,
    "seed": _SEED,
    "steps": integer(1),
    "checkpoint_freq": integer(1),
    "holdout_fraction": number("between 0 and 1", lambda value: 0 < value < 1),
    "uda_holdout_fraction": BELOW_ONE,
}
LISTS = ("test_envs", "plugin", "manifest")
DEFAULT_TEST_ENVS = (0,)

# The arguments that, with the hyper-parameters and the data, make a run the run it is.
IDENTITY = ("algorithm", "dataset", "test_envs", "eval_all", *_RULES)


@dataclass(frozen=True, kw_only=True)
class RunSpec(SourceFlags):
    """The flags of ``dgproto train``, under their names.

    ``hparams`` may be a mapping. It is kept as the JSON text that DomainBed's records have, and
    :attr:`overrides` holds its values.
    """

    algorithm: str = "ERM"
    dataset: str | None = None
    data_dir: str | None = None
    output_dir: str = "train_output"
    task: str = TASKS[0]
    hparams: str | Mapping[str, Any] | None = None
    hparams_seed: int = 0
    trial_seed: int = 0
    seed: int = 0
    steps: int | None = None
    checkpoint_freq: int | None = None
    test_envs: Sequence[int | str] = DEFAULT_TEST_ENVS
    holdout_fraction: float = 0.2
    uda_holdout_fraction: float = 0.0
    skip_model_save: bool = False
    save_model_every_checkpoint: bool = False
    device: str = "auto"
    eval_all: bool = False
    cache_dir: str | None = None
    no_cache: bool = False
    skip_unreadable: bool = False
    save_interval: float | None = None
    tensorboard: bool = False
    data_on_device: bool = False
    prefetch: bool = False
    compile: bool = False
    cuda_graph: bool = False
    plugin: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.hparams, str | None):
            object.__setattr__(self, "hparams", json.dumps(self.hparams, default=_as_json))

    @cached_property
    def overrides(self) -> Hparams:
        return parse_overrides(str(self.hparams or ""))

    def checked(self) -> "RunSpec":
        """Return a copy with the dataset and its schedule filled in, or name what is wrong."""
        dataset = self.dataset or ("Manifest" if self.manifest else None)
        if dataset is None and self.data_dir is not None:
            raise UserError("--data_dir needs --dataset: PACS, say, or Folders for your own images")
        info = registry.dataset_info(dataset := dataset or "RotatedDigits")
        if info.generated and (given := self.source_flags()):
            raise UserError(f"--{min(given)} does not apply to {dataset}, which is generated")
        values = dataclasses.asdict(self)
        values["steps"] = info.steps if self.steps is None else self.steps
        if self.checkpoint_freq is None:
            values["checkpoint_freq"] = info.checkpoint_freq
        values |= {name: rule.check(f"--{name}", values[name]) for name, rule in _RULES.items()}
        if self.save_interval is not None:
            NON_NEGATIVE.check("--save_interval", self.save_interval)
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise UserError(f"--device must be auto, cpu, cuda, cuda:N or mps, got {self.device!r}")
        if self.task == "domain_adaptation" and not self.uda_holdout_fraction:
            raise UserError("--task domain_adaptation needs --uda_holdout_fraction above 0")
        values["dataset"] = dataset
        return RunSpec(**values)

    def resolved_hparams(self) -> Hparams:
        """Return the complete hyper-parameters of a checked run of one of our algorithms."""
        assert self.dataset is not None
        seeds = self.hparams_seed, self.trial_seed
        return resolve(self.algorithm, self.dataset, self.overrides, *seeds)

    def hparams_and_factory(self) -> tuple[Hparams, Any]:
        """Return the hyper-parameters and, unless the algorithm is registered, what builds it."""
        if registry.has_algorithm(self.algorithm):
            return self.resolved_hparams(), None
        return registry.fallback().recipe(self)

    def as_args(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {name: [*getattr(self, name)] for name in LISTS}


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return plain(value) if hasattr(value, "tolist") else str(value)


def held_out_indices(test_envs: Sequence[int | str], domains: Sequence[str]) -> list[int]:
    """Return the sorted indices that ``--test_envs`` names. ``none`` holds nothing out."""
    if len(domains) == 1 and test_envs == DEFAULT_TEST_ENVS:  # a tuple, so the user gave none
        return []
    indices = [
        _index(str(env), domains)
        for env in test_envs
        if env != "none" or len(test_envs) > 1 or "none" in domains
    ]
    if len(set(indices)) < len(indices):
        raise UserError(f"--test_envs names a domain twice: {' '.join(map(str, test_envs))}")
    if indices and len(domains) == 1:
        raise UserError(
            "the data has one domain, which cannot be held out; drop --test_envs, or arrange the "
            "images as <domain>/<class>/<image>"
        )
    if len(indices) == len(domains):
        raise UserError(
            "--test_envs leaves no source domain to train on; hold out fewer, or pass `none`"
        )
    return sorted(indices)


def _index(env: str, domains: Sequence[str]) -> int:
    """A number within range is an index, as in DomainBed, even if a domain has it as its name."""
    is_number = re.fullmatch(r"-?[0-9]+", env)
    if is_number and 0 <= int(env) < len(domains):
        if env in domains and domains[int(env)] != env:
            warn(f"--test_envs {env} is taken as an index: it holds out {domains[int(env)]}")
        return int(env)
    if env in domains:
        return domains.index(env)
    if is_number:
        known = ", ".join(f"{index} = {name}" for index, name in enumerate(domains))
        raise UserError(f"--test_envs {env} is out of range; the domains are {known}")
    matches = [index for index, name in enumerate(domains) if name_key(name) == name_key(env)]
    if len(matches) != 1:
        raise unknown("--test_envs domain", env, domains)
    return matches[0]
