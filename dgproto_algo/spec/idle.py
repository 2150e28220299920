"""Refuse a setting that would have no effect."""

import itertools
from collections.abc import Sequence

from dgproto_algo.errors import UserError
from dgproto_algo.spec import registry
from dgproto_algo.spec.owners import callback_hparams, hparams_of
from dgproto_algo.spec.recipes import RECIPES
from dgproto_algo.spec.resolve import declared_values
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.spec.shared import KEYS_WITHOUT_STEPS

# The keys that only shape a term, by the weight or the share that turns it off at 0.
_SHAPING = {
    "lambda_margin": ("margin", "top_k"),
    "lambda_collab": ("lambda_neg", "percentile", "neg_loss", "attention_grad"),
    "lambda_neg": ("neg_loss",),
    "elr_lambda": ("elr_beta",),
    "sce_beta": ("sce_log_zero",),
    "miro_lambda": ("miro_lr_mult",),
    "mixstyle_p": ("mixstyle_alpha",),
    "cutmix_prob": ("cutmix_beta",),
    "forget_rate": ("forget_ramp",),
    "dividemix_warmup": ("dividemix_entropy",),
}


def refuse_idle(specs: Sequence[RunSpec]) -> None:
    """Refuse a key that is idle in every run that sets it. A grid may set one for some only."""
    idle, used = {}, set()
    for spec in specs:
        reasons = _reasons(spec)
        for key in _asked(spec):
            if reasons.get(key):
                idle[key] = reasons[key]
            else:
                used.add(key)
    for key in sorted(idle.keys() - used):
        raise UserError(f"{key} would have no effect, as {idle[key]}; change that, or drop {key}")


def _asked(spec: RunSpec) -> list[str]:
    """Return the keys that ask for more than a default, a recipe's value, or nothing."""
    usual = declared_values(spec.algorithm, spec.dataset)
    for recipe in itertools.chain(*RECIPES.values()):
        if recipe.hparams.keys() <= spec.overrides.keys():
            usual |= recipe.hparams
    return [key for key, value in spec.overrides.items() if value and value != usual.get(key)]


def _reasons(spec: RunSpec) -> dict[str, str]:
    hparams, keys = spec.hparams, hparams_of(spec.algorithm)
    found = {name: key.idle(hparams) for name, key in keys.items() if key.idle}
    for weight, shaping in _SHAPING.items():
        if hparams.get(weight) == 0:
            found |= dict.fromkeys(shaping, f"{weight} is 0")
    if not spec.steps:
        found |= dict.fromkeys(hparams.keys() - KEYS_WITHOUT_STEPS, "no step is taken")
    if hparams["eoa_start"] >= spec.steps:
        found["eoa_start"] = "the run ends before it"
    for callback in registry.callback_classes():
        if callback.switch and not hparams[callback.switch]:
            found |= dict.fromkeys(callback_hparams(callback), f"{callback.switch} is off")
    if not hparams["noise_rate"] and "noise_rate" not in spec.overrides:
        found["noisy_val"] = "there is no noise_rate"
    if hparams["backbone"] in ("mnist_cnn", "digits_cnn"):
        found["resnet_dropout"] = f"{hparams['backbone']} has no dropout"
    if hparams["freeze_until"] == "all" and registry.has_algorithm(spec.algorithm):
        losses = vars(registry.algorithm_class(spec.algorithm)).get("backbone_losses", ())
        found |= dict.fromkeys(losses, "its loss trains the backbone alone, which is frozen")
    return found
