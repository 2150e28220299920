"""What ``dgproto check`` says of a dataset."""

import hashlib
from collections import defaultdict

import numpy as np

from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.splits import Splits, real_noise_rate
from dgproto_algo.errors import some
from dgproto_algo.text import aligned

_PART_NAMES = {"in": "training", "val": "validation", "id": "ID test"}
_BATCH = 256


def count_table(data: DomainData) -> str:
    labels = [data.labels[span[data.kept[span]]] for span in data.spans]
    counts = np.array([np.bincount(own, minlength=len(data.classes)) for own in labels])
    lines = [*zip(data.classes, counts.T, strict=True), ("all", counts.sum(axis=1))]
    body = [[name, *(f"{count:,}" for count in [*row, row.sum()])] for name, row in lines]
    return aligned(
        [["class", *(f"{i}: {name}" for i, name in enumerate(data.domains)), "all"], *body]
    )


def split_counts(data: DomainData, splits: Splits) -> str:
    counts = [
        f"{sum(len(splits.parts[key]) for key in splits.of_sources(part)):,} {name}"
        for part, name in _PART_NAMES.items()
    ]
    text = f"With no domain held out: {', '.join(counts)}"
    if data.true_labels is not None:
        text += f"\nWrong training labels, by true_label: {real_noise_rate(splits, data):.1%}"
    return text


def identical_images(data: DomainData) -> list[list[int]]:
    """Group the images with the same size and the same pixels, whatever their file format."""
    groups = defaultdict(list)
    for start in range(0, len(data.labels), _BATCH):
        indices = np.arange(start, min(start + _BATCH, len(data.labels)))
        for index, pixels in zip(indices.tolist(), data.pixels[indices], strict=True):
            if not data.kept[index]:
                continue
            size = b"" if data.original_sizes is None else data.original_sizes[index].tobytes()
            groups[hashlib.sha256(size + pixels.tobytes()).digest()].append(index)
    return [group for group in groups.values() if len(group) > 1]


def duplicate_report(data: DomainData, splits: Splits, most: int) -> str:
    """Sort identical images by the harm they do, and list up to ``most`` groups of each kind."""
    places = {int(i): place for place, indices in splits.parts.items() for i in indices}

    def describe(index: int) -> str:
        return f"{data.name_of(index)} ({_PART_NAMES[places[index][1]]})"

    groups = identical_images(data)
    kinds = {
        "across domains": lambda group: len({places[i][0] for i in group}) > 1,
        "across splits of a domain": lambda group: (
            len({places[i] for i in group}) > len({places[i][0] for i in group})
        ),
        "with different labels": lambda group: len(set(data.labels[group])) > 1,
        "within one split": lambda group: len({places[i] for i in group}) == 1,
    }
    lines = []
    for kind, applies in kinds.items():
        found = list(filter(applies, groups))
        lines.append(f"Groups of identical images {kind}: {len(found)}")
        lines += [f"  {some(map(describe, group), 4)}" for group in found[:most]]
        if len(found) > most:
            lines.append(f"  and {len(found) - most} more")
    return "\n".join(lines)
