"""Hyper-parameters: their declarations, defaults, random draws and validation. No torch here."""

from dgproto_algo.hparams.resolve import (
    backbone_name,
    complete,
    default_hparams,
    parse_overrides,
    random_hparams,
    resolve,
)
from dgproto_algo.hparams.spec import Hparams, Scope, seed_hash
from dgproto_algo.moved import forwarding

__getattr__ = forwarding(__name__)

__all__ = [
    "HPARAMS",
    "Hparams",
    "Scope",
    "backbone_name",
    "complete",
    "default_hparams",
    "parse_overrides",
    "random_hparams",
    "resolve",
    "seed_hash",
]
