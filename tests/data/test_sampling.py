from collections import Counter

import numpy as np
import pytest

from dgproto_algo.data.sampling import Pool

DRAWS = 200_000


def chances(images, labels, balanced):
    sizes = Counter(labels[image] for image in images)
    expected = np.zeros(len(labels))
    for image in images:
        expected[image] = 1 / len(sizes) / sizes[labels[image]] if balanced else 1 / len(images)
    return expected


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_draws_have_the_new_chances_and_change_no_more_than_they_must(seed, balanced):
    random = np.random.default_rng(seed)
    images, labels = random.permutation(30)[:20], random.integers(4, size=30)
    relabelled = np.where(random.random(30) < 0.3, random.integers(4, size=30), labels)
    dropped = random.permutation(30)[: 5 * seed]
    pool = Pool(images, labels, balanced)
    before = pool.draw(np.random.default_rng(1), DRAWS)
    pool.train_on(labels, images[:15])  # an earlier round must leave no trace
    pool.train_on(relabelled, dropped)
    after = pool.draw(np.random.default_rng(1), DRAWS)

    old = chances(images, labels, balanced)
    new = chances(set(images) - set(dropped), relabelled, balanced)
    assert np.bincount(before, minlength=30) / DRAWS == pytest.approx(old, abs=0.004)
    assert np.bincount(after, minlength=30) / DRAWS == pytest.approx(new, abs=0.004)
    assert not np.isin(after, dropped).any()
    assert (before != after).mean() == pytest.approx(abs(new - old).sum() / 2, abs=0.004)
