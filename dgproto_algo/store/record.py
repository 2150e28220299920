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
from dgproto_algo.store.folder import FORMAT, DamagedError, Record, RunFolder, read_json
from dgproto_algo.store.metrics import METRIC_PREFIXES, Outputs, metrics_of


def stored_spec(folder: RunFolder) -> RunSpec | None:
    """Return the settings of the run in this folder, or None if none has started there."""
    if not folder.settings.exists():
        return None
    return RunSpec.from_json(migrate.current(read_json(folder.settings)))


@dataclass(frozen=True)
class RunRecord:
    """A finished run or ensemble: its folder, and its ``summary.json`` in today's form."""

    folder: RunFolder
    summary: Record

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Read and migrate the folder's summary. Raise ``UserError`` if the run is not finished."""
        if folder.done.exists() and folder.settings.exists() and not folder.summary.exists():
            raise DamagedError(f"{folder.summary} is missing")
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
        """The run's settings, as its summary stores them."""
        return RunSpec.from_json(self.summary)

    @property
    def selections(self) -> dict[str, Record]:
        """The metrics of each selected model, by its name, such as ``iid`` or ``swad``."""
        return self.summary["selections"]

    @property
    def default_selection(self) -> str:
        """The name of the selection that predicts: a weight average if found, or else ``iid``."""
        preferred = ["swad", "eoa", "iid", "last", *self.selections]
        if self.selections.get("swad", {}).get("converged") is False:
            preferred.insert(0, "iid")
        if self.selections.get("eoa", {}).get("started") and not self.spec.overrides.get("swad"):
            preferred.insert(0, "eoa")
        return next(name for name in preferred if name in self.selections)

    @property
    def caveats(self) -> list[Caveat]:
        """The warnings that the run recorded about its results."""
        return from_records(self.summary["caveats"])

    @property
    def members(self) -> list[RunSpec]:
        """The settings that an ensemble's member runs had when it was scored; empty for a run."""
        return list(map(RunSpec.from_json, self.summary.get("members", ())))

    def member_folders(self) -> list[RunFolder]:
        """Return the folders of an ensemble's member runs; none for a single run."""
        paths = [self.folder.path / member["run"] for member in self.summary.get("members", ())]
        return [RunFolder(os.path.normpath(path)) for path in paths]

    def outputs(self, selection: str) -> Outputs:
        """Return a selection's stored logits and labels, by domain and part.

        An ensemble that averaged no weights gives the sum of its members' logits.
        """
        has_logits = "members" not in self.summary or "averaged" in self.summary
        return summed_outputs([self.folder] if has_logits else self.member_folders(), selection)

    def metrics(self, outputs: Outputs) -> Record:
        """Return the validation, ID and OOD metrics of these logits, by the run's class names."""
        return metrics_of(outputs, self.summary["domains"], self.summary["classes"])

    def with_all_metrics(self) -> "RunRecord":
        """Return a copy in which older selections gain missing metrics from the stored logits."""
        selections = dict(self.selections)
        for name, stored in self.selections.items():
            try:
                full = stored if "id_images" in stored else self.metrics(self.outputs(name))
            except UserError:
                continue
            # An ensemble's members may have been retrained.
            if all(full[f"{key}_acc"] == stored[f"{key}_acc"] for key in METRIC_PREFIXES.values()):
                selections[name] = full | stored
        return RunRecord(self.folder, self.summary | {"selections": selections})

    def members_retrained(self) -> bool:
        """Say whether an ensemble's readable members now differ in result, data or revision."""
        ((selection, stored),) = self.summary.get("summed_logits", self.selections).items()
        try:
            members = [RunRecord.read(folder).spec for folder in self.member_folders()]
            now = self.metrics(summed_outputs(self.member_folders(), selection))
        except UserError:
            return False
        return (
            any(now[key] != value for key, value in stored.items())
            or members[0].fingerprint != self.spec.fingerprint
            or merged_revisions(*(member.revisions for member in members)) != self.spec.revisions
        )


def summed_outputs(runs: Sequence[RunFolder], selection: str) -> Outputs:
    """Return a selection's stored logits, summed over runs of the same images, and the labels."""
    sums: dict[tuple[int, str], Any] = {}
    for run in runs:
        try:
            arrays = load_file(run.logits)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{run.logits} is missing or damaged: {error}") from error
        for key, logits in arrays.items():
            owner, env, part = key.split("/")
            if owner == selection:
                earlier, _ = sums.get((int(env), part), (0, None))
                labels = arrays[f"labels/{env}/{part}"]
                sums[int(env), part] = earlier + logits.astype(np.float64), labels
    return sums
