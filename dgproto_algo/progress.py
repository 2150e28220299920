"""Progress bars, which go to the terminal and stay out of a run's log files."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str, **options: Any) -> "tqdm[Any]":
    """Return a bar with the time left. Into a pipe or a batch job's log it redraws rarely."""
    stream = getattr(sys.stderr, "terminal", sys.stderr)
    live = hasattr(stream, "isatty") and stream.isatty()
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        file=stream,
        mininterval=0.2 if live else 5,
        smoothing=0,  # the mean since the start, which includes the pauses for evaluation
        dynamic_ncols=live,
        **options,
    )
