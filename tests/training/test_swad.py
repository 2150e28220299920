import importlib.util
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close

from dgproto_algo.algorithms.baselines.erm import ERM
from dgproto_algo.training.callbacks.eoa import MovingAverage
from dgproto_algo.training.callbacks.swad import Swad
from dgproto_algo.training.finish import refresh_batch_norm
from dgproto_algo.training.loop import Trainer
from dgproto_algo.training.weights import Best, snapshot
from tests.support import read_lines, train

SETTINGS = {"n_converge": 3, "n_tolerance": 6, "tolerance_ratio": 0.3}
# Losses at steps 0, 10, 20, ..., and the first and last step of the average.
CURVES = {
    "early": ([5, 1, 1.1, 1.2, 1.3, 2, 2, 2, 2, 2, 2, 0.1, 0.1], (1, 40)),
    "at the very start": ([1, 1.1, 1.2, 2, 2, 2, 2, 2, 2], (0, 20)),
    "late": ([9, 8, 7, 6, 5, 1.3, 1.2, 1.1, 1.05, 1, 1.1, 1.2], (61, 110)),
    "late, reaching back one": ([9, 8, 7, 6, 1.2, 1.1, 1, 1.1, 1.2, 1.2, 1.2, 1.2], (41, 110)),
    "reaching back two at most": ([1.26, 1.25, 1.24, 1.23, 1.2, 1.1, 1, 1.1, 1.2], (31, 80)),
    "a start above the threshold": ([9, 8, 7, 1.2, 1.1, 1, 1.1, 1.2], (31, 70)),
    "an end above the threshold": ([9, 3, 1.2, 2, 1, 1.1, 1.2], (31, 60)),
    "exactly at the threshold": ([9, 1.3, 1.3, 1, 1, 1, 1.3, 1.4], (11, 60)),
    "none": ([9, 8, 7, 6, 5, 4], (41, 50)),
    "never ends": ([9, 8, 5, 1, 1.1, 1.2, 2, 2, 2, 2, 2, 1.2, 1.3], (21, 120)),
    "cut off above the threshold": ([9, 8, 5, 1, 1.1, 1.2, 1.2, 1.2, 1.2, 1.2, 2, 2], (21, 90)),
}


def follow(losses, every=10):
    """Return SWAD after random weights, those weights, and the most segments it ever held."""
    model = torch.nn.Linear(3, 1, bias=False)
    swad, history, held = Swad(model, SETTINGS), [], 0
    for step in range(every * (len(losses) - 1) + 1):
        history.append(model.weight.data.normal_().clone())
        swad.sum.add()
        if step % every == 0:
            swad.on_checkpoint({"step": step, "val_loss": losses[step // every]})
            valley = swad.valley
            held = max(held, len([*valley.window, *filter(None, [valley.valley, valley.pending])]))
    return swad, torch.stack(history), held


@pytest.mark.parametrize(("losses", "steps"), CURVES.values(), ids=CURVES)
def test_scripted_curves(losses, steps, capsys):
    swad, history, _ = follow(losses)
    choice = swad.choice()
    assert choice.facts["steps"] == list(steps)
    assert_close(choice.weights["weight"], history[steps[0] : steps[1] + 1].mean(dim=0))
    assert ("found no valley" in capsys.readouterr().err) != choice.facts["converged"]


@given(st.lists(st.sampled_from([1, 1.1, 1.25, 1.5, 2, 3]), min_size=1, max_size=40))
def test_any_curve_gives_the_plain_mean_in_bounded_memory(losses):
    swad, history, held = follow(losses, every=3)
    segment = swad.valley.result()
    assert_close(segment.mean["weight"], history[segment.first : segment.last + 1].mean(dim=0))
    assert held <= 5


@pytest.fixture
def reference_segments(swad_checkout, monkeypatch):
    """Return a function from losses to the segments that khanrc/swad averages, with repeats."""

    class Model:
        def __init__(self, source):
            self.members, self.start_step, self.end_step = list(source.members), 0, source.end_step

        def update_parameters(self, other, **steps):
            self.members += other.members

        cpu = cuda = lambda self: self

    lib = types.SimpleNamespace(swa_utils=types.SimpleNamespace(AveragedModel=Model))
    monkeypatch.setitem(sys.modules, "domainbed.lib", lib)
    monkeypatch.setitem(sys.modules, "domainbed", types.SimpleNamespace(lib=lib))
    spec = importlib.util.spec_from_file_location("swad", swad_checkout / "domainbed" / "swad.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def segments(losses):
        evaluator = types.SimpleNamespace(logger=types.SimpleNamespace(error=print))
        valley = module.LossValley(evaluator, **SETTINGS)
        for index, loss in enumerate(losses):
            segment = Model(types.SimpleNamespace(members=[index], end_step=index))
            valley.update_and_evaluate(segment, None, loss, None)
        return valley.get_final_model().members

    return segments


def our_segments(losses):
    segment = follow(losses, every=1)[0].valley.result()
    return set(range(segment.first, segment.last + 1))


def test_ranges_are_the_reference_codes_away_from_the_ends_of_the_run(reference_segments):
    random, compared = np.random.default_rng(0), 0
    for _ in range(300):
        steps = np.arange(30)
        trend = 3 * np.exp(-steps / random.uniform(1, 4)) + 1 + random.uniform(0, 0.08) * steps
        losses = (trend * random.normal(1, 0.08, 30)).tolist()
        if 3 <= (follow(losses, every=1)[0].valley.converged_step or 0) < 24:
            theirs, compared = reference_segments(losses), compared + 1
            assert set(theirs) == our_segments(losses)
    assert compared > 250


def test_the_documented_differences_from_the_reference_code(reference_segments):
    late = CURVES["late, reaching back one"][0]
    assert reference_segments(late).count(6) == 3 and set(reference_segments(late)) == our_segments(
        late
    )
    at_the_end = [9, 8, 7, 6, 5, 1, 1.1, 1.2]
    assert set(reference_segments(at_the_end)) - our_segments(at_the_end) == {3, 4}
    at_the_start = [1.3, 1.2, 1, 3, 1.1, 1.1, 1.1, 1.1, 1.1]
    assert our_segments(at_the_start) - set(reference_segments(at_the_start)) == {1}


@pytest.fixture
def history(monkeypatch):
    states, original = [], ERM.step

    def step(self, minibatches):
        terms = original(self, minibatches)
        states.append(snapshot(self))
        return terms

    monkeypatch.setattr(ERM, "step", step)
    return states


def mean_of(states, name):
    return torch.stack([state[name] for state in states]).mean(dim=0)


def test_a_run_saves_the_plain_means_and_is_otherwise_unchanged(tmp_path, history):
    options = {"steps": 24, "checkpoint_freq": 3}
    selections = train(tmp_path, {"swad": True, "eoa": True, "eoa_start": 5}, **options)[
        "selections"
    ]
    for name in ("swad", "eoa"):
        first, last = selections[name]["steps"]
        for key, saved in load_file(tmp_path / f"{name}.safetensors").items():
            assert_close(saved, mean_of(history[first : last + 1], key))
    rows = [row for row in read_lines(tmp_path / "curve.jsonl") if "eoa_val_acc" in row]
    best = max(rows, key=lambda row: row["eoa_val_acc"])
    assert selections["eoa"]["steps"] == [5, best["step"]]
    assert selections["eoa"]["val_acc"] == best["eoa_val_acc"]
    assert train(tmp_path / "plain", **options)["selections"].items() < selections.items()


def test_stopping_at_the_valleys_end_is_recorded(tmp_path, monkeypatch):
    original, (losses, _) = Trainer._validate, CURVES["early"]
    monkeypatch.setattr(Trainer, "_validate", lambda t, e: (*original(t)[:2], losses[t.step]))
    options = {"steps": 13, "checkpoint_freq": 1, "dataset": "Debug28"}
    stopped = train(tmp_path / "stop", {"swad": True, "swad_stop": True}, **options)
    whole = train(tmp_path / "whole", {"swad": True}, **options)
    assert (stopped["stopped_early"], stopped["selections"]["last"]["step"]) == (True, 10)
    assert (
        not whole["stopped_early"] and whole["selections"]["swad"] == stopped["selections"]["swad"]
    )


def test_batch_norm_that_is_not_frozen_is_refreshed(tmp_path):
    train(tmp_path, {"swad": True}, algorithm="ARM", dataset="Debug28", steps=3)
    swad = load_file(tmp_path / "swad.safetensors")
    last = torch.load(tmp_path / "model.pkl", weights_only=True)["model_dict"]
    # The context network never changes: its true mean is the limit that three steps of momentum
    # 0.1 have come 27% of the way to.
    key = "context_net.1.running_mean"
    assert_close(swad[key] * (1 - 0.9**3), last[key], atol=0.005, rtol=0)
    assert last[key].abs().max() > 0.05


def test_without_tolerance_to_spare_the_valley_reaches_no_further_back():
    swad = Swad(torch.nn.Linear(1, 1), SETTINGS | {"n_tolerance": 3})
    for step, loss in enumerate([1.2, 1.15, 1.1, 1, 1.1, 1.2]):
        swad.on_checkpoint({"step": step, "val_loss": loss})
    assert swad.choice().facts["steps"] == [3, 5]


def test_the_best_of_equals_is_the_earliest():
    best = Best()
    for step, accuracy in enumerate([0.2, 0.5, 0.5, 0.4]):
        best.offer(accuracy, step, torch.nn.Identity())
    assert best.step == 1


def test_the_moving_average_takes_every_step_from_its_start_and_live_statistics():
    model = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(1))
    average, seen = MovingAverage(model, {"eoa_start": 2}), []

    def validate():
        seen.append((norm.weight.item(), norm.running_mean.item()))
        return len(seen)

    average.trainer = types.SimpleNamespace(step=0, validation_accuracy=validate)
    assert average.choice() is None
    for step in range(5):
        average.before_step(step)
        norm.weight.data.fill_(step)
        norm.running_mean.fill_(10 * step)
        average.sum.add()
        average.on_checkpoint({"step": step})
    assert seen == [(2, 20), (2.5, 25), (3, 30)] and norm.weight.item() == 4
    assert average.choice().facts == {"steps": [2, 4], "started": True}


@pytest.mark.parametrize(("count", "mean"), [(3, 1), (500, 49.5)])
def test_a_refresh_is_the_plain_mean_of_100_batches_at_most_without_dropout(count, mean):
    model = torch.nn.Sequential(torch.nn.Dropout(1), torch.nn.BatchNorm1d(1))
    model.predict = model.forward
    refresh_batch_norm(model, lambda index: torch.full((2, 1), float(index)), count)
    assert model[1].running_mean.item() == pytest.approx(mean)
    assert model[0].training and model[1].momentum == 0.1


@pytest.mark.parametrize(("criterion", "steps"), [("ce", (0, 1)), ("error", (3, 11))])
def test_the_error_keeps_the_valley_open_while_a_confident_models_loss_rises(criterion, steps):
    hparams = {"n_converge": 3, "n_tolerance": 3, "tolerance_ratio": 0.1, "swad_loss": criterion}
    swad = Swad(torch.nn.Linear(1, 1), hparams)
    for step, accuracy in enumerate([0.1, 0.3, 0.5, 0.6, *[0.59] * 8]):
        swad.in_step()
        swad.on_checkpoint({"step": step, "val_loss": 2 + step, "val_acc": accuracy})
    assert (swad.valley.result().first, swad.valley.result().last) == steps
