"""Plugins as a new user writes them, mistakes included."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from dgproto_algo.hparams.spec import FRACTION, uniform
from dgproto_algo.results import collect
from dgproto_algo.spec import plugins
from dgproto_algo.spec.resolve import resolve
from noise_protocols import corrupt_labels, register_noise, transition_matrix
from sweeps.cli import main as sweeps
from sweeps.task import Task
from tests.support import EXAMPLES, SMOOTHED, minibatches, plugin, train, train_flags

SHORT = {"dataset": "Debug28", "steps": 2, "device": "cpu", "hparams": {"backbone": "digits_cnn"}}


def labels(folder, selection="iid"):
    frame = collect(folder, selections=[selection])
    return sorted(set(frame.label))


def test_a_plugins_algorithm_and_noise_train_under_their_own_names(tmp_path):
    hparams = {"smoothing": 0.3, "noise_type": "to_first", "noise_rate": 1}
    options = {"algorithm": "Smoothed", "plugin": plugin(tmp_path), "dataset": "Debug28"}
    summary = train(tmp_path / "run", hparams, **options)
    assert summary["overrides"] == hparams | {"batch_size": 4}
    assert list(summary["plugins"]) == ["smoothed"]
    assert {row.split(",")[-1] for row in (tmp_path / "run/noise.csv").read_text().split()[1:]} == {
        "0"
    }
    assert labels(tmp_path) == ["Smoothed (smoothing=0.3)"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import no_such_library", ["line 1", "No module named 'no_such_library'"]),
        ("x = (", ["SyntaxError"]),
        ("import sys\nsys.exit(3)", ["line 2", "SystemExit"]),
        (SMOOTHED.replace("Smoothed", "CORAL"), ["'CORAL' is in use"]),
        (SMOOTHED.replace('"to_first"', '"pair"'), ["'pair' is in use"]),
        (SMOOTHED.replace("(dg.ERM)", ""), ["no subclass of dgproto_algo.Algorithm"]),
        (SMOOTHED.replace("def objective", "def update"), ["overrides update()"]),
        ("import dgproto_algo as dg\ndg.register_dataset('PACS')(len)", ["'PACS' is in use"]),
        (
            "import dgproto_algo as dg\n@dg.register_callback\nclass Last(dg.Callback): pass",
            ["'last' is in use"],
        ),
    ],
)
def test_a_faulty_plugin_gets_one_line(text, words, tmp_path, capsys):
    assert main(["train", "--plugin", str(plugin(tmp_path, text))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in ["smoothed.py", *words])


@pytest.mark.parametrize("name", ["missing.py", "missing", "some/where"])
def test_a_missing_plugin_is_named(name, capsys):
    assert main(["collect", "--input_dir", ".", "--plugin", name]) == 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "hook", "arguments"),
    [
        ("on_end", lambda self: None, "self, summary"),
        ("on_end", torch.no_grad()(lambda self: None), "self, summary"),
        ("on_log", staticmethod(lambda: None), "self, row"),
        ("after_step", lambda self, step: None, "self, step, terms"),
        ("choice", lambda self, trainer: None, "self"),
    ],
)
def test_a_hook_with_other_arguments_is_refused_before_any_training(name, hook, arguments):
    mixin = type("Mixin", (), {name: hook})
    with pytest.raises(dg.UserError, match=rf"Mine\.{name}\(\) must take .*\({arguments}\)"):
        dg.register_callback(type("Mine", (mixin, dg.Callback), {}))


def test_a_hook_may_rename_or_gather_its_arguments():
    class Lenient(dg.Callback):
        def after_step(self, *ignored): ...
        def on_end(self, results, verbose=False): ...

        @staticmethod
        def on_log(row): ...

    assert dg.register_callback(Lenient) is Lenient


def test_an_algorithm_without_a_loss_gets_one_line(tmp_path, capsys):
    text = "import dgproto_algo as dg\n@dg.register_algorithm\nclass Empty(dg.Algorithm): pass"
    flags = train_flags(tmp_path / "run", algorithm="Empty", plugin=plugin(tmp_path, text))
    assert main(["train", *flags]) == 2
    assert "Empty has no loss; give it an objective()" in capsys.readouterr().err


def test_a_plugin_may_have_a_librarys_name_and_import_its_neighbour(tmp_path):
    plugin(tmp_path, name="neighbour.py")
    file = plugin(tmp_path, "import neighbour, json; assert json.loads('1')", "json.py")
    dg.load_plugins([file, file, tmp_path / "neighbour"])
    assert plugins.public_name(dg.Smoothed.__module__) == "neighbour"


def test_installed_packages_register_by_entry_point(tmp_path, monkeypatch):
    plugin(tmp_path)
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[dgproto.plugins]\na = smoothed\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_installed.cache_clear()
    assert dg.default_hparams("Smoothed", "PACS")["smoothing"] == 0.1


def test_a_subclass_inherits_keys_but_no_promises():
    @dg.register_algorithm
    class Renamed(dg.ProtoCollab):
        defaults = (dg.Hparam("share", 0.5, FRACTION, "", uniform(0, 1)),)

    class Wider(Renamed):
        defaults = {"proj_dim": 7, "lr": 0.5}

        def predict(self, x):
            return super().predict(x)

    assert 0.5 != dg.random_hparams("Renamed", "PACS", 1)["share"] < 1
    with pytest.raises(dg.UserError, match="share must be a number from 0 to 1"):
        resolve("Renamed", "PACS", {"share": 2})
    with pytest.raises(dg.UserError, match="of Renamed, not of ERM"):
        resolve("ERM", "PACS", {"share": 1})
    model = Wider((1, 28, 28), 5, 3, {"backbone": "digits_cnn"})
    assert model.alignment.prototypes.shape == (5, 7) and model.hparams["lr"] == 0.5
    assert model.update(minibatches())["loss"] > 0
    assert (Renamed.needs_images, Renamed.batch_dependent) == (True, False)
    assert Wider.batch_dependent and not dg.ProtoCollab.needs_images


def test_runs_are_not_pooled_across_a_changed_default(tmp_path):
    for trial, default in enumerate([0.1, 0.2]):

        class Mine(dg.ERM):
            defaults = {"smoothing": default}

        dg.train(Mine, output_dir=tmp_path / str(trial), trial_seed=trial, **SHORT)
    assert labels(tmp_path) == ["Mine (default smoothing=0.1)", "Mine (default smoothing=0.2)"]


def test_a_default_for_a_shared_key_shows_in_tables(tmp_path):
    class Mine(dg.ERM):
        defaults = {"backbone": "digits_cnn", "lr": 0.25}

    dg.train(Mine, output_dir=tmp_path, **SHORT | {"hparams": {}})
    row = collect(tmp_path).iloc[0]
    assert row.backbone == "digits_cnn" and "lr=0.25" in str(row.caveats)


def test_batches_number_the_training_images_and_the_steps(tmp_path):
    seen = []

    class Spy(dg.ERM):
        def prepare(self, num_images, num_steps):
            seen.append((num_images, num_steps))

        def objective(self, minibatches):
            for (x, y), indices in zip(minibatches, minibatches.indices, strict=True):
                seen.extend(
                    (minibatches.step, *one) for one in zip(indices.tolist(), x, y, strict=True)
                )
            return super().objective(minibatches)

    dg.train(Spy, output_dir=tmp_path, **SHORT | {"steps": 3})
    size, *samples = seen
    assert size == (26, 3) and {step for step, *_ in samples} == {0, 1, 2}
    images = {(index, x.sum().item(), y.item()) for _, index, x, y in samples}
    assert sorted(index for index, *_ in images) == list(range(26))
    assert len({total for _, total, _ in images}) == 26


def test_indices_that_are_not_there_are_refused():
    dg.load_plugins([EXAMPLES / "self_adaptive.py"])
    model = dg.SelfAdaptive((1, 28, 28), 5, 3, {"backbone": "digits_cnn"})
    model.prepare(12, 10)
    with pytest.raises(dg.UserError, match="dgproto train"):
        model.update(list(minibatches()))
    indices = torch.arange(12).split(4)
    with pytest.raises(dg.UserError, match="cuda_graph"):
        model.step(dg.Batch(minibatches(), indices))
    assert model.update(dg.Batch(minibatches(), indices, step=5))["weight"] < 1


def test_a_loss_that_is_no_dict_is_explained(tmp_path):
    class Bare(dg.ERM):
        def objective(self, minibatches):
            return F.cross_entropy(self.predict(minibatches[0][0]), minibatches[0][1])

    with pytest.raises(dg.UserError, match='a dict with a "loss"'):
        dg.train(Bare, output_dir=tmp_path, **SHORT)


@pytest.mark.parametrize(
    "wrong", [lambda y: y[1:], lambda y: y + 3, lambda y: y / 2, lambda y: None]
)
def test_noise_that_returns_no_labels_is_refused(wrong, tmp_path, capsys):
    register_noise("wrong")(lambda labels, num_classes, rate, rng: wrong(labels))
    noise = {"noise_type": "wrong", "noise_rate": 0.5}
    assert main(["train", *train_flags(tmp_path, noise, dataset="Debug28")]) == 2
    assert "the noise wrong returned wrong labels" in capsys.readouterr().err


def test_a_new_noise_is_itself_and_follows_its_seed():
    register_noise("any")(
        lambda labels, classes, rate, rng: rng.integers(classes, size=len(labels))
    )
    draws = [corrupt_labels(np.zeros(50, int), 3, "any", 0.1, seed).tolist() for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2] and draws[0].count(0) < 40
    with pytest.raises(ValueError, match="not known"):
        transition_matrix(3, "any", 0.1)


def test_a_grid_names_its_plugins_from_its_own_folder(tmp_path, monkeypatch):
    plugin(tmp_path)
    grid = {"plugins": "smoothed.py", "datasets": "Debug28", "algorithms": ["ERM", "Smoothed"]}
    grid |= {"trials": 1, "test_envs": [0], "steps": 1, "vary": {"smoothing": [0.1, 0.2]}}
    grid["hparams"] = SHORT["hparams"]
    (tmp_path / "grid.json").write_text(json.dumps(grid))
    monkeypatch.setattr(Task, "run", lambda task, slot: task.work())
    words = [str(tmp_path / "grid.json"), "--output_dir", str(tmp_path / "runs"), "--device", "cpu"]
    assert sweeps(["launch", *words]) == 0
    runs = [json.loads(file.read_text()) for file in tmp_path.glob("runs/*/run.json")]
    assert [run["args"]["plugin"] for run in runs] == [[str(tmp_path / "smoothed.py")]] * 3
    assert labels(tmp_path / "runs") == ["ERM", "Smoothed", "Smoothed (smoothing=0.2)"]
