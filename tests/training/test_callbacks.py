"""The loop's promises to a callback, across interruptions too."""

import random
import signal

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import dgproto_algo as dg
from dgproto_algo.results import collect
from dgproto_algo.spec.catalog import CALLBACKS
from dgproto_algo.training.resume import Stopped
from tests.support import EXAMPLES, ROOT, read_lines

SMALL = {"backbone": "digits_cnn", "batch_size": 4}


def run(folder, algorithm="ERM", hparams=(), **flags):
    flags = {"dataset": "Debug28", "steps": 5, "checkpoint_freq": 2, "device": "cpu"} | flags
    return dg.train(algorithm, output_dir=folder, hparams=SMALL | dict(hparams), **flags)


def recorder(name, calls, stop_in=None):
    """Register a callback that notes its hooks, and evaluates in each that may."""

    def note(self, *call):
        if call == stop_in and "stopped" not in calls:
            calls.append("stopped")
            signal.raise_signal(signal.SIGTERM)
        self.trainer.validation_accuracy()
        calls.append((name, *call))

    hooks = {
        "before_step": lambda self, step: note(self, "before", step),
        "after_step": lambda self, step, terms: note(self, "after", step),
        "on_checkpoint": lambda self, row: note(self, "checkpoint", row["step"]) or {name: 1},
        "on_log": lambda self, row: note(self, "log", row["step"]),
    }
    dg.register_callback(type(name, (dg.Callback,), hooks))


@pytest.mark.parametrize("hook", ["before", "after", "checkpoint", "log"])
def test_each_hook_is_served_once_wherever_a_signal_lands(hook, tmp_path):
    on, unbroken, broken = {"one": True, "two": True}, [], []
    recorder("one", unbroken), recorder("two", unbroken)
    run(tmp_path / "unbroken", hparams=on)
    assert [call[1] for call in unbroken[:8:2]] == ["before", "after", "checkpoint", "log"]
    recorder("one", broken), recorder("two", broken, stop_in=(hook, 2))
    with pytest.raises(Stopped):
        run(tmp_path / "broken", hparams=on)
    run(tmp_path / "broken", hparams=on)
    assert [call for call in broken if call != "stopped"] == unbroken
    curve = read_lines(tmp_path / "broken/curve.jsonl")
    assert [(row["step"], row["one"], row["two"]) for row in curve] == [
        (s, 1, 1) for s in (0, 2, 4)
    ]


def test_a_callback_can_stop_the_run_and_add_to_the_summary(tmp_path):
    closed = []

    @dg.register_callback
    class Early(dg.Callback):
        def should_stop(self):
            return self.trainer.step > 0

        def on_end(self, summary):
            summary["early"] = self.trainer.step

        def close(self):
            closed.append(True)

    assert run(tmp_path / "off").summary["steps_taken"] == 5 and not closed
    summary = run(tmp_path / "on", hparams={"early": True}).summary
    assert (summary["early"], summary["stopped_early"], closed) == (2, True, [True])


def test_the_ema_example_is_the_average_and_has_its_own_rows(tmp_path):
    history = []

    @dg.register_callback
    class History(dg.Callback):
        switch = None

        def before_step(self, step):
            history.append(self.model.classifier.weight.detach().clone())

    flags = {"plugin": EXAMPLES / "ema.py", "dataset": "RotatedDigits"}
    on = {"ema": True, "ema_decay": 0.75}
    result = run(tmp_path / "erm", hparams=on, **flags)
    expected, *later = (
        *history,
        dg.load_model(result.output_dir, "last").algorithm.classifier.weight,
    )
    for weight in later:
        expected = 0.75 * expected + 0.25 * weight
    assert_close(load_file(tmp_path / "erm/ema.safetensors")["classifier.weight"], expected)
    figures = run(tmp_path / "other", "CORAL", on, **flags).summary["selections"]
    row = collect(tmp_path).query("selection == 'ema' and algorithm == 'CORAL'").iloc[0]
    assert figures["ema"]["ood_acc"] != figures["iid"]["ood_acc"]
    assert row["mean"] == pytest.approx(100 * figures["ema"]["ood_acc"])
    assert row.vs_erm == pytest.approx(
        row["mean"] - 100 * result.summary["selections"]["ema"]["ood_acc"]
    )
    with pytest.raises(dg.UserError, match="unknown selection 'emma'"):
        collect(tmp_path, selections=["emma"])


def stop_once(folder, algorithm):
    @dg.register_callback
    class Stop(dg.Callback):
        switch = None

        def after_step(self, step, terms):
            if step == 1:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped):
        run(folder, algorithm)
    return run(folder, algorithm).summary


def test_global_generators_resume(tmp_path):
    class Jittery(dg.ERM):
        def objective(self, minibatches):
            scale = random.gauss(1, 0.1) + np.random.normal(0, 0.1)  # noqa: NPY002
            return {"loss": scale * super().objective(minibatches)["loss"], "scale": scale}

    run(tmp_path / "unbroken", Jittery)
    assert not stop_once(tmp_path / "broken", Jittery)["caveats"]
    logits = [load_file(tmp_path / name / "logits.safetensors") for name in ("unbroken", "broken")]
    assert_close(*logits, rtol=0, atol=0)


def test_the_loop_names_no_callback():
    code = (ROOT / "dgproto_algo/training/loop.py").read_text().lower()
    assert not [name for name in [*CALLBACKS, "clean"] if name in code]
