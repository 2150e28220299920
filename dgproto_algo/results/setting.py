"""What a run is a measurement of. Only runs of one setting ever share a cell of a table."""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dgproto_algo.catalog import ALGORITHMS, DATASETS
from dgproto_algo.hparams import HPARAMS, Hparams, Scope, parse_overrides, seed_hash
from dgproto_algo.hparams.declarations import NOISE_KEYS
from dgproto_algo.hparams.resolve import (
    asks_for_noise,
    declared_values,
    domainbed_backbone,
    search_seed,
)
from dgproto_algo.results.provenance import revision_text, revisions_of
from dgproto_algo.results.runfiles import Record

Pairs = tuple[tuple[str, Any], ...]

ABLATED = {"lambda_collab": "collab", "lambda_margin": "margin", "lambda_align": "align"}
# They add a model to a run and leave its training alone, so they mark a row and not a recipe.
AVERAGING = ("eoa", "eoa_start", "members", "n_converge", "n_tolerance", "tolerance_ratio")
CLEANING = ("clean_labels", "clean_rounds", "clean_action")
# Said elsewhere, or of no effect on any figure.
_NOT_COMPARED = (*NOISE_KEYS, "swad", "resnet18", "resnet50_augmix")
_ARG_DEFAULTS = {
    "holdout_fraction": 0.2,
    "uda_holdout_fraction": 0,
    "task": "domain_generalization",
}
_DOMAINBED_RECIPE = {"vit": False, "dinov2": False, "vit_attn_tune": False}


@dataclass(frozen=True, order=True)
class Noise:
    """A protocol. ``matrix`` is a short digest of a user's transition matrix.

    ``revision`` is empty for the first.
    """

    type: str = "none"
    rate: float = 0.0
    noisy_val: bool = False
    matrix: str = ""
    revision: str = ""

    @classmethod
    def of(cls, hparams: Hparams) -> "Noise":
        if not asks_for_noise(hparams):
            return cls()
        matrix = hparams.get("noise_matrix")
        return cls(
            "matrix" if matrix else hparams["noise_type"],
            float(hparams.get("noise_rate", 1)),
            hparams.get("noisy_val", False),
            f"{seed_hash(matrix):08x}" if matrix else "",
        )

    @property
    def kind(self) -> str:
        revision = self.revision and f"(revision {self.revision})"
        return " ".join(filter(None, [self.type, self.matrix, revision]))

    def __str__(self) -> str:
        text = f"{self.kind} {self.rate:g}" if self.rate else "clean"
        return f"{text} (noisy validation)" if self.noisy_val else text


@dataclass(frozen=True)
class Setting:
    """Everything but the trial, the held-out domain, the seed and the random search's draw.

    Attributes:
        data: the data's fingerprint or, for DomainBed's runs, their ``data_dir``.
        method: the algorithm's own keys and those of cleaning, where they are not the defaults.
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
    defaults = _declared(algorithm, dataset, None)
    drawn = _declared(
        algorithm, dataset, search_seed(int(args["hparams_seed"]), int(args["trial_seed"]))
    )
    given = args.get("hparams")
    given = given if isinstance(given, dict) else parse_overrides(given)
    if not ours:
        size = 28 if dataset in DATASETS and DATASETS[dataset].small else 224
        hparams = hparams | {"backbone": domainbed_backbone(size, hparams)}

    changed, pinned = {}, {}
    for name, value in (given | hparams).items():
        hparam = HPARAMS.get(name)
        # In DomainBed's sweeps every algorithm is handed the keys of ours, to no effect.
        not_its_own = hparam and name not in defaults and hparam.scope != Scope.DOMAINBED
        if name in _NOT_COMPARED or not_its_own:
            continue
        if hparam is None or name not in defaults:  # one of DomainBed's that we do not declare
            if value != _DOMAINBED_RECIPE.get(name, None if name in given else value):
                changed[name] = value
        elif hparam.variant(algorithm, dataset).search is None:
            if value != defaults[name]:
                changed[name] = value
        elif name in given or (value != drawn[name] and _predictable(name, algorithm, ours)):
            changed[name] = value
            if value == defaults[name] and (ours or name != "batch_size"):
                pinned[name] = value
    if run.get("weights_digest"):
        changed["weights"] = run["weights_digest"]
    if members:
        changed["members"] = _members_text(members, dataset)

    def is_method(name: str) -> bool:
        if name in HPARAMS:
            return name in AVERAGING + CLEANING or HPARAMS[name].algorithm is not None
        return name not in _DOMAINBED_RECIPE

    recipe = {name: value for name, value in changed.items() if not is_method(name)}
    revisions = {
        part: revision_text(numbers)
        for part, numbers in revisions_of(run).items()
        if numbers != [1]
    }
    setting = Setting(
        dataset,
        domains,
        run["fingerprint"] if ours else os.path.normpath(args.get("data_dir") or "."),
        args["algorithm"],
        _pairs({name: value for name, value in changed.items() if is_method(name)}),
        _pairs(recipe | _schedule(args, steps, ours)),
        replace(Noise.of(hparams), revision=revisions.pop("noise", "")),
        _pairs({f"{part} revision": text for part, text in revisions.items()}),
    )
    return setting, _pairs(pinned)


@functools.cache
def _declared(algorithm: str, dataset: str, seed: int | None) -> Hparams:
    return declared_values(algorithm, dataset, seed)


def _predictable(name: str, algorithm: str, ours: bool) -> bool:
    """Say whether we know what a run draws for this key, and so can tell that it was changed."""
    return algorithm in ALGORITHMS and (ours or HPARAMS[name].scope != Scope.DOMAINBED)


def _schedule(args: Record, steps: int, ours: bool) -> dict[str, Any]:
    info = DATASETS.get(args["dataset"])
    usual = _ARG_DEFAULTS | {
        "harness": "dgproto",
        "steps": info and info.steps,
        "checkpoint_freq": info.checkpoint_freq if ours and info else None,
    }
    found = args | {"harness": "dgproto" if ours else "DomainBed", "steps": steps}
    return {name: found[name] for name in usual if found.get(name, usual[name]) != usual[name]}


def _members_text(members: list[Record], dataset: str) -> int | str:
    """Count an ensemble's members; mark a mixed ensemble so that it pools only with its like."""
    kinds = [  # with the defaults of the keys that an older release's run lacks
        (args["algorithm"], args["steps"], _declared(args["algorithm"], dataset, None) | hparams)
        for args, hparams in ((m["args"], m["hparams"]) for m in members)
    ]
    if all(kind == kinds[0] for kind in kinds):
        return len(members)
    asked = [
        [str(m["args"][k]) for k in ("algorithm", "steps", "hparams", "hparams_seed")]
        for m in members
    ]
    return f"{len(members)} mixed {seed_hash(sorted(asked)):08x}"


def _pairs(values: Mapping[str, Any]) -> Pairs:
    return tuple(
        (name, json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value)
        for name, value in sorted(values.items())
    )
