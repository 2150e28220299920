"""Domain generalization with noisy labels: ProtoCollab, its baselines and their runner.

The ``domainbed`` hook imports this package at every interpreter start, so names load on first use.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing `typing` would cost more than the rest of the hook
if TYPE_CHECKING:
    from typing import Any

_HOMES = {
    "Algorithm": "dgproto_algo.algorithm",
    "UserError": "dgproto_algo.errors",
    "algorithm_class": "dgproto_algo.algorithm",
    "default_hparams": "dgproto_algo.hparams",
    "load_model": "dgproto_algo.training.loading",
    "random_hparams": "dgproto_algo.hparams",
}


def __getattr__(name: str) -> "Any":
    from importlib import import_module

    from dgproto_algo.catalog import ALGORITHMS

    home = _HOMES.get(name) or ALGORITHMS.get(name)
    if home is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    from dgproto_algo.catalog import ALGORITHMS

    return sorted([*_HOMES, *ALGORITHMS, "__version__"])
