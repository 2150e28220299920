"""Cells as tidy rows, one for each result and traceable to its runs."""

import io
import json
from typing import Any

from dgproto_algo.reporting.cells import Row
from dgproto_algo.reporting.tables import method_label
from dgproto_algo.spec.shared import shared_defaults
from dgproto_algo.text import write_csv


def _difference(row: Row, name: str, domain: str | None) -> dict[str, Any]:
    gap = row.difference(name, domain)
    parts = {name: "mean", f"{name}_low": "low", f"{name}_high": "high", f"{name}_n": "n"}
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
            **_difference(row, "vs_erm", domain),
            **_difference(row, "drop", domain),
            "backbone": recipe.get("backbone", shared_defaults(setting.dataset)["backbone"]),
            "data": setting.data,
            "method": dict(setting.method),
            "recipe": recipe,
            "missing": cell.missing,
            "caveats": row.caveats,
            "trials": {str(trial): value for trial, value in cell.trials.items()},
            "runs": [run for runs in cell.runs.values() for run in runs],
            "noise_matrix": setting.noise.matrix,
            **_difference(row, "vs_plain", domain),
            "revisions": dict(setting.revisions)
            | ({"noise revision": setting.noise.revision} if setting.noise.revision else {}),
        }
        for domain, cell in [*row.by_domain.items(), (None, row.average)]
    ]


def as_csv(records: list[dict[str, Any]]) -> str:
    """Lists and mappings become JSON."""

    def flat(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    lines = [list(map(flat, record.values())) for record in records]
    write_csv(text := io.StringIO(), list(records[0]) if records else [], lines)
    return text.getvalue()
