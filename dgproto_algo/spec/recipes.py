"""Named sets of hyper-parameters. A run records the values, so tables do not depend on the name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dgproto_algo.errors import unknown
from dgproto_algo.hparams.spec import Hparams


@dataclass(frozen=True)
class Recipe:
    algorithm: str
    hparams: Mapping[str, Any]

    def under(self, overrides: Mapping[str, Any]) -> Hparams:
        return {**self.hparams, **overrides}


# docs/comparison.md has the evidence for each part.
RECIPES = {
    "robust": Recipe(
        "ERM", {"clean_labels": True, "clean_action": "relabel", "eoa": True, "swad_loss": "error"}
    ),
}


def find_recipe(name: object) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        raise unknown("recipe", str(name), RECIPES)
    return RECIPES[name]
