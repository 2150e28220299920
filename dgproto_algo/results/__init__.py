"""Run files, model selection, tables and plots. Nothing here imports torch."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Offer ``collect`` without making every user of the run files load the tables' code."""
    if name != "collect":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dgproto_algo.results.report import collect

    return collect
