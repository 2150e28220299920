"""What a run is a measurement of. Only runs of one setting ever share a cell of a table."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dgproto_algo.hparams.spec import Hparams, seed_hash
from dgproto_algo.spec.catalog import ALGORITHMS, DATASETS
from dgproto_algo.spec.resolve import (
    asks_for_noise,
    domainbed_backbone,
    parse_overrides,
)
from dgproto_algo.spec.shared import NOISE_KEYS, SHARED
from dgproto_algo.store.declared import declared_then
from dgproto_algo.store.folder import Record
from dgproto_algo.store.migrate import revision_text, revisions_of

Pairs = tuple[tuple[str, Any], ...]

ABLATED = {"lambda_collab": "collab", "lambda_margin": "margin", "lambda_align": "align"}
# They add a model to a run and leave its training alone, so they mark a row and not a recipe.
AVERAGING = (
    "eoa",
    "eoa_start",
    "members",
    "n_converge",
    "n_tolerance",
    "tolerance_ratio",
    "swad_loss",
)
CLEANING = ("clean_labels", "clean_rounds", "clean_action")
# Said elsewhere, or of no effect on any figure.
_NOT_COMPARED = (*NOISE_KEYS, "swad", "resnet18", "resnet50_augmix")
_ARG_DEFAULTS = {
    "holdout_fraction": 0.2,
    "uda_holdout_fraction": 0,
    "task": "domain_generalization",
    "label_column": None,
    "given_splits": False,
    "fixes": None,
}
_DOMAINBED_RECIPE = {"vit": False, "dinov2": False, "vit_attn_tune": False}


@dataclass(frozen=True, order=True)
class Noise:
    """A protocol. ``matrix`` is a short digest of a user's transition matrix.

    ``revision`` is empty for the first. ``rates`` is the JSON of any rates by domain, of which
    ``rate`` is then the highest.
    """

    type: str = "none"
    rate: float = 0.0
    noisy_val: bool = False
    matrix: str = ""
    revision: str = ""
    rates: str = ""

    @classmethod
    def of(cls, hparams: Hparams) -> "Noise":
        if not asks_for_noise(hparams):
            return cls()
        matrix, rate = hparams.get("noise_matrix"), hparams.get("noise_rate", 1)
        rates = (
            {k: float(v) for k, v in sorted(rate.items()) if v} if isinstance(rate, dict) else {}
        )
        return cls(
            "matrix" if matrix else hparams["noise_type"],
            max(rates.values(), default=0) if isinstance(rate, dict) else float(rate),
            hparams.get("noisy_val", False),
            f"{seed_hash(matrix):08x}" if matrix else "",
            rates=json.dumps(rates, ensure_ascii=False) if rates else "",
        )

    @property
    def kind(self) -> str:
        revision = self.revision and f"(revision {self.revision})"
        rates = pairs_text(tuple(json.loads(self.rates or "{}").items()))
        return " ".join(filter(None, [self.type, self.matrix, revision, rates]))

    def __str__(self) -> str:
        text = f"{self.kind} {self.rate:g}" if self.rate else "clean"
        text = self.kind if self.rates else text
        return f"{text} (noisy validation)" if self.noisy_val else text


@dataclass(frozen=True)
class Setting:
    """Everything but the trial, the held-out domain, the seed and the random search's draw.

    Attributes:
        data: the data's fingerprint or, for DomainBed's runs, their ``data_dir``.
        method: the keys of the algorithm and of the callbacks, where they are not the defaults.
        recipe: what all algorithms share, where it is not the paper's recipe.
        revisions: the algorithm's and the judge's, where they are not the first.
    """

    dataset: str
    domains: tuple[str, ...]
    data: str
    algorithm: str
    method: Pairs
    recipe: Pairs
    noise: Noise
    revisions: Pairs = ()

    @property
    def variant(self) -> str:
        """The algorithm or, for an ablation of ProtoCollab, its terms as the paper lists them."""
        off = [name for name, value in self.method if name in ABLATED and value == 0]
        kept = [term for name, term in ABLATED.items() if name not in off]
        return (
            "+".join(["main", *kept]) if off and self.algorithm == "ProtoCollab" else self.algorithm
        )

    @property
    def tuning(self) -> Pairs:
        """The part of ``method`` that :attr:`variant` does not already say."""
        said = () if self.variant == self.algorithm else [(name, 0) for name in ABLATED]
        return tuple(pair for pair in self.method if pair not in said)

    def without(self, pairs: Pairs) -> "Setting":
        method, recipe = (
            tuple(p for p in own if p not in pairs) for own in (self.method, self.recipe)
        )
        return replace(self, method=method, recipe=recipe)


def pairs_text(pairs: Pairs) -> str:
    return ", ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in pairs
    )


def setting_of(run: Record, domains: tuple[str, ...], steps: int) -> tuple[Setting, Pairs]:
    """Return the setting of a summary, or of one of DomainBed's records.

    Also return the searched keys that the run fixed at their defaults. Such a run belongs with
    the plain default run, unless a search with those keys fixed was run as well.
    """
    args, hparams = run["args"], run.get("hparams", {})
    ours = "fingerprint" in run
    members = run.get("members", [])
    algorithm = (members[0]["args"] if members else args)["algorithm"]
    dataset = args["dataset"]
    declared = declared_then(run, algorithm)
    defaults = declared["defaults"]
    given = run.get("overrides", args.get("hparams"))
    given = given if isinstance(given, dict) else parse_overrides(given)
    # Whether a searched key that the user left alone should be at its default.
    at_defaults = ours and not args["hparams_seed"] and algorithm in ALGORITHMS
    if not ours:
        size = 28 if dataset in DATASETS and DATASETS[dataset].small else 224
        hparams = hparams | {"backbone": domainbed_backbone(size, hparams)}

    changed, pinned = {}, {}
    for name, value in (given | hparams).items():
        if name in _NOT_COMPARED or name in declared["ignored"]:
            continue
        if name not in defaults:  # one of DomainBed's that we do not declare
            if value != _DOMAINBED_RECIPE.get(name, None if name in given else value):
                changed[name] = value
        elif name not in declared["searched"]:
            if value != defaults[name]:
                changed[name] = value
        elif name in given or (at_defaults and value != defaults[name]):
            changed[name] = value
            if value == defaults[name] and (ours or name != "batch_size"):
                pinned[name] = value
    if run.get("weights_digest"):
        changed["weights"] = run["weights_digest"]
    if members:
        changed["members"] = _members_text(members)

    def is_method(name: str) -> bool:
        shared = name in SHARED or (name in defaults and name not in declared["own"])
        return not shared and name not in (*_DOMAINBED_RECIPE, "swad_stop")

    recipe = {name: value for name, value in changed.items() if not is_method(name)}
    revisions = {
        part: revision_text(numbers)
        for part, numbers in revisions_of(run).items()
        if numbers != [2 if part == "crop" else 1]
    }
    if "crop" in revisions:  # which all algorithms share
        recipe["crop revision"] = revisions.pop("crop")
    setting = Setting(
        dataset,
        domains,
        run["fingerprint"] if ours else os.path.normpath(args.get("data_dir") or "."),
        args["algorithm"],
        as_pairs({name: value for name, value in changed.items() if is_method(name)}),
        as_pairs(recipe | _schedule(args, steps, ours)),
        replace(Noise.of(hparams), revision=revisions.pop("noise", "")),
        as_pairs({f"{part} revision": text for part, text in revisions.items()}),
    )
    return setting, as_pairs(pinned)


def _schedule(args: Record, steps: int, ours: bool) -> dict[str, Any]:
    info = DATASETS.get(args["dataset"])
    usual = _ARG_DEFAULTS | {
        "harness": "dgproto",
        "steps": info and info.steps,
        "checkpoint_freq": info.checkpoint_freq if ours and info else None,
    }
    found = args | {"harness": "dgproto" if ours else "DomainBed", "steps": steps}
    found["fixes"] = args.get("fixes") and Path(args["fixes"]).name
    return {name: found[name] for name in usual if found.get(name, usual[name]) != usual[name]}


def _members_text(members: list[Record]) -> int | str:
    """Count an ensemble's members; mark a mixed ensemble so that it pools only with its like."""
    kinds = [m["hparams"] | {k: m["args"][k] for k in ("algorithm", "steps")} for m in members]
    # A key that an older release's run lacks was at its default.
    if all(kind.get(name, value) == value for kind in kinds for name, value in kinds[0].items()):
        return len(members)
    asked = [
        [str(m["args"][k]) for k in ("algorithm", "steps", "hparams", "hparams_seed")]
        for m in members
    ]
    return f"{len(members)} mixed {seed_hash(sorted(asked)):08x}"


def as_pairs(values: Mapping[str, Any]) -> Pairs:
    return tuple(
        (name, json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value)
        for name, value in sorted(values.items())
    )
