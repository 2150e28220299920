"""From logits to calibrated probabilities, and to the doubt that an image is of any known class."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from dgproto_algo.detection.class_scores import shuffled

UNKNOWN_SHARE = 0.03  # of the known images that cross-validation puts over a half
MEDIAN_LOG_ODDS = -4.0  # of `unknown`, for their median
COSINE_WEIGHT = 2.0
MAX_REFERENCES = 4096


def fitted_scale(logits: Tensor, targets: Tensor) -> float:
    """Return the factor, one over the temperature, that best predicts ``targets`` ``[N, C]``.

    As in Platt's method, the targets are smoothed by one image's worth, which keeps it finite.
    """
    smoothing = 1 / (len(targets) + 1)

    def loss(log_scale: float) -> float:
        scaled = math.exp(log_scale) * logits.double()
        return F.cross_entropy(scaled, targets.double(), label_smoothing=smoothing).item()

    return math.exp(minimize_scalar(loss, bounds=(-4, 5), options={"xatol": 1e-3}).x)


def reference_of(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean ``[D]`` of training features, and some of them as unit vectors from there."""
    centre = features.mean(dim=0)
    return centre, F.normalize(features[shuffled(len(features))[:MAX_REFERENCES]] - centre)


def familiarity(scores: Tensor, features: Tensor, centre: Tensor, references: Tensor) -> Tensor:
    """Return ``[N]``: the highest class score, plus twice the cosine to the nearest reference."""
    cosine = (F.normalize(features - centre) @ references.T).amax(dim=1)
    return scores.amax(dim=1) + COSINE_WEIGHT * cosine


class Calibration(nn.Module):
    """Maps logits ``[N, C]`` and features ``[N, D]`` to probabilities and ``unknown`` ``[N]``.

    Attributes:
        scale: the factor that calibrates the logits.
        unit: the logits over the class scores that :func:`familiarity` takes.
        threshold, width: where ``unknown`` is a half, and how fast it changes there.
        centre, references: of :func:`reference_of`. Without them, the highest logit is all.
    """

    scale: Tensor
    unit: Tensor
    threshold: Tensor
    width: Tensor
    centre: Tensor
    references: Tensor

    def __init__(self, **values: Tensor | float) -> None:
        super().__init__()
        for name, value in values.items():
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float32))

    @classmethod
    def of_head(cls, usual: Tensor, unit: float, centre: Tensor, references: Tensor) -> Self:
        """``usual`` is the familiarity of known images on which the head was not fitted."""
        return cls(scale=1, unit=unit, centre=centre, references=references, **_limits(usual))

    @classmethod
    def of_validation(cls, logits: Tensor, labels: Tensor) -> Self:
        scale = fitted_scale(logits, F.one_hot(labels, logits.shape[1]))
        return cls(scale=scale, **_limits(logits.amax(dim=1)))

    @property
    def takes_features(self) -> bool:
        return hasattr(self, "references")

    def forward(self, logits: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor]:
        if features is None:
            found = logits.amax(dim=1)
        else:
            found = familiarity(logits / self.unit, features, self.centre, self.references)
        return (self.scale * logits).softmax(dim=1), (
            (self.threshold - found) / self.width
        ).sigmoid()


def _limits(usual: Tensor) -> dict[str, Tensor]:
    threshold = usual.quantile(UNKNOWN_SHARE, interpolation="lower")
    width = ((threshold - usual.median()) / MEDIAN_LOG_ODDS).clamp(min=1e-3)
    return {"threshold": threshold, "width": width}
