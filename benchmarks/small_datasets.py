"""Draw small datasets of several sites, with wrong labels, from the features of larger ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from benchmarks.pools import Pool, digest
from noise_protocols import corrupt_labels

HALVES = ("development", "report")
_KINDS = ("symm_exc", "pair", "instance")
_ANNOTATORS = ("aggregate", "random1", "worst")


@dataclass(frozen=True)
class Small:
    """The last of the ``sites`` is the new one. ``strangers`` are its images of other classes."""

    pool: str
    features: Tensor
    labels: Tensor
    truth: Tensor
    sites: Tensor
    strangers: Tensor
    noise: list[str]

    @property
    def classes(self) -> int:
        return int(self.truth.max()) + 1


def datasets(pools: list[Pool], half: str, count: int) -> Iterator[Small]:
    """The two halves share no image."""
    side = HALVES.index(half)
    for number in range(count):
        pool = pools[number % len(pools)]
        sides = pool.table.path.map(lambda path: digest(path)[0] % 2)
        yield _draw(pool, pool.table[sides == side], np.random.default_rng([side, number]))


def _draw(pool: Pool, table: pd.DataFrame, random: np.random.Generator) -> Small:
    names = random.permutation(sorted(table.true_label.unique())).tolist()
    if "domain" not in table:  # a site is then a set of annotators
        table = table.assign(domain=random.choice(_ANNOTATORS, len(table)))
        table = table.assign(label=[row[row.domain] for _, row in table.iterrows()])
    known = names[: random.integers(max(4, len(names) // 5), len(names))]
    numbers = {name: number for number, name in enumerate(known)}
    sites = random.permutation(sorted(table.domain.unique())).tolist()
    is_known = table.true_label.isin(known)
    strangers = table[~is_known & (table.domain == sites[-1])]
    rows = table[is_known & table.get("label", table.true_label).isin(known)]
    size = min(round(200 * 10 ** random.random()), len(rows))
    evenly = 1 / rows.groupby("domain").path.transform("size").to_numpy()
    rows = rows.iloc[
        np.sort(random.choice(len(rows), size, replace=False, p=evenly / evenly.sum()))
    ]
    features, truth = pool.features[rows.index.tolist()], rows.true_label.map(numbers).to_numpy()
    labels, noise = truth.copy(), []
    for site in sites:
        own = (rows.domain == site).to_numpy()
        if "label" in rows:
            labels[own], kind = rows.label[own].map(numbers), site
        else:
            labels[own], kind = _at_a_site(truth[own], features[own.tolist()], len(known), random)
        noise.append(kind)
    return Small(
        pool.name,
        features,
        labels=torch.tensor(labels),
        truth=torch.tensor(truth),
        sites=torch.tensor(rows.domain.map(sites.index).to_numpy()),
        strangers=pool.features[strangers.index.tolist()],
        noise=noise,
    )


def _at_a_site(truth: Any, features: Tensor, classes: int, random: Any) -> tuple[Any, str]:
    """A fifth of the sites are clean. The others have up to 40% of one kind of noise."""
    if random.random() < 0.2:
        return truth, "clean"
    kind, rate = str(random.choice(_KINDS)), random.uniform(0.05, 0.4)
    return corrupted(truth, features, classes, kind, rate, random), kind


def corrupted(
    truth: Any, features: Tensor, classes: int, kind: str, rate: float, random: Any
) -> Any:
    """``instance`` noise follows random projections of the features."""
    scores = None
    if kind == "instance":
        x = torch.nn.functional.normalize(features).numpy()
        projections = random.normal(size=(classes, x.shape[1], classes))
        scores = 4 * np.stack([row @ projections[y] for row, y in zip(x, truth, strict=True)])
    return corrupt_labels(truth, classes, kind, rate, int(random.integers(2**31)), scores=scores)
