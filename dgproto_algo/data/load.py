"""Load any dataset by name."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dgproto_algo.catalog import DATASETS, differences_from_official
from dgproto_algo.caveats import caveat, incomplete, skipped
from dgproto_algo.data.cache import Survey, cached_pixels, uncached_pixels
from dgproto_algo.data.dataset import DomainData, Pixels
from dgproto_algo.data.sources.layout import Layout, read_layout
from dgproto_algo.data.sources.objects import from_datasets
from dgproto_algo.errors import UserError, some
from dgproto_algo.registry import dataset_info

_MOST_LISTED = 100


def reads_as_seen(dataset: str) -> bool:
    """Users' folders are read as a viewer shows them; benchmarks as DomainBed reads them."""
    info = DATASETS.get(dataset)
    return dataset == "Folders" or bool(info and info.load and not info.generated)


def domain_names(dataset: str, data_dir: str | None) -> Sequence[str]:
    """Return the domains, without reading any image."""
    info = dataset_info(dataset)
    if info.domains:
        return info.domains
    return [*map(str, info.load(data_dir))] if info.load else read_layout(dataset, data_dir).domains


def load_dataset(
    dataset: str,
    data_dir: str | None,
    image_size: int,
    trial_seed: int,
    cache: Path | None,
    skip_unreadable: bool = False,
    quiet: bool = False,
) -> DomainData:
    """Return the dataset. With ``cache`` None, its files are decoded whenever they are needed.

    ``quiet`` is for a caller that itself reports ``skipped`` and ``differences``.
    """
    info = dataset_info(dataset)
    if info.load and info.generated:
        return info.load(data_dir, trial_seed)
    if info.load:
        return from_datasets(info.load(data_dir), image_size, photographs=not info.small)
    layout = read_layout(dataset, data_dir)
    if cache is None:
        pixels, survey = uncached_pixels(layout, image_size, reads_as_seen(dataset))
    else:
        pixels, survey = cached_pixels(layout, image_size, reads_as_seen(dataset), cache)
    if survey.unreadable and not skip_unreadable:
        raise UserError(
            f"cannot read {len(survey.unreadable)} of the images in {layout.base}; mend or remove "
            f"them, or pass --skip_unreadable:{list_faults(survey.unreadable)}"
        )
    if survey.unreadable and not quiet:
        caveat(skipped(len(survey.unreadable)), f":{list_faults(survey.unreadable)}")
    if survey.truncated:
        caveat("reading what there is of truncated files", f": {some(survey.truncated)}")
    data = _assemble(dataset, layout, pixels, survey)
    if 0 in data.sizes:
        raise UserError(
            f"domain {data.domains[data.sizes.index(0)]} has no readable image:"
            f"{list_faults(survey.unreadable)}"
        )
    if data.differences and not quiet:
        caveat(incomplete(dataset, data.differences))
    return data


def list_faults(faults: dict[str, str]) -> str:
    lines = [f"\n  {path}: {fault}" for path, fault in faults.items()]
    more = f"\n  and {len(lines) - _MOST_LISTED} more" if len(lines) > _MOST_LISTED else ""
    return "".join(lines[:_MOST_LISTED]) + more


def _assemble(dataset: str, layout: Layout, pixels: Pixels, survey: Survey) -> DomainData:
    kept = np.array([path not in survey.unreadable for path in layout.paths])
    sizes = np.bincount(np.array(layout.envs)[kept], minlength=len(layout.domains)).tolist()
    return DomainData(
        classes=layout.classes,
        domains=layout.domains,
        sizes=sizes,
        labels=np.array(layout.labels, dtype=np.int64)[kept],
        pixels=pixels,
        fingerprint=survey.fingerprint,
        paths=[path for path in layout.paths if path not in survey.unreadable],
        original_sizes=np.array(survey.sizes, dtype=np.int32).reshape(-1, 2),
        skipped=survey.unreadable,
        differences=differences_from_official(dataset, layout.domains, len(layout.classes), sizes),
    )
