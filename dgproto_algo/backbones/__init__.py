"""Networks that turn images into feature maps, and the classifier that follows them."""

from dgproto_algo.backbones.base import Backbone, live_batch_norms, pool
from dgproto_algo.backbones.build import build_backbone, build_classifier, starts_pretrained

__all__ = [
    "Backbone",
    "build_backbone",
    "build_classifier",
    "live_batch_norms",
    "pool",
    "starts_pretrained",
]
