import json

import numpy as np
import pytest

from dgproto_algo.data.sources.generated import generate
from dgproto_algo.data.splits import changed_labels, make_splits, real_noise_rate, split_domain
from dgproto_algo.hparams.spec import seed_hash
from dgproto_algo.spec.resolve import resolve
from tests.support import NOISE

DIGITS = generate("RotatedDigits", None, 0)


def splits(held_out=(0,), trial_seed=0, **overrides):
    return make_splits(DIGITS, held_out, trial_seed, resolve("ERM", "RotatedDigits", overrides))


def test_splits_are_domainbeds(shared):
    for case in json.loads((shared / "reference" / "domainbed_values.json").read_text())["splits"]:
        seed = seed_hash(case["trial_seed"], case["env"])
        source = split_domain(case["n"], seed, False, case["holdout_fraction"])
        target = split_domain(case["n"], seed, True, case["holdout_fraction"])
        parts = {"in": source["in"], "out": target["out"], "val": source["val"]}
        for name, part in (parts | {"id_test": source["id"]}).items():
            assert {"size": len(part), "first": part[:8].tolist()} == case[name]
        assert sorted(target["in"]) == sorted(source["in"])


def test_every_image_is_in_exactly_one_part():
    assert sorted(np.concatenate(list(splits((1, 3)).parts.values()))) == list(range(1797))


@pytest.mark.parametrize("noisy_val", [False, True])
def test_noise_is_exact_and_never_reaches_a_test_split(noisy_val):
    made = splits(**NOISE, noisy_val=noisy_val)
    for (env, part), indices in made.parts.items():
        corrupted = env != 0 and (part == "in" or (part == "val" and noisy_val))
        for label in range(10):
            members = indices[DIGITS.labels[indices] == label]
            wrong = (made.labels[members] != label).sum()
            assert wrong == (round(0.4 * len(members)) if corrupted else 0)


def test_noise_follows_the_trial_and_not_the_held_out_domain():
    first = splits((0,), **NOISE)
    train = first.parts[2, "in"]
    assert np.array_equal(first.labels[train], splits((1, 3), **NOISE).labels[train])
    assert np.array_equal(first.labels[train], splits(**NOISE, noisy_val=True).labels[train])
    assert not np.array_equal(first.labels, splits(trial_seed=1, **NOISE).labels)


def test_a_held_out_domain_has_the_noisy_labels_that_it_would_have_as_a_source():
    as_source, held_out = splits((0,), **NOISE), splits((1, 2), **NOISE, noisy_val=True)
    images = held_out.parts[2, "in"]
    assert np.array_equal(held_out.labels_as_source[images], as_source.labels[images])
    assert np.array_equal(held_out.labels[images], DIGITS.labels[images])


def test_the_real_rate_and_the_changed_labels_are_counted():
    made = splits(noise_type="pair", noise_rate=0.25)
    rows = changed_labels(made, DIGITS)
    assert all((int(old) + 1) % 10 == int(new) for *_, old, new in rows)
    assert real_noise_rate(made, DIGITS) == len(rows) / (3 * 360) == pytest.approx(0.25, abs=0.01)
