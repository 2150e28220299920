"""Training and auditing from Python. The commands call these too."""

import dataclasses
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dgproto_algo.errors import UserError, unknown
from dgproto_algo.hparams.spec import FLAG, plain
from dgproto_algo.spec import registry
from dgproto_algo.spec.flags import SOURCE_FLAGS
from dgproto_algo.spec.plugins import load_plugins, locate
from dgproto_algo.spec.recipes import find_recipe
from dgproto_algo.spec.run import RunSpec, held_out_indices
from dgproto_algo.store.record import Summary

if TYPE_CHECKING:
    import pandas as pd

    from dgproto_algo.workflows.predict import TrainedModel

_AUDIT_FLAGS = (
    *("data_dir", "output_dir", "hparams", "device", "cache_dir", "no_cache", "skip_unreadable"),
    *("plugin", *SOURCE_FLAGS),
)


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run: its folder, and the content of its ``summary.json``."""

    output_dir: Path
    summary: Summary = dataclasses.field(repr=False)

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
    flags, objects = _loaded(flags)
    if recipe is not None:
        chosen = find_recipe(recipe)
        flags["hparams"] = chosen.under(RunSpec(hparams=flags.get("hparams")).overrides)
        algorithm = algorithm or chosen.algorithm
    algorithm = algorithm or "ERM"
    if not isinstance(algorithm, str):
        algorithm = registry.register_algorithm(algorithm).name  # type: ignore[attr-defined]
    spec = RunSpec(algorithm=str(algorithm), **flags).checked()
    if (info := registry.dataset_info(str(spec.dataset))).generated:
        held_out_indices(spec.test_envs, info.domains)  # before torch takes its seconds to load
    hparams, factory = spec.hparams_and_factory()

    from dgproto_algo.workflows import train as runner

    summary = runner.train(spec, hparams, factory, objects)
    return Result(Path(spec.output_dir).expanduser().absolute(), summary)


def audit(dataset: Any = None, **flags: Any) -> "pd.DataFrame":
    """Judge every image's label, and return the rows of ``issues.csv``, the most suspect first.

    Each flag of ``dgproto audit`` is a keyword, and ``dataset`` is as for :func:`train`. The
    frame's ``attrs`` hold the content of ``audit.json``. Without ``output_dir`` no file is written.

    Raises:
        UserError: the settings or the data cannot be used.
    """
    for name in flags.keys() - {*_AUDIT_FLAGS}:
        raise unknown("argument", name, _AUDIT_FLAGS)
    flags, objects = _loaded(flags | {"dataset": dataset})
    if not (flags.get("dataset") or flags["manifest"]):
        from dgproto_algo.data.sources.layout import guess_dataset

        if not flags.get("data_dir"):
            raise UserError("an audit needs --data_dir or --manifest")
        flags["dataset"] = guess_dataset(flags["data_dir"])

    from dgproto_algo.workflows.audit import run_audit

    return run_audit(RunSpec(**flags), flags.get("output_dir"), objects)


def _loaded(flags: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Load any plugins, and return the flags apart from any data that the program holds."""
    objects = None if isinstance(flags.get("dataset"), str | None) else flags.pop("dataset")
    flags = _plain_flags(flags) | ({} if objects is None else {"dataset": "InMemory"})
    load_plugins(flags.get("plugin", ()))
    return flags, objects


def _plain_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags as the command line gives them."""
    defaults = {field.name: field.default for field in dataclasses.fields(RunSpec)}
    given = {}
    for name, value in flags.items():
        if name not in defaults:
            raise unknown("argument", name, defaults)
        if value is None:
            continue
        value = os.fspath(value) if isinstance(value, os.PathLike) else plain(value)
        if isinstance(defaults[name], tuple):
            value = [value] if isinstance(value, str | int) else list(value)
        given[name] = FLAG.check(name, value) if defaults[name] is False else value
    plugins = [locate(os.fspath(plugin)) for plugin in given.get("plugin", ())]
    manifests = [str(Path(file).expanduser().absolute()) for file in given.get("manifest", ())]
    if given.get("fixes"):
        given["fixes"] = str(Path(given["fixes"]).expanduser().absolute())
    return given | {
        "plugin": plugins,
        "manifest": manifests,
        "device": str(given.get("device", "auto")),
    }
