"""Named sets of settings. A run records the values, so tables do not depend on the name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dgproto_algo.errors import unknown
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.spec.shared import KEYS_WITHOUT_STEPS

STRONG_BACKBONE: Hparams = {"backbone": "facebook/dinov2-small", "precision": "auto"}
FROZEN: Hparams = {"freeze_until": "all", "map_size": 1, "data_augmentation": False}
_NAME_A_BACKBONE = {
    *("backbone", "resnet18", "resnet50_augmix"),
    *("weights", "pretrained", "freeze_until"),
}


@dataclass(frozen=True)
class Recipe:
    """Hyper-parameters and flags, which give way to the user's."""

    hparams: Mapping[str, Any]
    flags: Mapping[str, Any] = field(default_factory=dict)


# docs/trust.md and docs/comparison.md have the evidence for each part.
BY_STEPS = Recipe(
    {"clean_labels": True, "clean_action": "relabel", "eoa": True, "swad_loss": "error"}
)
_FINE_TUNING = Recipe(
    {**BY_STEPS.hparams, "clean_backbone": STRONG_BACKBONE["backbone"]}, {"algorithm": "GCE"}
)
_HEAD_BY_STEPS = Recipe(
    STRONG_BACKBONE | FROZEN | {"lr": 2e-3, "weight_decay": 0.03, **BY_STEPS.hparams},
    {"steps": 501},
)
FITTED_HEAD = Recipe(
    STRONG_BACKBONE | FROZEN | {"clean_labels": True, "fit_head": True, "swad": False}, {"steps": 0}
)
LANGUAGE_BACKBONE: Hparams = {
    "backbone": "google/siglip-base-patch16-224+facebook/dinov2-small",
    "use_names": True,
}
_NAMED_BY_STEPS, _NAMED_HEAD = (
    Recipe({**each.hparams, **LANGUAGE_BACKBONE}, each.flags)
    for each in (_HEAD_BY_STEPS, FITTED_HEAD)
)
# The forms: any for the user's own backbone, then for a head that takes steps, and a fitted one.
RECIPES: dict[str, tuple[Recipe, ...]] = {
    "robust": (BY_STEPS, _FINE_TUNING, _HEAD_BY_STEPS, FITTED_HEAD),
    "language": (_NAMED_BY_STEPS, _NAMED_HEAD),
}


def check_recipe(name: object) -> None:
    if not isinstance(name, str) or name not in RECIPES:
        raise unknown("recipe", str(name), RECIPES)


def recipe_for(
    name: str, overrides: Hparams, flags: Mapping[str, Any], keeps_backbone: bool
) -> Recipe:
    """Return the form of a recipe that leaves the user's own keys and ``flags`` their effect.

    ``keeps_backbone`` says that the dataset's usual one is to be trained.
    """
    check_recipe(name)
    *by_steps, head_by_steps, fitted_head = RECIPES[name]
    if flags.get("steps") == 0:
        return fitted_head
    if by_steps and keeps_backbone:
        return BY_STEPS
    if by_steps and overrides.keys() & _NAME_A_BACKBONE:
        return _FINE_TUNING if _takes_outside_features(overrides) else BY_STEPS
    is_scheduled = flags.get("steps") or flags.get("checkpoint_freq") or flags.get("hparams_seed")
    is_erm = flags.get("algorithm") in (None, "ERM")
    if is_scheduled or not is_erm or overrides.keys() - KEYS_WITHOUT_STEPS:
        return head_by_steps
    return fitted_head


def _takes_outside_features(overrides: Hparams) -> bool:
    """Published weights that train would memorise wrong labels, so frozen ones check those.

    A user's own weights may know the data better, and a run from scratch wants no outside help.
    """
    is_published = overrides.get("pretrained", True) and not overrides.get("weights")
    if not is_published or overrides.get("backbone") in ("mnist_cnn", "digits_cnn"):
        return False
    return overrides.get("freeze_until") != "all" and "clean_rounds" not in overrides
