"""All that a run is asked to do. ``run.json`` stores it, and so does the head of a summary."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from dgproto_algo.hparams.spec import Hparams, Role
from dgproto_algo.spec import registry
from dgproto_algo.spec.code import code_digests, plugin_digests
from dgproto_algo.spec.flags import FLAGS, RunFlags
from dgproto_algo.spec.overrides import refuse_failed_overrides
from dgproto_algo.spec.owners import Declared
from dgproto_algo.spec.shared import is_vision_language
from noise_protocols.registry import REGISTERED

Revisions = dict[str, list[int]]  # by part; several numbers if a run resumed across a change


@dataclass(frozen=True, kw_only=True)
class RunSpec(RunFlags):
    """A run's checked flags and hyper-parameters, and what identifies its data and code.

    The attributes from ``fingerprint`` on are filled in when the run starts.

    Attributes:
        hparams: every hyper-parameter, of which the user set the ``overrides``.
        declared: their declarations when the run was made, which tables use in place of today's.
        recipe, form, recipe_settings: any ``--recipe``, its form, and that form's keys and flags.
        fingerprint, weights_digest: digests of the data, and of any file of initial weights.
        revisions: the revision of our code for each part that the run uses, such as ``algorithm``.
        code: a digest of the user's code, for each part that has any and bears on results.
        plugins: a digest for each of the user's modules that the run needs.
        harness: whose training loop ran it: dgproto's or DomainBed's.
    """

    hparams: Hparams
    overrides: Hparams
    declared: Declared
    recipe: str | None = None
    form: str | None = None
    recipe_settings: dict[str, Any] = field(default_factory=dict)
    fingerprint: str = ""
    weights_digest: str | None = None
    revisions: Revisions = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    plugins: dict[str, str] = field(default_factory=dict)
    harness: str = "dgproto"

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Build the spec from a stored document in today's format (see ``store.migrate``)."""
        flags = {name: value for name, value in document["args"].items() if name in FLAGS}
        return cls(**flags, **{name: document[name] for name in _RESOLVED if name in document})

    def as_json(self) -> dict[str, Any]:
        """Return the spec as ``run.json`` stores it: flags under ``args``, the rest beside."""
        return {"args": self.args} | {name: getattr(self, name) for name in _RESOLVED}

    @property
    def args(self) -> dict[str, Any]:
        """The flags as DomainBed's records have them, with ``--hparams`` as text."""
        values = {name: getattr(self, name) for name in FLAGS}
        lists = {name: list(value) for name, value in values.items() if isinstance(value, tuple)}
        return values | lists | {"hparams": json.dumps(self.overrides) if self.overrides else None}

    def role(self, key: str) -> Role:
        """Return a hyper-parameter's recorded role, or else SHARED or METHOD by who declares it."""
        if key in self.declared["roles"]:
            return Role(self.declared["roles"][key])
        is_shared = key in self.declared["defaults"] and key not in self.declared["own"]
        return Role.SHARED if is_shared else Role.METHOD

    def callbacks(self) -> list[Any]:
        """Return the callback classes that this run enables."""
        classes = registry.callback_classes()
        return [cls for cls in classes if cls.switch is None or self.hparams.get(cls.switch)]

    def parts(self, algorithm: type) -> dict[str, Any]:
        """Return the algorithm's class, the noise function and the enabled callbacks, by name."""
        noise = REGISTERED[self.hparams["noise_type"]].corrupt
        algorithm = vars(algorithm).get("code_of", algorithm)
        return {"algorithm": algorithm, "noise": noise} | {c.name: c for c in self.callbacks()}

    def with_code(self, algorithm: type) -> Self:
        """Return a copy with the current code's ``revisions``, ``code`` and ``plugins`` digests."""
        revisions = {"algorithm": [getattr(algorithm, "revision", 1)]}
        if self.hparams["noise_rate"]:
            revisions["noise"] = [REGISTERED[self.hparams["noise_type"]].revision]
        if self.fixes and self.hparams.get("clean_labels") and self.steps:
            revisions["fixes"] = [2]  # of the rule by which cleaning treats a fixed label
        backbones = f"{self.hparams['backbone']}+{self.hparams.get('clean_backbone')}".split("+")
        if any(map(is_vision_language, backbones)):
            revisions["backbone"] = [2]  # of how a SigLIP or a CLIP is given its images and texts
        parts = self.parts(algorithm)
        refuse_failed_overrides(parts.values())
        for callback in self.callbacks():
            revisions |= callback.revisions()
            if callback.role() == Role.OUTPUT:
                del parts[callback.name]
        loader = registry.dataset_info(self.dataset).load
        plugins = plugin_digests(filter(None, [*parts.values(), loader]))
        return dataclasses.replace(
            self, revisions=revisions, code=code_digests(parts), plugins=plugins
        )


_RESOLVED = [member.name for member in dataclasses.fields(RunSpec) if member.name not in FLAGS]


def merged_revisions(*runs: Revisions) -> Revisions:
    """Return, for each part, the sorted union of its revision numbers."""
    parts = dict.fromkeys(part for revisions in runs for part in revisions)
    return {part: sorted({n for run in runs for n in run.get(part, ())}) for part in parts}


def revision_text(numbers: list[int]) -> str:
    """Return one revision as ``2``, and several as ``1+2 mixed``."""
    return str(numbers[0]) if len(numbers) == 1 else f"{'+'.join(map(str, numbers))} mixed"
