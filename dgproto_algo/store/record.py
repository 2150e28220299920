"""A finished run or ensemble: reading its results, and the one writer of them."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from dgproto_algo.caveats import Caveat, from_records
from dgproto_algo.errors import UserError
from dgproto_algo.spec.run import RunSpec, merged_revisions
from dgproto_algo.store import migrate
from dgproto_algo.store.folder import FORMAT, Record, RunFolder, read_json
from dgproto_algo.store.metrics import FIGURES, Outputs, figures_of
from dgproto_algo.text import aligned

_TITLES = {
    "iid": "best validation",
    "last": "last step",
    "swad": "SWAD average",
    "eoa": "moving average",
}


def stored_spec(folder: RunFolder) -> RunSpec | None:
    """Return what the folder's run began as, if it has begun."""
    if not folder.settings.exists():
        return None
    return RunSpec.from_json(migrate.current(read_json(folder.settings)))


@dataclass(frozen=True)
class RunRecord:
    """``summary`` is ``summary.json`` in today's form. ``docs/runs.md`` describes its keys."""

    folder: RunFolder
    summary: Record

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not (folder.done.exists() and folder.summary.exists()):
            raise UserError(f"{folder.path} is not a finished run of dgproto train")
        return cls(folder, migrate.current(read_json(folder.summary)))

    def write(self, outputs: Mapping[str, Outputs]) -> None:
        """Store any logits, by selection, and the summary, and then mark the folder as done."""
        arrays: dict[str, Any] = {}
        for selection, parts in outputs.items():
            for (env, part), (logits, labels) in parts.items():
                arrays |= {f"{selection}/{env}/{part}": logits, f"labels/{env}/{part}": labels}
        if arrays:
            with self.folder.replacing(self.folder.logits) as partial:
                partial.write_bytes(save(arrays, {"dgproto": json.dumps({"format": FORMAT})}))
        self.folder.write_json(self.folder.summary, self.summary)
        self.folder.write_text(self.folder.done, "done")

    @cached_property
    def spec(self) -> RunSpec:
        return RunSpec.from_json(self.summary)

    @property
    def selections(self) -> dict[str, Record]:
        return self.summary["selections"]

    @property
    def default_selection(self) -> str:
        """The average that was asked for, or else the default one, or the selected model."""
        preferred = ["swad", "eoa", "iid", "last", *self.selections]
        if self.selections.get("eoa", {}).get("started") and not self.spec.overrides.get("swad"):
            preferred.insert(0, "eoa")
        return next(name for name in preferred if name in self.selections)

    @property
    def caveats(self) -> list[Caveat]:
        return from_records(self.summary["caveats"])

    @property
    def members(self) -> list[RunSpec]:
        """What each member of an ensemble was, when it was scored."""
        return list(map(RunSpec.from_json, self.summary.get("members", ())))

    def member_folders(self) -> list[RunFolder]:
        paths = [self.folder.path / member["run"] for member in self.summary.get("members", ())]
        return [RunFolder(os.path.normpath(path)) for path in paths]

    def outputs(self, selection: str) -> Outputs:
        """Return the stored logits. An ensemble that averaged no weights has its members' sum."""
        has_own = "members" not in self.summary or "averaged" in self.summary
        return summed_outputs([self.folder] if has_own else self.member_folders(), selection)

    def figures(self, outputs: Outputs) -> Record:
        return figures_of(outputs, self.summary["domains"], self.summary["classes"])

    def with_all_figures(self) -> "RunRecord":
        """Give selections that have plain accuracy alone the others, if the logits are at hand."""
        selections = dict(self.selections)
        for name, chosen in self.selections.items():
            try:
                found = chosen if "id_balanced_acc" in chosen else self.figures(self.outputs(name))
            except UserError:
                continue
            # An ensemble's members may have been retrained.
            if all(found[f"{key}_acc"] == chosen[f"{key}_acc"] for key in FIGURES.values()):
                selections[name] = found | chosen
        return RunRecord(self.folder, self.summary | {"selections": selections})

    def members_retrained(self) -> bool:
        """Say whether an ensemble's members, if they are still at hand, now give another result."""
        ((selection, then),) = self.summary.get("summed_logits", self.selections).items()
        try:
            members = [RunRecord.read(folder).spec for folder in self.member_folders()]
            now = self.figures(summed_outputs(self.member_folders(), selection))
        except UserError:
            return False
        return (
            any(now[key] != value for key, value in then.items())
            or members[0].fingerprint != self.spec.fingerprint
            or merged_revisions(*(member.revisions for member in members)) != self.spec.revisions
        )

    def closing_table(self) -> str:
        columns = {"val_acc": "validation", "id_acc": "ID", "ood_acc": "OOD"}
        if any("id_given_acc" in found for found in self.selections.values()):
            columns |= {"id_acc": "ID, fixed labels", "ood_acc": "OOD, fixed"}
            columns |= {"id_given_acc": "ID, as given", "ood_given_acc": "OOD, as given"}
        rows = [["selection", "", "steps", *columns.values()]]
        for name, found in self.selections.items():
            steps = "-".join(map(str, found.get("steps", [found.get("step", "")])))
            figures = [found[key] for key in columns]
            texts = ["-" if figure is None else f"{100 * figure:.2f}" for figure in figures]
            rows.append([name, _TITLES.get(name, ""), steps, *texts])
        held_out = [self.summary["domains"][env] for env in self.spec.test_envs or ()]
        heading = f"OOD is on {', '.join(held_out)}" if held_out else "no domain is held out"
        notes = [f"Note: {said}." for said in self.caveats]
        return "\n".join([f"Accuracy in %; {heading}", aligned(rows, left=2), *notes])


def summed_outputs(runs: Sequence[RunFolder], selection: str) -> Outputs:
    """Return a selection's stored logits, summed over runs that share their images."""
    found: dict[tuple[int, str], Any] = {}
    for run in runs:
        try:
            arrays = load_file(run.logits)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{run.logits} is missing or damaged: {error}") from error
        for key, logits in arrays.items():
            owner, env, part = key.split("/")
            if owner == selection:
                earlier, _ = found.get((int(env), part), (0, None))
                labels = arrays[f"labels/{env}/{part}"]
                found[int(env), part] = earlier + logits.astype(np.float64), labels
    return found
