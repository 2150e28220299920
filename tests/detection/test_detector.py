import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from dgproto_algo.detection import detect, neighbours, noise_model, opinions, rounds
from dgproto_algo.detection.flags import protect_small_classes
from dgproto_algo.detection.outliers import outlier_scores
from dgproto_algo.detection.rounds import Layout, class_chances
from noise_protocols import transition_matrix
from tests.detection.support import clusters, corrupted


def f1(flagged, wrong):
    return 2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum())


@pytest.mark.parametrize("count", [2, 20, 75])
def test_votes_match_a_search_by_hand(count):
    torch.manual_seed(0)
    x, labels = F.normalize(torch.randn(count, 5, dtype=torch.float64)), torch.randint(4, (count,))
    expected, folds = np.zeros((count, 4)), opinions.fold_order(count).numpy() % 10
    for i in range(count):
        others = sorted(np.flatnonzero(folds != folds[i]), key=lambda j: (x[i] - x[j]).norm())
        for rank, j in enumerate(others[:30]):
            expected[i, labels[j]] += (rank + 3) ** -0.5
    expected /= expected.sum(axis=1, keepdims=True)
    assert_close(opinions.neighbour_votes(x, labels, 4).numpy(), expected)


def test_prototype_scores_match_a_regression_on_the_other_folds():
    torch.manual_seed(0)
    x, labels = F.normalize(torch.randn(40, 6, dtype=torch.float64)), torch.randint(3, (40,))
    targets = np.eye(3)[labels]
    shares, expected = targets.mean(axis=0), []
    for i in range(40):
        others = (opinions.fold_order(40) % 10 != opinions.fold_order(40)[i] % 10).numpy()
        ridge = Ridge(40 / 6, fit_intercept=False).fit(x[others], targets[others] - shares)
        expected.append(ridge.predict(x[i : i + 1])[0] + shares)
    assert_close(opinions.prototype_scores(x, labels, 3).numpy(), np.array(expected))


def test_the_posterior_is_near_that_of_the_true_model():
    torch.manual_seed(0)
    logits = 4 * torch.randn(60_000, 4)
    truth = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    labels = corrupted(truth, 4, "symm_exc", 0.3)
    matrix = torch.from_numpy(transition_matrix(4, "symm_exc", 0.3)).float()
    exact = F.normalize(logits.softmax(dim=1) * matrix.T[labels], p=1)
    anchors = noise_model.anchor_counts(logits, labels)
    votes = [torch.randn(60_000, 4), logits @ matrix]
    found = noise_model.log_posterior(votes, labels, anchors).exp()
    assert (found - exact).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("kind", "rate"), [("symm_exc", 0.05), ("symm_exc", 0.4), ("symm_inc", 0.6), ("pair", 0.35)]
)
def test_wrong_labels_are_found_at_any_rate(kind, rate):
    features, truth, domains = clusters([300] * 5)
    labels = corrupted(truth, 5, kind, rate)
    state = torch.get_rng_state()
    verdict = detect(features, labels, domains, 5)
    assert torch.equal(state, torch.get_rng_state())
    assert f1(verdict.flagged, labels != truth) > 0.97
    assert (verdict.suggested == truth)[verdict.sure].float().mean() > 0.98
    assert (verdict.suggested != labels)[verdict.flagged].all()


@pytest.mark.parametrize("seed", range(4))
def test_a_few_images_in_tight_clusters_suffice(seed):
    features, truth, domains = clusters([60] * 3, spread=0.01, seed=seed)
    labels = corrupted(truth, 3, "symm_exc", 0.3)
    assert f1(detect(features, labels, domains, 3).flagged, labels != truth) > 0.9


def test_large_and_wide_data_is_searched_in_blocks(monkeypatch):
    monkeypatch.setattr(opinions, "BLOCK", 400)
    monkeypatch.setattr(opinions, "WIDTH", 12)
    features, truth, domains = clusters([300] * 5)
    labels = corrupted(truth, 5, "symm_exc", 0.4)
    assert f1(detect(features, labels, domains, 5).flagged, labels != truth) > 0.97


def test_clean_labels_are_left_alone_even_where_classes_overlap():
    features, labels, domains = clusters([300] * 5, spread=2.5)
    assert detect(features, labels, domains, 5).flagged.float().mean() < 0.02


def test_features_that_say_nothing_flag_nothing(capsys):
    features, labels, domains = clusters([600, 200, 100], spread=1e3)
    assert not detect(features, labels, domains, 3).flagged.any()
    assert "flagged nothing" in capsys.readouterr().err


@pytest.mark.parametrize("size", [4, 15, 60])
@pytest.mark.parametrize("rate", [0, 0.4])
def test_a_small_class_survives(size, rate):
    features, truth, domains = clusters([500, 500, 500, size])
    labels = corrupted(truth, 4, "symm_exc", rate)
    flagged = detect(features, labels, domains, 4).flagged
    assert flagged[(truth == 3) & (labels == 3)].float().mean() <= 0.1


@pytest.mark.parametrize("hidden_in", [[0], [0, 1, 2]])
def test_a_class_that_looks_just_like_others_survives(hidden_in):
    features, labels, domains = clusters([400] * 3)
    hard = torch.isin(labels, torch.tensor(hidden_in)) & (torch.arange(1200) % 4 == 0)
    labels[hard] = 3
    assert detect(features, labels, domains, 4).flagged[hard].float().mean() <= 0.1


def test_a_domain_keeps_its_best_fifth():
    labels, domains = torch.zeros(100, dtype=torch.int64), (torch.arange(100) < 10).long()
    flagged = protect_small_classes(torch.arange(100) < 12, torch.arange(100.0), labels, domains)
    assert flagged.nonzero().ravel().tolist() == [*range(8), 10, 11]


@pytest.mark.parametrize("rate", [0, 0.2])
def test_domains_may_have_very_different_classes(rate):
    features, truth, _ = clusters([300] * 5)
    domains = torch.where(torch.arange(1500) % 20 == 0, torch.arange(1500) % 3, truth.clamp(max=2))
    labels = corrupted(truth, 5, "symm_exc", rate)
    assert (detect(features, labels, domains, 5).flagged != (labels != truth)).sum() < 15


@settings(max_examples=25)
@given(st.lists(st.integers(0, 25), min_size=2, max_size=5).filter(any), st.sampled_from([0, 1]))
def test_any_handful_of_images_gets_a_sound_verdict(sizes, scale):
    features, truth, domains = clusters(sizes)
    labels = corrupted(truth, len(sizes), "symm_exc", 0.3)
    verdict = detect(scale * features, labels, domains, len(sizes))
    assert ((verdict.score >= 0) & (verdict.score <= 1)).all()
    assert (verdict.score[verdict.flagged] > 0.5).all()
    before, after = (y.bincount(minlength=len(sizes)) for y in (labels, labels[~verdict.flagged]))
    assert (after >= before.clamp(max=10)).all()


def test_the_noise_model_matches_its_formula_written_out():
    torch.manual_seed(0)
    logits, labels = 2 * torch.randn(12, 4), torch.randint(4, (12,))
    model = noise_model.NoiseModel([logits], labels, torch.rand(4, 4), leeway=0.8)
    for name in ("weights", "bias", "odds", "class_odds", "shape", "targets"):
        setattr(model, name, torch.randn_like(getattr(model, name)))
    model.near_misses = torch.tensor([-2.0, 1.5])
    slope, tilt = model.shape.sigmoid()
    slope, tilt = 0.8 * 2 * (1.1 * slope - 0.1), 0.8 * 0.4 * tilt
    margins = [float(row.sort().values.diff()[-1]) for row in logits]
    expected = torch.zeros(12, 4)
    for i, c in itertools.product(range(12), range(4)):
        hardness, like = sum(m > margins[i] for m in margins) / 12, logits[i].softmax(dim=0)
        wrong = (model.odds + model.class_odds[c] + slope * hardness).sigmoid()
        others = torch.arange(4) != c
        usual = wrong * F.normalize(others * model.targets[c].exp() * like**tilt, p=1, dim=0)
        usual[c] = 1 - wrong
        near = torch.tensor(-2 + 1.5 * hardness).sigmoid()
        given = (1 - near) * usual + near * F.normalize(others * like, p=1, dim=0)
        looks = (model.weights[0] * logits[i] + model.bias).softmax(dim=0)
        expected[i, c] = looks[c] * given[labels[i]]
    assert_close(model.posterior(), F.normalize(expected, p=1), atol=1e-3, rtol=1e-3)


def test_scores_are_roughly_calibrated_where_mistakes_fall_on_hard_images():
    features, truth, domains = clusters([1000] * 4, spread=1.9)
    centres = torch.stack([features[truth == c].mean(dim=0) for c in range(4)])
    distances = torch.cdist(features, centres)
    own = distances.gather(1, truth[:, None])[:, 0]
    nearest, rival = distances.scatter(1, truth[:, None], 1e9).min(dim=1)
    hardness = (own - nearest).argsort().argsort() / len(truth)
    wrong = (
        torch.rand(len(truth), generator=torch.Generator().manual_seed(1)) < 0.07 + 0.3 * hardness
    )
    score = detect(features, torch.where(wrong, rival, truth), domains, 4).score
    assert score.mean().item() == pytest.approx(wrong.numpy().mean(), rel=0.2)
    for part in (score < 0.1, (score >= 0.1) & (score < 0.9), score >= 0.9):
        assert score[part].mean().item() == pytest.approx(wrong[part].numpy().mean(), abs=0.2)


@pytest.mark.parametrize(("jitter", "named"), [(0.05, False), (0.7, True)])
def test_the_frames_of_a_mislabelled_burst_do_not_vouch_for_each_other(jitter, named, monkeypatch):
    features, labels, _ = clusters([300] * 4, spread=1.5, width=128)
    firsts = torch.arange(0, 1200, 80).repeat_interleave(12)
    shake = jitter * torch.randn(len(firsts), 128, generator=torch.Generator().manual_seed(1))
    kept = torch.arange(1200) % 80 > 0
    features = torch.cat([features[kept], features[firsts] + shake])
    labels = torch.cat([labels[kept], (labels[firsts] + 1 + firsts // 80 % 3) % 4])
    groups = torch.cat([torch.arange(1200)[kept], firsts]) if named else None
    flagged = detect(features, labels, 0 * labels, 4, groups).flagged
    assert flagged[-len(firsts) :].float().mean() > 0.75 and flagged[: -len(firsts)].sum() < 12
    monkeypatch.setattr(neighbours, "BURST_SIMILARITIES", ())
    assert detect(features, labels, 0 * labels, 4).flagged[-len(firsts) :].float().mean() < 0.25


def test_bursts_join_copies_and_groups_but_not_a_whole_class():
    features, labels, _ = clusters([40, 40], spread=3, width=256)
    features[1] = features[2] = features[0]
    features[40:] = features[40] + 0.01 * features[40:]
    groups = torch.arange(80)
    groups[7] = 2
    bursts = rounds.Layout.of(features, labels, groups).bursts
    assert (bursts == bursts[0]).nonzero().ravel().tolist() == [0, 1, 2, 7]
    assert len(bursts.unique()) == 77


@pytest.mark.parametrize("block", [100, 40])
def test_neighbours_match_a_search_by_hand_and_blocks_keep_copies_together(block):
    torch.manual_seed(0)
    x = F.normalize(torch.randn(50, 8).repeat(2, 1) + 1e-3 * torch.randn(100, 8))
    found = neighbours.nearest(x, block)
    assert (found.index[:, 0] == (torch.arange(100) + 50) % 100).float().mean() > 0.9
    expected = (x @ x.T).fill_diagonal_(-2).sort(descending=True).values[:, :64]
    assert block < 100 or torch.allclose(found.similarity, expected, atol=1e-6)


@pytest.mark.parametrize("size", [12, 30])
def test_a_rare_class_is_not_suspect_for_being_rare(size):
    features, truth, domains = clusters([700] * 3 + [size], spread=1.2)
    labels = torch.cat([corrupted(truth[:2100], 3, "symm_exc", 0.2), truth[2100:]])
    assert detect(features, labels, domains, 4).score[2100:].mean() < 0.1


def test_images_of_no_class_score_highest_even_where_they_resemble_each_other():
    features, labels, domains = clusters([400] * 3 + [12])
    labels[1200:] = torch.arange(12) % 3
    layout = Layout.of(features, labels)
    likeness = class_chances(layout, labels, 3).likeness
    scores = outlier_scores(features, layout.neighbours, likeness, labels, domains)
    assert (scores[1200:] > 0.5).all() and (scores[:1200] > 0.5).sum() <= 12
