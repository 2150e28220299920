"""Domain generalization with noisy labels: ProtoCollab, its baselines and their runner.

The ``domainbed`` hook imports this package at every interpreter start, so names load on first use.
``docs/api.md`` lists them.
"""

import sys

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing `typing` would cost more than the rest of the hook
if TYPE_CHECKING:
    from typing import Any

_HOMES = {
    "Algorithm": "algorithm",
    "Batch": "batch",
    "Callback": "training.callback",
    "Choice": "training.callback",
    "Hparam": "hparams.spec",
    "UserError": "errors",
    "algorithm_class": "algorithm",
    "audit": "api",
    "default_hparams": "hparams",
    "find_wrong_labels": "cleaning.arrays",
    "load_model": "inference.loading",
    "load_plugins": "plugins",
    "random_hparams": "hparams",
    "register_algorithm": "registry",
    "register_callback": "registry",
    "register_dataset": "registry",
    "train": "api",
}


def __getattr__(name: str) -> "Any":
    from importlib import import_module

    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name not in import_module(f"{__name__}.catalog").ALGORITHMS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.registry").find_algorithm(name)


def __dir__() -> list[str]:
    from dgproto_algo.catalog import ALGORITHMS

    return sorted([*_HOMES, *ALGORITHMS, "__version__"])


class _OldPaths:
    """Asked last, for modules that no other finder has."""

    def find_spec(self, name: str, *_: object) -> "Any":
        if name.startswith("dgproto_algo."):
            from dgproto_algo.moved import find_spec

            return find_spec(name)


sys.meta_path.append(_OldPaths())
