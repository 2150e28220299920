"""Cells as tidy rows, one for each figure and traceable to its runs."""

import json
from typing import Any

from dgproto_algo.reporting.cells import Difference, Row
from dgproto_algo.reporting.tables import method_label
from dgproto_algo.spec.shared import shared_defaults


def _difference(prefix: str, gap: Difference | None) -> dict[str, Any]:
    parts = {prefix: "mean", f"{prefix}_low": "low", f"{prefix}_high": "high", f"{prefix}_n": "n"}
    return {column: gap and getattr(gap, part) for column, part in parts.items()}


def tidy_rows(row: Row, spread: str) -> list[dict[str, Any]]:
    setting = row.setting
    recipe = dict(setting.recipe)
    return [
        {
            "dataset": setting.dataset,
            "algorithm": setting.algorithm,
            "label": method_label(setting),
            "noise_type": setting.noise.type,
            "noise_rate": json.loads(setting.noise.rates or "{}") or setting.noise.rate,
            "noisy_val": setting.noise.noisy_val,
            "selection": row.selection,
            "metric": row.metric,
            "domain": "Avg" if domain is None else domain,
            "is_average": domain is None,
            "mean": cell.mean,
            "spread": cell.spread(spread),
            "spread_kind": spread,
            "n": len(cell.trials),
            **_difference("vs_erm", cell.versus_erm),
            **_difference("drop", cell.drop),
            "backbone": recipe.get("backbone", shared_defaults(setting.dataset)["backbone"]),
            "data": setting.data,
            "method": dict(setting.method),
            "recipe": recipe,
            "missing": cell.missing,
            "caveats": row.caveats,
            "trials": {str(trial): value for trial, value in cell.trials.items()},
            "runs": [run for runs in cell.runs.values() for run in runs],
            "noise_matrix": setting.noise.matrix,
            **_difference("vs_plain", cell.versus_plain),
            "revisions": dict(setting.revisions)
            | ({"noise revision": setting.noise.revision} if setting.noise.revision else {}),
        }
        for domain, cell in row.cells().items()
    ]


def flat(value: Any) -> Any:
    """Return a value that fits one field of a CSV file: lists and mappings as JSON."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
