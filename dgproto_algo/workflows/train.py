"""Train one run: from flags or keywords to a :class:`RunSpec`, and from that to its results."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgproto_algo.domainbed import borrowed
from dgproto_algo.spec import registry
from dgproto_algo.spec.domains import held_out_indices
from dgproto_algo.spec.flags import checked_flags
from dgproto_algo.spec.idle import refuse_idle
from dgproto_algo.spec.owners import declared_now
from dgproto_algo.spec.plugins import load_plugins
from dgproto_algo.spec.recipes import find_recipe
from dgproto_algo.spec.resolve import parse_overrides, resolve
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.store.folder import RunFolder

if TYPE_CHECKING:
    from dgproto_algo.workflows.predict import TrainedModel


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run: its folder, and the content of its ``summary.json``."""

    output_dir: Path
    summary: dict[str, Any] = dataclasses.field(repr=False)

    @cached_property
    def model(self) -> "TrainedModel":
        """The averaged model if there is one, and else the selected one."""
        from dgproto_algo.workflows.loading import load_model

        return load_model(self.output_dir)


def train(algorithm: str | type | None = None, recipe: str | None = None, **flags: Any) -> Result:
    """Train, resume or reopen one run. Each flag of ``dgproto train`` is a keyword.

    ``algorithm`` may be a class, and ``hparams`` a mapping. ``dataset`` may be a DataFrame, a
    Hugging Face dataset, or a mapping of domain names to datasets of ``(image, label)`` pairs.
    Without ``algorithm``, that is the recipe's, or else ERM.

    Raises:
        UserError: the settings or the data cannot be used.
    """
    flags["dataset"], objects = named_dataset(flags.get("dataset"))
    spec = resolve_run(algorithm, recipe, **flags)
    if not RunFolder(spec.output_dir).settings.exists():  # a run goes on as it began
        refuse_idle([spec])
    return train_spec(spec, objects)


def train_spec(spec: RunSpec, objects: Any = None, begun: Sequence[RunSpec] = ()) -> Result:
    """``objects`` is data that the program holds, and ``begun`` are other jobs of its sweep."""
    from dgproto_algo.training.execution import execute  # torch takes seconds to load

    load_plugins(spec.plugin)
    record = execute(spec, algorithm_of(spec), objects, begun)
    return Result(record.folder.path.absolute(), record.summary)


def named_dataset(dataset: Any) -> tuple[str | None, Any]:
    """Return the name to record for a dataset, and the data itself if the program holds it."""
    return (dataset, None) if isinstance(dataset, str | None) else ("InMemory", dataset)


def resolve_run(
    algorithm: str | type | None = None,
    recipe: str | None = None,
    hparams: str | Mapping[str, Any] | None = None,
    **given: Any,
) -> RunSpec:
    """Check all that can be checked without the data, and fill in every default."""
    overrides = parse_overrides(hparams)
    if recipe is not None:
        chosen = find_recipe(recipe)
        algorithm, overrides = algorithm or chosen.algorithm, chosen.under(overrides)
    if not isinstance(algorithm, str | None):
        algorithm = registry.register_algorithm(algorithm).name  # type: ignore[attr-defined]
    flags = checked_flags(algorithm=algorithm, **given)
    if (info := registry.dataset_info(flags.dataset)).generated:
        held_out_indices(flags.test_envs, info.domains)
    if registry.has_algorithm(flags.algorithm):
        seeds = flags.hparams_seed, flags.trial_seed
        values = resolve(flags.algorithm, flags.dataset, overrides, *seeds)
    else:
        values = borrowed.resolve(flags, overrides)
    declared = declared_now(flags.algorithm, flags.dataset)
    if values["noisy_val"] or flags.manifest:  # a benchmark's validation labels may then be wrong
        declared["defaults"]["swad_loss"] = "error"
        if not (values["swad"] and "swad_loss" in overrides):
            values["swad_loss"] = "error"
    return RunSpec(**vars(flags), hparams=values, overrides=overrides, declared=declared)


def algorithm_of(spec: RunSpec) -> type:
    """Return the class of a registered algorithm, or else of a DomainBed checkout's."""
    if registry.has_algorithm(spec.algorithm):
        return registry.algorithm_class(spec.algorithm)
    return borrowed.algorithm(spec.algorithm)
