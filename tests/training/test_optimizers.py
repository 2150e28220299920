import signal

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import lr_scheduler
from torch.testing import assert_close

from dgproto_algo import ERM, algorithm_class
from dgproto_algo.algorithms.optimizers import lr_factor
from dgproto_algo.cli.main import main
from dgproto_algo.spec.resolve import default_hparams, resolve
from tests.support import minibatches, signal_at, train, train_flags

OPTIONS = {"dataset": "Debug28", "save_model_every_checkpoint": True}
SMALL = {"backbone": "digits_cnn"}


def weights(run, step):
    return torch.load(run / f"model_step{step}.pkl")["model_dict"]


@pytest.mark.parametrize(
    ("name", "reference"),
    [("sgd", lambda p, **k: torch.optim.SGD(p, momentum=0.9, **k)), ("adamw", torch.optim.AdamW)],
)
def test_a_step_is_pytorchs_with_the_head_at_its_own_rate(name, reference):
    hparams = SMALL | {"optimizer": name, "lr": 0.01, "weight_decay": 0.1, "head_lr_mult": 10}
    ours, twin = (ERM((1, 28, 28), 5, 3, hparams).double() for _ in range(2))
    twin.load_state_dict(ours.state_dict())
    groups = [{"params": twin.featurizer.parameters()}]
    groups += [{"params": twin.classifier.parameters(), "lr": 0.1}]
    twin.optimizer = reference(groups, lr=0.01, weight_decay=0.1)
    for seed in range(3):
        for model in (ours, twin):
            model.update(minibatches(seed=seed, dtype=torch.float64))
    assert_close(ours.state_dict(), twin.state_dict())


def test_an_algorithms_own_rates_are_multiplied():
    model = algorithm_class("MIRO")((1, 28, 28), 5, 3, SMALL | {"lr": 1, "head_lr_mult": 2})
    assert [group["lr"] for group in model.optimizer.param_groups] == [1, 2, 20]


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 35)),
        ("step", lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [15, 25])),
    ],
)
def test_the_schedule_is_pytorchs(schedule, after_warmup):
    hparams = default_hparams("ERM", "PACS") | {"lr_schedule": schedule, "lr_warmup_steps": 5}
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=1), [0.2, 0.4, 0.6, 0.8, 1]
    scheduler = after_warmup(optimizer)
    for _ in range(35):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [lr_factor(step, 40, hparams) for step in range(40)] == pytest.approx(expected)


def test_a_run_follows_the_schedule(tmp_path):
    sgd = SMALL | {"optimizer": "sgd"}
    train(tmp_path / "warm", sgd | {"lr": 0.4, "lr_warmup_steps": 4}, **OPTIONS)
    train(tmp_path / "flat", sgd | {"lr": 0.1}, **OPTIONS)
    warm, flat = ([weights(tmp_path / run, step) for step in (0, 2)] for run in ("warm", "flat"))
    assert_close(warm[0], flat[0])
    assert not torch.allclose(warm[1]["classifier.weight"], flat[1]["classifier.weight"])


@pytest.mark.parametrize(
    ("algorithm", "optimizer"),
    [("ERM", "sgd"), ("SAM", "adam"), ("SagNet", "sgd"), ("CoTeaching", "adamw")],
)
def test_the_backbone_waits_for_the_head(algorithm, optimizer, tmp_path):
    hparams = SMALL | {"head_only_steps": 3, "weight_decay": 0.1, "optimizer": optimizer}
    train(tmp_path, hparams, algorithm=algorithm, **OPTIONS)
    first, second, third = (weights(tmp_path, step) for step in (0, 2, 4))
    for name in [name for name in first if name.endswith("weight")]:
        assert torch.equal(first[name], second[name]) == ("featurizer" in name)
        assert not torch.equal(second[name], third[name])


@pytest.mark.parametrize("batch", [5, 9])
def test_all_options_resume_exactly(batch, tmp_path, monkeypatch):
    hparams = SMALL | {"optimizer": "sgd", "lr_schedule": "cosine", "lr_warmup_steps": 2}
    hparams |= {"head_only_steps": 3, "head_lr_mult": 5, "eoa": True, "eoa_start": 4}
    train(tmp_path / "a", hparams, **OPTIONS)
    signal_at(monkeypatch, batch, signal.SIGTERM)
    assert main(["train", *train_flags(tmp_path / "b", hparams, **OPTIONS)]) == 143
    assert "resumed" not in str(train(tmp_path / "b", hparams, **OPTIONS)["caveats"])
    assert_close(*(load_file(tmp_path / run / "eoa.safetensors") for run in "ab"), rtol=0, atol=0)


def test_keys_without_an_effect_make_no_other_setting():
    idle = {"sgd_momentum": 0.5, "lr_milestones": [0.1], "gce_q": 0.2}
    assert resolve("ProtoCollab", "PACS", idle) == resolve("ProtoCollab", "PACS", {})


def test_a_warm_up_that_outlasts_the_run_is_a_caveat(tmp_path):
    summary = train(tmp_path, SMALL | {"lr_warmup_steps": 100}, dataset="Debug28")
    assert any("lr_warmup_steps" in said["text"] for said in summary["caveats"])


def test_domainbeds_own_algorithms_refuse_them(domainbed, tmp_path, capsys):
    assert main(["train", *train_flags(tmp_path, {"optimizer": "sgd"}, algorithm="IRM")]) == 2
    assert "its own optimiser" in capsys.readouterr().err
