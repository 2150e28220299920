"""Apply a run's noise settings to its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dgproto_algo.caveats import Caveat, caveat, noise_far_from
from dgproto_algo.data.dataset import DomainData, Indices, Pixels
from dgproto_algo.errors import UserError, unknown
from dgproto_algo.hparams.spec import seed_hash
from noise_protocols import corrupt_labels, instance_scores

THUMBNAIL = 32  # the side at which instance noise sees an image, whatever the run's image_size

Rate = float | Mapping[str, float]


def rate_in(rate: Rate, domain: str) -> float:
    return rate.get(domain, 0.0) if isinstance(rate, Mapping) else rate


def check_rate_names(rate: Rate, domains: Sequence[str]) -> None:
    for name in rate if isinstance(rate, Mapping) else ():
        if name not in domains:
            raise unknown("noise_rate domain", name, domains)


def check_real_rate(
    rate: Rate, sizes: Mapping[str, int], real: float, by_true_label: bool = False
) -> None:
    """Compare ``rate`` with the ``real`` share of wrong labels in training sets of these sizes."""
    if isinstance(rate, Mapping):
        rate = sum(rate_in(rate, name) * size for name, size in sizes.items()) / sum(sizes.values())
        if not rate:
            caveat("noise_rate names no source domain, so no label is changed")
    if by_true_label and real:
        caveat(Caveat("by true_label, the share of wrong training labels is", share=real))
    elif far := noise_far_from(rate, real):
        caveat(far)


@dataclass(frozen=True)
class Corruption:
    data: DomainData
    hparams: Mapping[str, Any]
    trial_seed: int

    @cached_property
    def thumbnails(self) -> Pixels:
        anew = self.data.decoded_anew
        return anew(side=THUMBNAIL) if anew else self.data.pixels

    def labels(self, env: int, indices: Indices, seed: int) -> Indices:
        """Return the noisy labels of some images of one domain."""
        hp, labels, classes = self.hparams, self.data.labels[indices], len(self.data.classes)
        rate, scores = rate_in(hp["noise_rate"], self.data.domains[env]), None
        if not rate or not len(indices):
            return labels
        if hp["noise_type"] == "instance":
            projections = seed_hash(self.trial_seed, "instance")  # one for all domains and parts
            scores = instance_scores(self.thumbnails[indices], labels, classes, projections) / 255
        try:
            kind, matrix = hp["noise_type"], hp.get("noise_matrix")
            return corrupt_labels(labels, classes, kind, rate, seed, matrix=matrix, scores=scores)
        except ValueError as error:  # of a plugin's noise
            raise UserError(str(error)) from error
