"""The fitted head and its report against slow references, and against known true labels."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge as Reference
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

from dgproto_algo.errors import UserError
from dgproto_algo.probe.calibration import familiarity, fitted_scales, reference_of
from dgproto_algo.probe.head import Examples, Ridge, fit_head
from dgproto_algo.probe.trust import (
    UNTESTED,
    despite_fixes,
    estimate,
    predictions_as_new,
    true_classes,
)
from dgproto_algo.store.metrics import effective_count, interval
from tests.detection.support import clusters, corrupted


def examples(features, labels, domains, units=None):
    each = torch.arange(len(labels))
    units = each if units is None else units
    return Examples(features, labels, domains, each, units, int(labels.max()) + 1)


def as_new(data):
    everything = torch.ones_like(data.labels).bool()
    return predictions_as_new(data, true_classes(data), everything, True, lambda: None)


@pytest.mark.parametrize(("count", "penalty"), [(10, 0.1), (200, 3.0)])
def test_the_ridge_equals_scikit_learns(count, penalty):
    torch.manual_seed(count)
    x, targets = 5 * torch.randn(count, 20).double() + 3, torch.rand(count, 4).double()
    reference = Reference(alpha=penalty * x.numpy().var(axis=0).sum()).fit(x, targets)
    weight, bias = Ridge(x, targets).layer(penalty)
    assert_close(weight.numpy(), reference.coef_)
    assert_close(bias.numpy(), reference.intercept_)


def test_the_weights_that_drew_the_labels_are_found():
    torch.manual_seed(0)
    logits = torch.randn(3, 20_000, 5)
    labels = torch.distributions.Categorical(logits=2.5 * logits[0] + logits[1]).sample()
    assert fitted_scales(logits, F.one_hot(labels))[1] == pytest.approx([2.5, 1, 0], abs=0.06)


def test_familiarity_equals_a_loop():
    torch.manual_seed(0)
    trained, x, scores = torch.randn(30, 8) + 1, torch.randn(5, 8), torch.randn(5, 3)
    mean = trained.mean(dim=0)
    expected = [
        own.max() + 2 * max(F.cosine_similarity(row - mean, each - mean, dim=0) for each in trained)
        for row, own in zip(x, scores, strict=True)
    ]
    assert_close(familiarity(scores, x, *reference_of(trained)), torch.stack(expected))


@pytest.mark.parametrize(("hits", "count"), [(0, 7), (41, 50), (300, 300)])
def test_the_interval_is_wilsons(hits, count):
    p, z = hits / count, 1.959964
    centre, spread = p + z**2 / (2 * count), z * (p * (1 - p) / count + (z / count / 2) ** 2) ** 0.5
    expected = np.array([centre - spread, centre + spread]) / (1 + z**2 / count)
    assert interval(p, count) == pytest.approx(expected, abs=1e-6)


def test_a_group_counts_as_one_image():
    assert effective_count(np.arange(12)) == 12 and effective_count(np.arange(12) // 4) == 3


@pytest.mark.parametrize("sites", [1, 3, 9])
def test_each_image_is_tested_once_and_never_beside_its_unit(sites):
    torch.manual_seed(sites)
    labels, domains, units = (torch.randint(n, (300,)) for n in (3, sites, 250))
    folds = examples(torch.randn(300, 2), labels, domains, units).folds()
    assert (sum(test.long() for _, test in folds) == 1).all()
    for train, test in folds:
        assert not torch.isin(units[train], units[test]).any()
        assert sites == 1 or not torch.isin(domains[train], domains[test]).any()


def test_a_domains_own_labels_do_not_reach_its_predictions():
    x, labels, domains = clusters([40] * 3, spread=2.5)
    other = torch.where(domains == 0, labels.flip(0), labels)
    first, second = (as_new(examples(x, y, domains))[domains == 0] for y in (labels, other))
    assert torch.equal(first, second)


def test_groups_that_span_every_domain_leave_images_to_train_on():
    domains, units = torch.arange(300) % 3, torch.arange(300) // 15
    folds = examples(torch.zeros(300, 2), torch.arange(300) % 2, domains, units).folds()
    assert (sum(test.long() for _, test in folds) == 1).all()
    for train, test in folds:
        assert train.sum() == 160 and not torch.isin(units[train], units[test]).any()
        assert not torch.isin(domains[train], domains[test]).any()


@pytest.mark.parametrize("strays", [0, 2])
def test_a_class_of_one_domain_is_not_tested_even_if_its_name_strays_elsewhere(strays):
    x, truth, domains = clusters([30] * 3)
    domains, labels = domains.masked_fill(truth == 2, 0), truth.clone()
    labels[(domains == 1).nonzero()[:strays]] = 2
    assert torch.equal(as_new(examples(x, labels, domains)) == UNTESTED, truth == 2)


def test_cleaning_leaves_a_fixed_label_alone():
    x, labels, domains = clusters([40] * 3)
    labels[:2] = 1
    data = dataclasses.replace(examples(x, labels, domains), fixed=torch.arange(120) == 0)
    assert fit_head(data, True).flags.flagged.nonzero().tolist() == [[1]]


def test_a_contested_class_widens_the_interval_both_ways():
    predicted = torch.arange(400) % 4
    labels = predicted.masked_fill(predicted == 0, 1)
    for truth, accuracy in ((labels, 0.75), (predicted, 1)):
        found = estimate(predicted, labels, F.one_hot(truth, 4).float(), torch.arange(400))
        assert found["low"] < 0.75 and (found["accuracy"], found["high"]) == (accuracy, 1)


@pytest.mark.parametrize("kind", ["symm_exc", "pair"])
def test_the_estimate_is_near_the_true_accuracy_where_the_agreement_is_not(kind):
    x, truth, domains = clusters([120] * 5, spread=1.6)
    data = examples(x, corrupted(truth, 5, kind, 0.3), domains)
    predicted = as_new(data)
    found = estimate(predicted, data.labels, true_classes(data), data.units)
    accuracy = (predicted == truth).float().mean().item()
    assert found["agreement"] < accuracy - 0.2
    assert found["low"] < accuracy < found["high"] and abs(found["accuracy"] - accuracy) < 0.05


def test_only_a_fix_against_the_detector_counts():
    x, truth, domains = clusters([60] * 3)
    given, fixed = truth.clone(), truth.clone()
    given[0], fixed[1] = 1, 2
    labels, found = despite_fixes(examples(x, fixed, domains), given)
    assert labels[:3].tolist() == [1, 2, 0] and found[:3].argmax(dim=1).tolist() == [0, 2, 0]


def with_names(rate, lead):
    x, truth, domains = clusters([100] * 3, spread=0.5)
    names = lead * torch.linalg.lstsq(x.double(), F.one_hot(truth).double()).solution.T.float()
    data = examples(x, corrupted(truth, 3, "pair", rate), domains)
    return dataclasses.replace(data, names=names if lead else None), truth


def test_sure_names_against_most_labels_are_refused_but_heeded_in_a_fold():
    data, truth = with_names(0.8, lead=9)
    with pytest.raises(UserError, match="most classes bear one another's labels"):
        fit_head(data, True, who="the cleaning")
    assert (as_new(data) == truth).float().mean() > 0.9


@pytest.mark.parametrize(
    ("rate", "lead", "is_open"), [(0.6, 0, True), (0.6, 9, False), (0.2, 0, False)]
)
def test_the_interval_allows_that_an_unsettled_class_bears_the_wrong_name(rate, lead, is_open):
    data, truth = with_names(rate, lead)
    predicted = as_new(data)
    is_unsettled = torch.isin(predicted, fit_head(data, True).unsettled)
    found = estimate(predicted, data.labels, true_classes(data), data.units, is_unsettled)
    assert found["low"] <= (predicted == truth).float().mean() <= found["high"]
    assert (found["low"] == 0) == is_open


def test_a_bad_model_gets_a_low_estimate():
    x, truth, domains = clusters([100] * 4)
    data = examples(x, corrupted(truth, 4, "symm_exc", 0.3), domains)
    half_right = (truth + torch.arange(400) % 2) % 4
    found = estimate(half_right, data.labels, true_classes(data), data.units)
    assert found["accuracy"] == pytest.approx(0.5, abs=0.02)


def test_labels_that_the_features_cannot_check_give_the_widest_interval():
    x, truth, domains = clusters([60] * 4, spread=100)
    data = examples(x, truth, domains)
    found = estimate(truth.flip(0), truth, true_classes(data), data.units)
    assert (found["low"], found["high"]) == (0, 1)


def test_images_of_another_class_are_unknown():
    x, labels, domains = clusters([90] * 6)
    domains = domains.sort().values[torch.randperm(len(x), generator=torch.manual_seed(0))]
    is_trained = (labels < 5) & (torch.arange(len(x)) % 2 == 0)
    head = fit_head(examples(x[is_trained], labels[is_trained], domains[is_trained]), True)
    unknown = head.calibration(head.logits(x), x)[1][~is_trained]
    is_other = labels[~is_trained] == 5
    assert roc_auc_score(is_other, unknown) > 0.95
    assert (unknown[~is_other] > 0.5).float().mean() <= 0.05 and unknown[is_other].median() > 0.5
