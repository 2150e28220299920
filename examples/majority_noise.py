"""A noise type: a share of each domain's images get the label of its largest class.

    dgproto train --plugin majority_noise.py \\
        --hparams '{"noise_type": "to_majority", "noise_rate": 0.3}'
"""

import numpy as np

from noise_protocols import register_noise


@register_noise("to_majority")
def to_majority(labels, num_classes, rate, rng):
    majority = np.bincount(labels, minlength=num_classes).argmax()
    others = rng.permutation(np.flatnonzero(labels != majority))
    labels[others[: round(rate * len(labels))]] = majority
    return labels
