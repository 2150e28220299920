"""What a run's hyper-parameters were declared as. Tables go by that, and never by today's code."""

import functools
import json
from collections.abc import Collection, Mapping
from importlib import resources
from typing import Any

from dgproto_algo.spec.owners import common_hparams, hparams_of
from dgproto_algo.spec.shared import SHARED
from dgproto_algo.store.record import Declared


def declared_now(algorithm: str, dataset: str, ignored: Collection[str] = ()) -> Declared:
    """An algorithm's own default for a shared key counts as a change, unless it is searched."""
    keys, common = hparams_of(algorithm), common_hparams()
    keys |= {name: hparam for name, hparam in common.items() if not hparam.search}
    variants = {name: hparam.variant(algorithm, dataset) for name, hparam in keys.items()}
    return {
        "defaults": {name: variant.default for name, variant in variants.items()},
        "searched": [name for name, variant in variants.items() if variant.search],
        "own": [name for name in keys if name not in SHARED],
        "ignored": sorted(ignored),
    }


def declared_then(run: Mapping[str, Any], algorithm: str) -> Declared:
    return run.get("declared") or _first_release(algorithm, run["args"]["dataset"])


@functools.cache
def _first_release(algorithm: str, dataset: str) -> Declared:
    """Runs that record no declarations, DomainBed's too, go by those of the first release."""
    table = json.loads(resources.files(__package__).joinpath("first_defaults.json").read_bytes())
    keys = {name: key for name, key in table.items() if key["algorithm"] in (None, algorithm)}
    variants = {
        name: next((v for v in key["variants"] if {algorithm, dataset} & {*v["names"]}), key)
        for name, key in keys.items()
    }
    return {
        "defaults": {name: variant["default"] for name, variant in variants.items()},
        "searched": [name for name, variant in variants.items() if variant["searched"]],
        "own": [name for name, key in keys.items() if key["own"]],
        "ignored": [n for n, key in table.items() if n not in keys and not key["domainbeds"]],
    }
