"""Cells as tidy rows, one for each result and traceable to its runs."""

import io
import json
from typing import Any

from dgproto_algo.reporting.cells import Row
from dgproto_algo.reporting.edges import edges_text
from dgproto_algo.reporting.naming import method_label
from dgproto_algo.reporting.significance import Difference
from dgproto_algo.spec.shared import shared_defaults
from dgproto_algo.text import write_csv


def _difference(name: str, gap: Difference | None) -> dict[str, Any]:
    parts = {name: "mean", f"{name}_low": "low", f"{name}_high": "high", f"{name}_n": "n"}
    return {column: gap and getattr(gap, part) for column, part in parts.items()}


def _comparison(row: Row, domain: str | None) -> dict[str, Any]:
    baseline, gap, p_value = row.versus.get(domain) or (None, None, None)
    tests = {"p_value": p_value, "p_uncorrected": gap and gap.p}
    return {"baseline": baseline, **_difference("vs_baseline", gap), **tests}


def tidy_rows(row: Row, spread: str) -> list[dict[str, Any]]:
    setting, sources = row.setting, {row.target(each): row.source(each) for each in row.held_out}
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
            **_difference("vs_erm", row.difference("vs_erm", domain)),
            **_difference("drop", row.difference("drop", domain)),
            "backbone": recipe.get("backbone", shared_defaults(setting.dataset)["backbone"]),
            "data": setting.data,
            "method": dict(setting.method),
            "recipe": recipe,
            "missing": cell.missing,
            "caveats": [*row.caveats, *filter(None, [edges_text(row.edges)])],
            "trials": {str(trial): value for trial, value in cell.trials.items()},
            "runs": [run for runs in cell.runs.values() for run in runs],
            "noise_matrix": setting.noise.matrix,
            **_difference("vs_plain", row.difference("vs_plain", domain)),
            "revisions": dict(setting.revisions)
            | ({"noise revision": setting.noise.revision} if setting.noise.revision else {}),
            "name": row.name,
            "source": sources.get(domain or ""),
            "outside_knowledge": row.outside_knowledge,
            **(_comparison(row, domain) if row.baseline else {}),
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
