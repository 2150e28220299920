"""Check what ``--recipe robust`` gives and claims, on small datasets with known true labels."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.preprocessing import normalize
from torch import Tensor

from benchmarks.pools import add_sources, pool_of, samples
from benchmarks.small_datasets import HALVES, Small, datasets
from dgproto_algo.probe.head import Examples, Head, fit_head
from dgproto_algo.probe.trust import UNTESTED, estimate, predictions_as_new, true_classes
from dgproto_algo.spec.recipes import STRONG_BACKBONE

POOL_SIZES = {"Office-31": 4110, "PACS": 2400, "CIFAR-10N": 2400}
BINS = 10
STRENGTHS = np.logspace(-1, 4, 6)


def examples_of(small: Small, labels: Tensor) -> Examples:
    each = torch.arange(len(labels))
    return Examples(small.features, labels, small.sites, each, each, small.classes)


def report_rows(small: Small) -> Iterator[dict[str, Any]]:
    """Yield each site's entry of the trust report, beside the accuracy on the true labels."""
    examples = examples_of(small, small.labels)
    everything = torch.ones_like(small.labels, dtype=torch.bool)
    truth = true_classes(examples)
    predicted = predictions_as_new(examples, truth, everything, cleans=True, advance=lambda: None)
    is_unsettled = torch.isin(predicted, fit_head(examples, cleans=True).unsettled)
    columns = predicted, small.labels, truth, examples.units, is_unsettled
    for site in small.sites.unique():
        own = (small.sites == site) & (predicted != UNTESTED)
        found = estimate(*(column[own] for column in columns))
        yield found | {"pool": small.pool, "true": (predicted == small.truth)[own].numpy().mean()}


def model_row(small: Small, foreign: Tensor) -> dict[str, Any]:
    """Train on all sites but the last, and test on its true labels."""
    new = small.sites == small.sites.max()
    x, y, row = small.features[new], small.truth[new], dict[str, Any](pool=small.pool)
    for name, labels in (("clean", small.truth), ("noisy", small.labels)):
        head = fit_head(examples_of(small, labels)[~new], cleans=True)
        row[name] = (head.logits(x).argmax(dim=1) == y).numpy().mean()
        row[f"{name} baseline"] = (baseline(small, labels, new) == y.numpy()).mean()
    row |= doubts(head, x, y, small.strangers)
    row["foreign over a half"] = doubts(head, x, y, foreign)["strangers over a half"]
    test = new & (torch.arange(len(new)) % 2 == 0)
    head = fit_head(examples_of(small, small.labels)[~test], cleans=True)
    seen = doubts(head, small.features[test], small.truth[test], small.strangers)
    return row | {"auroc at a known site": seen["auroc"]}


def foreign_to(small: Small, drawn: list[Small]) -> Tensor:
    """Office-31 has no class in common with the other two sources."""
    is_office = small.pool == "Office-31"
    others = (each.features for each in drawn if (each.pool == "Office-31") != is_office)
    return next(others)


def baseline(small: Small, labels: Tensor, new: Tensor) -> Any:
    """Logistic regression, whose strength is chosen by leaving out each site in turn."""
    x, y = normalize(small.features.numpy()), labels[~new].numpy()
    folds = list(LeaveOneGroupOut().split(y, groups=small.sites[~new].numpy()))
    options = {"l1_ratios": (0,), "use_legacy_attributes": False, "scoring": "accuracy"}
    model = LogisticRegressionCV(Cs=STRENGTHS, cv=folds, max_iter=1000, **options)
    return model.fit(x[~new.numpy()], y).predict(x[new.numpy()])


def doubts(head: Head, x: Tensor, y: Tensor, strangers: Tensor) -> dict[str, float]:
    probabilities, known = head.calibration(head.logits(x), x)
    unknown = head.calibration(head.logits(strangers), strangers)[1]
    is_stranger = np.arange(len(known) + len(unknown)) >= len(known)
    return {
        "auroc": roc_auc_score(is_stranger, torch.cat([known, unknown])),
        "known over a half": (known > 0.5).numpy().mean(),
        "strangers over a half": (unknown > 0.5).numpy().mean(),
        "ece": calibration_error(probabilities, y),
    }


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    confidence, predicted = probabilities.max(dim=1)
    bins = (BINS * confidence).long().clamp(max=BINS - 1)
    return (
        bins.bincount(confidence - (predicted == labels).float()).abs().sum() / len(bins)
    ).item()


def figures(sites: pd.DataFrame, models: pd.DataFrame) -> dict[str, str]:
    mean = models.drop(columns="pool").mean()
    covers = sites.true.between(sites.low, sites.high)

    def points(values: pd.Series) -> str:
        return f"{100 * values.abs().median():.1f}"

    def against(name: str) -> str:
        return f"{100 * mean[name]:.1f} / {100 * mean[f'{name} baseline']:.1f}"

    return {
        "Datasets / sites": f"{len(models)} / {len(sites)}",
        "The interval covers the true accuracy": f"{covers.mean():.0%}",
        "Its median width, in points": points(sites.high - sites.low),
        "Median error of the estimate": points(sites.accuracy - sites.true),
        "Median error of the agreement": points(sites.agreement - sites.true),
        "Accuracy from true labels / logistic regression's": against("clean"),
        "Accuracy from noisy labels / logistic regression's": against("noisy"),
        "Expected calibration error": f"{mean['ece']:.3f}",
        "AUROC of `unknown`": f"{mean['auroc']:.3f}",
        "The same, if half of that site trained too": f"{mean['auroc at a known site']:.3f}",
        "Known images over a half": f"{mean['known over a half']:.1%}",
        "Images of other classes over a half": f"{mean['strangers over a half']:.0%}",
        "Images of another dataset over a half": f"{mean['foreign over a half']:.0%}",
    }


def table(drawn: list[Small]) -> str:
    sites = pd.DataFrame([row for small in drawn for row in report_rows(small)])
    models = pd.DataFrame(model_row(small, foreign_to(small, drawn)) for small in drawn)
    columns = {"All": figures(sites, models)}
    for pool, own in models.groupby("pool", sort=False):
        columns[str(pool)] = figures(sites[sites.pool == pool], own)
    sizes = [len(small.labels) for small in drawn]
    return f"{pd.DataFrame(columns).to_markdown()}\n\n{min(sizes)} to {max(sizes)} images each"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_sources(parser)
    parser.add_argument("--half", choices=HALVES, default=HALVES[0])
    parser.add_argument("--datasets", type=int, default=30, help="in that half")
    args = parser.parse_args()
    if not (args.office and (args.data_dir or args.cifar)):
        parser.error("give --office, and --data_dir or --cifar")
    backbone = STRONG_BACKBONE["backbone"]
    pools = [pool_of(name, *each, backbone) for name, each in samples(args, POOL_SIZES).items()]
    print(table(list(datasets(pools, args.half, args.datasets))))


if __name__ == "__main__":
    main()
