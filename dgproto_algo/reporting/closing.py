"""The table that closes a run."""

from collections.abc import Mapping
from typing import Any

from dgproto_algo.store.migrate import caveats_of
from dgproto_algo.text import aligned

SELECTION_TITLES = {
    "iid": "best validation",
    "last": "last step",
    "swad": "SWAD average",
    "eoa": "moving average",
}


def closing_table(summary: Mapping[str, Any]) -> str:
    rows = [["selection", "", "steps", "validation", "ID", "OOD"]]
    for name, found in summary["selections"].items():
        steps = found.get("steps", [found.get("step", "")])
        figures = [found[key] for key in ("val_acc", "id_acc", "ood_acc")]
        rows.append(
            [name, SELECTION_TITLES.get(name, ""), "-".join(map(str, steps))]
            + ["-" if figure is None else f"{100 * figure:.2f}" for figure in figures]
        )
    held_out = [summary["domains"][env] for env in summary["args"]["test_envs"]]
    heading = f"OOD is on {', '.join(held_out)}" if held_out else "no domain is held out"
    notes = [f"Note: {said}." for said in caveats_of(summary)]
    return "\n".join([f"Accuracy in %; {heading}", aligned(rows, left=2), *notes])
