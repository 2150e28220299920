"""The tables of finished runs, for Python."""

import os
from collections.abc import Sequence

import pandas

from dgproto_algo.reporting.report import Report
from dgproto_algo.reporting.tables import Style


def collect(
    *input_dirs: str | os.PathLike[str],
    selections: Sequence[str] | None = None,
    spread: str = "domainbed",
    tune: Sequence[str] = (),
) -> pandas.DataFrame:
    """Return the results as tidy rows, with the columns of ``--format csv``."""
    return pandas.DataFrame(Report.of(input_dirs, selections, Style(spread), tune=tune).records())
