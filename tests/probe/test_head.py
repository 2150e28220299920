"""The fitted head and its report against slow references, and against known true labels."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as Reference
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

from dgproto_algo.detection import flags_of, report_findings
from dgproto_algo.errors import UserError
from dgproto_algo.probe.calibration import familiarity, fitted_scales, reference_of
from dgproto_algo.probe.head import Examples, Ridge, fit_head
from dgproto_algo.probe.report import report
from dgproto_algo.probe.trust import UNTESTED, Truth, estimate, predictions_as_new
from dgproto_algo.store.metrics import effective_count, interval
from tests.detection.support import clusters, corrupted


def examples(features, labels, domains, units=None):
    each = torch.arange(len(labels))
    units = each if units is None else units
    return Examples(features, labels, domains, each, units, int(labels.max()) + 1)


def cleaned_head(data, class_balanced=False):
    return fit_head(data, data.targets(data.posterior()), class_balanced)


def as_new(data):
    everything = torch.ones_like(data.labels).bool()
    return predictions_as_new(data, Truth.of(data), everything, cleaned_head)[0]


def report_on(data, predicted):
    return report(data, Truth.of(data), predicted, "abcdefg"[: data.num_classes], "xyz")


def certain(labels, classes):
    """Return a truth with these labels, whose images are surely of these classes."""
    nothing, sure = torch.zeros_like(labels).bool(), F.one_hot(classes).float()
    return Truth(labels, sure, sure, nothing, nothing)


@pytest.mark.parametrize(("count", "penalty", "balance"), [(10, 0.1, 0), (200, 3.0, 0.75)])
def test_the_ridge_equals_scikit_learns(count, penalty, balance):
    torch.manual_seed(count)
    x, labels = 5 * torch.randn(count, 20).double() + 3, (4 * torch.rand(count) ** 2).long()
    targets, weights = F.one_hot(labels).double(), labels.bincount()[labels].numpy() ** -balance
    weights = weights / weights.mean()
    spread = np.cov(x.T, aweights=weights, bias=True).trace()
    reference = Reference(alpha=penalty * spread).fit(x, targets, weights)
    weight, bias = Ridge(x, targets, float(balance)).layer(penalty)
    assert_close(weight.numpy(), reference.coef_)
    assert_close(bias.numpy(), reference.intercept_)


@pytest.mark.parametrize("at_one_site", [False, True])
def test_rare_classes_fare_as_well_as_under_balanced_logistic_regression(at_one_site):
    ours, theirs = [], []
    for seed in range(3):
        x, labels, domains = clusters([240] * 7, spread=2.5, width=96, seed=seed)
        is_home = (domains == 0) if at_one_site else (domains < 2)
        sizes = [135, 100, 60, 30, 6, 5, 5]
        homes = [(labels == c) & (is_home if n < 10 else domains < 2) for c, n in enumerate(sizes)]
        rows = torch.cat([home.nonzero()[:n, 0] for home, n in zip(homes, sizes, strict=True)])
        head, new = cleaned_head(examples(x, labels, domains)[rows]), domains == 2
        ours.append((head.logits(x[new]).argmax(dim=1) == labels[new]).numpy().mean())
        baseline = LogisticRegression(class_weight="balanced").fit(x[rows], labels[rows])
        theirs.append(baseline.score(x[new], labels[new]))
    assert np.mean(ours) > np.mean(theirs) - 0.01


def test_class_balanced_gives_a_rare_class_more_of_an_overlap():
    x, labels, domains = clusters([600, 30], spread=5, width=8)
    data = examples(x, labels, domains)
    usual, balanced = (fit_head(data, data.targets(None), each) for each in (False, True))
    assert 0 < usual.logits(x).argmax(dim=1).sum() < balanced.logits(x).argmax(dim=1).sum()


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
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert interval(hits / count, count) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("share", "count"), [(0.7, 5), (0.7, 1), (0.31, 12.4), (0.9, 0.3)])
def test_the_score_test_is_at_its_limit_at_both_ends_without_whole_counts(share, count):
    scores = [(share - p) / np.sqrt(p * (1 - p) / count) for p in interval(share, count)]
    assert scores == pytest.approx([1.959964, -1.959964])


def test_no_images_rule_out_no_accuracy():
    assert interval(0.4, 0) == pytest.approx((0, 1))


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
    posterior = data.posterior()
    assert flags_of(posterior, labels, data.fixed).flagged.nonzero().tolist() == [[1]]
    assert data.targets(posterior)[:2].argmax(dim=1).tolist() == [1, 0]


def test_a_contested_class_widens_the_interval_both_ways():
    predicted = torch.arange(400) % 4
    labels = predicted.masked_fill(predicted == 0, 1)
    for truth, accuracy in ((labels, 0.75), (predicted, 1)):
        found = estimate(predicted, certain(labels, truth), torch.arange(400))
        assert found["low"] < 0.75 and (found["accuracy"], found["high"]) == (accuracy, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["symm_exc", "pair"])
def test_the_estimate_is_near_the_true_accuracy_where_the_agreement_is_not(kind):
    x, truth, domains = clusters([120] * 5, spread=1.6)
    data = examples(x, corrupted(truth, 5, kind, 0.3), domains)
    predicted = as_new(data)
    found = estimate(predicted, Truth.of(data), data.units)
    accuracy = (predicted == truth).float().mean().item()
    assert (predicted == data.labels).float().mean() < accuracy - 0.2
    assert found["low"] < accuracy < found["high"] and abs(found["accuracy"] - accuracy) < 0.05


def test_only_a_fix_against_the_detector_counts():
    x, truth, domains = clusters([60] * 3)
    given, fixed = truth.clone(), truth.clone()
    given[0], fixed[1] = 1, 2
    found = Truth.of(examples(x, fixed, domains), given)[:3]
    assert found.labels.tolist() == [1, 2, 0]
    assert found.probabilities.argmax(dim=1).tolist() == [0, 2, 0]


def with_names(rate, lead):
    x, truth, domains = clusters([100] * 3, spread=0.5)
    names = lead * torch.linalg.lstsq(x.double(), F.one_hot(truth).double()).solution.T.float()
    data = examples(x, corrupted(truth, 3, "pair", rate), domains)
    return dataclasses.replace(data, names=names if lead else None), truth


def test_sure_names_against_most_labels_are_refused_but_used_in_a_fold():
    data, truth = with_names(0.8, lead=9)
    with pytest.raises(UserError, match="most classes have one another's labels"):
        report_findings(data.posterior(), "abc", "xyz")
    assert (as_new(data) == truth).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "lead", "is_open"), [(0.6, 0, True), (0.6, 9, False), (0.2, 0, False)]
)
def test_the_interval_allows_that_an_ambiguous_class_bears_the_wrong_name(rate, lead, is_open):
    data, truth = with_names(rate, lead)
    predicted = as_new(data)
    found = estimate(predicted, Truth.of(data), data.units)
    assert found["low"] <= (predicted == truth).float().mean() <= found["high"]
    assert (found["low"] == 0) == (found["accuracy"] is None) == is_open


def test_a_bad_model_gets_a_low_estimate():
    x, truth, domains = clusters([100] * 4)
    data = examples(x, corrupted(truth, 4, "symm_exc", 0.3), domains)
    half_right = (truth + torch.arange(400) % 2) % 4
    found = estimate(half_right, Truth.of(data), data.units)
    assert found["accuracy"] == pytest.approx(0.5, abs=0.02)


def test_labels_that_the_features_cannot_check_give_the_widest_interval():
    x, truth, domains = clusters([60] * 4, spread=100)
    data = examples(x, truth, domains)
    found = estimate(truth.flip(0), Truth.of(data), data.units)
    assert found == {"accuracy": None, "low": 0, "high": 1}


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_class_that_no_feature_shows_counts_against_the_model(rate):
    x, seen, domains = clusters([280, 140, 140])
    truth = seen.masked_fill((seen == 0) & (torch.arange(560) % 5 == 0), 3)
    found = report_on(examples(x, corrupted(truth, 4, "symm_exc", rate), domains), seen)
    for site in found["generalization"].values():
        assert site["low"] < 0.9 < site["high"] == 1
        assert rate or site["accuracy"] == pytest.approx(0.9, abs=0.02)
    hidden = found["generalization_by_class"]["d"]
    assert (hidden["predicted"], hidden["recall"], hidden["low"]) == (0, 0, 0)
    assert hidden["seldom_predicted_in"] == ["x", "y", "z"]
    assert found["generalization_balanced"]["accuracy"] == pytest.approx(0.75, abs=0.02)


def test_the_report_by_class_counts_right_and_has_no_number_for_an_untested_class(capsys):
    x, truth, domains = clusters([60, 30, 9], spread=0.3)
    predicted = truth.masked_fill(truth == 2, UNTESTED)
    predicted[:15] = 1
    found = report_on(examples(x, truth, domains), predicted)
    first, second, third = found["generalization_by_class"].values()
    assert (first["images"], first["predicted"], second["predicted"]) == (60, 45, 45)
    assert (first["recall"], second["recall"]) == pytest.approx((0.75, 1), abs=0.01)
    assert (first["low"], first["high"]) == pytest.approx(interval(0.75, 60), abs=0.02)
    assert (third["images"], third["tested"], third["recall"]) == (9, 0, None)
    balanced = found["generalization_balanced"]
    assert balanced["accuracy"] is None and balanced["low"] < 1.75 / 3 < 2.75 / 3 < balanced["high"]
    assert "could not be tested in a new domain: c" in capsys.readouterr().err


def test_images_of_another_class_are_unknown():
    x, labels, domains = clusters([90] * 6)
    domains = domains.sort().values[torch.randperm(len(x), generator=torch.manual_seed(0))]
    is_trained = (labels < 5) & (torch.arange(len(x)) % 2 == 0)
    head = cleaned_head(examples(x[is_trained], labels[is_trained], domains[is_trained]))
    unknown = head.calibration(head.logits(x), x)[1][~is_trained]
    is_other = labels[~is_trained] == 5
    assert roc_auc_score(is_other, unknown) > 0.95
    assert (unknown[~is_other] > 0.5).float().mean() <= 0.05 and unknown[is_other].median() > 0.5
