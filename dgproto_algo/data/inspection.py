"""Text reports on a dataset: its counts, its splits, what was left out, and its duplicates."""

import numpy as np

from dgproto_algo.data.copies import CopySet, copy_sets
from dgproto_algo.data.dataset import DomainData
from dgproto_algo.data.splits import Splits, real_noise_rate
from dgproto_algo.data.table import SPLITS
from dgproto_algo.errors import left_out_lines, some
from dgproto_algo.text import aligned, printable

_PART_NAMES = {"in": "training", "val": "validation", "id": "ID test"}


def count_table(data: DomainData) -> str:
    """Return a text table of the number of images of each class in each domain."""
    labels = [data.labels[span[data.kept[span]]] for span in data.spans]
    counts = np.array([np.bincount(in_domain, minlength=len(data.classes)) for in_domain in labels])
    lines = [*zip(data.classes, counts.T, strict=True), ("all", counts.sum(axis=1))]
    body = [[name, *(f"{count:,}" for count in [*row, row.sum()])] for name, row in lines]
    return aligned(
        [["class", *(f"{i}: {name}" for i, name in enumerate(data.domains)), "all"], *body]
    )


def split_counts(data: DomainData, splits: Splits) -> str:
    """Return a line with the sizes of the splits, and any noise rate that true labels show."""
    counts = [
        f"{sum(len(splits.parts[key]) for key in splits.of_sources(part)):,} {name}"
        for part, name in _PART_NAMES.items()
    ]
    text = f"With no domain held out: {', '.join(counts)}"
    if data.true_labels is not None:
        text += f"\nWrong training labels, by true_label: {real_noise_rate(splits, data):.1%}"
    return text


def left_out(data: DomainData, splits: Splits | None = None) -> dict[str, str]:
    """Return each file or row that was given and is not used, with the reason."""
    by_number = splits.left_out if splits else {}
    return data.left_out | {data.name_of(image): reason for image, reason in by_number.items()}


def reading_report(data: DomainData, splits: Splits | None = None, most: int = 3) -> str:
    """Return a few lines that list the domains, classes and splits, and the files left out."""
    held_out = splits.held_out if splits else ()
    domains = [
        f"{name} ({size:,}{', held out' if env in held_out else ''})"
        for env, (name, size) in enumerate(zip(data.domains, data.sizes, strict=True))
    ]
    splitting = "made by each run"
    if splits and not any(len(splits.parts[part]) for part in splits.of_sources("val")):
        splitting = "no image is set aside for validation"
    if data.splits is not None:
        counts = zip(np.bincount(data.splits), SPLITS, strict=False)
        splitting = (
            f"as given ({', '.join(f'{count:,} {name}' for count, name in counts if count)})"
        )
    if data.groups is not None:
        splitting += f"; {len(np.unique(data.groups)):,} groups stay whole"
    if (sets := data.originals) is not None:
        splitting += f"; {(sets != np.arange(len(sets))).sum():,} copies stay with their originals"
    lines = [
        f"Domains ({len(domains)}): {some(domains, 12)}",
        f"Classes ({len(data.classes)}): {some(data.classes, 12)}",
        f"Splits: {splitting}",
    ]
    lines += left_out_lines(left_out(data, splits), most)
    return printable("\n".join(lines))


def duplicate_report(data: DomainData, splits: Splits, most: int) -> str:
    """Return a report that counts the sets of copies of each kind, and lists up to ``most``.

    The kinds are: across domains, across splits, with different labels, and within one split.
    """
    parts = {image: key for key, images in splits.parts.items() for image in images.tolist()}

    def use_of(image: int) -> str:
        """Return the name of the split that an image is in, or ``left out``."""
        return _PART_NAMES[parts[image][1]] if image in parts else "left out"

    def count_places(copies: CopySet) -> int:
        """Count the distinct pairs of domain and split in which the copies lie."""
        return len({(envs[image], use_of(image)) for image in copies.images})

    sets, envs = copy_sets(data, np.flatnonzero(data.kept)), data.envs
    kinds = {
        "across domains": [s for s in sets if "domains" in s.across],
        "across splits of a domain": [s for s in sets if count_places(s) > len({*envs[s.images]})],
        "with different labels": [s for s in sets if "labels" in s.across],
        "within one split": [s for s in sets if count_places(s) == 1],
    }
    lines = []
    for kind, of_kind in kinds.items():
        lines.append(f"Groups of identical images {kind}: {len(of_kind)}")
        for copies in of_kind[:most]:
            names = [f"{data.name_of(image)} ({use_of(image)})" for image in copies.images]
            lines.append(f"  {some(names, 4)}")
        if len(of_kind) > most:
            lines.append(f"  and {len(of_kind) - most} more")
    return "\n".join(lines)
