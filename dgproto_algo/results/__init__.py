"""Model selection, tables and plots. Nothing here imports torch."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Offer ``collect`` without loading the tables' code before it is needed."""
    if name != "collect":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dgproto_algo.results.report import collect

    return collect
