"""The flags that say how a dataset's labels and splits are given."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

COLUMNS = ("path", "label", "domain", "split", "group", "true_label")


@dataclass(frozen=True, kw_only=True)
class SourceFlags:
    """Each ``*_column`` names a table's column, if it is not the usual one; ``none`` ignores it."""

    manifest: Sequence[str] = ()
    path_column: str | None = None
    label_column: str | None = None
    domain_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    true_label_column: str | None = None
    given_splits: bool = False
    fixes: str | None = None

    def column(self, name: str) -> str | None:
        return getattr(self, f"{name}_column")

    def source_flags(self) -> dict[str, Any]:
        """Return those that are set."""
        return {name: value for name in SOURCE_FLAGS if (value := getattr(self, name))}


SOURCE_FLAGS = [field.name for field in dataclasses.fields(SourceFlags)]
