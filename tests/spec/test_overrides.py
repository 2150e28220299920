"""A misspelt or hidden override is refused before training, and a helper is not."""

import abc

import pytest

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from dgproto_algo.spec.overrides import refuse_failed_overrides
from tests.support import plugin, train_flags


def subclass(base, *names):
    return type("Mine", (base,), dict.fromkeys(names, lambda self: None))


@pytest.mark.parametrize(
    ("base", "name", "meant"),
    [
        (dg.ProtoCollab, "mask", "masks"),
        (dg.ProtoCollab, "update_prototypes", "updated_prototypes"),
        (dg.ERM, "objectives", "objective"),
        (dg.ERM, "Build", "build"),
        (dg.ERM, "biuld", "build"),
        (dg.ERM, "training_step", "objective"),
        (dg.Callback, "on_train_begin", "on_start"),
        (dg.Callback, "on_epoch_end", "on_checkpoint"),
        (dg.Callback, "shouldstop", "should_stop"),
    ],
)
def test_a_misspelt_override_is_refused_with_the_name_that_was_meant(base, name, meant):
    with pytest.raises(dg.UserError, match=rf"Mine\.{name}\(\) .* did you mean {meant}\(\)"):
        refuse_failed_overrides([subclass(base, name)])


@pytest.mark.parametrize(
    ("names", "with_slip"),
    [
        (["_mask"], "mask"),
        (["mask", "masks"], "objectives"),
        (["predict_proba", "get_features", "on_cpu", "after_warmup"], "stepp"),
    ],
    ids=["private", "beside the override", "another name"],
)
def test_only_the_slip_is_refused_among_other_unused_methods(names, with_slip):
    refuse_failed_overrides([subclass(dg.ProtoCollab, *names)])
    with pytest.raises(dg.UserError, match=rf"Mine\.{with_slip}\("):
        refuse_failed_overrides([subclass(dg.ProtoCollab, *names, with_slip)])


def test_a_method_that_a_callback_calls_is_a_helper():
    class Caller(dg.Callback):
        def on_start(self):
            self.model.mask()

    algorithm = subclass(dg.ProtoCollab, "mask")
    refuse_failed_overrides([algorithm, Caller])
    with pytest.raises(dg.UserError, match="no code of the run names it"):
        refuse_failed_overrides([algorithm])


def test_neither_a_local_variable_nor_a_call_of_super_makes_a_method_a_helper():
    class Mine(dg.ProtoCollab):
        def mask(self, z, labels):
            return super().mask(z, labels)

        def margin_loss(self, logits, y):
            mask = y > 0
            return logits[mask].sum()

    with pytest.raises(dg.UserError, match="did you mean masks"):
        refuse_failed_overrides([Mine])


@pytest.mark.parametrize(
    ("base", "name"), [(dg.ERM, "objective"), (dg.ProtoCollab, "masks"), (dg.Callback, "in_step")]
)
def test_a_mixin_is_refused_only_where_our_method_hides_its_own(base, name):
    mixin, helpers = (type("Mixin", (), {key: lambda self: None}) for key in (name, "describe"))
    refuse_failed_overrides([type("Mine", (mixin, base, helpers), {})])
    refuse_failed_overrides([type("Mine", (base, mixin), {name: vars(mixin)[name]})])
    with pytest.raises(dg.UserError, match=rf"Mixin\.{name}\(\) would never run.* Mixin first"):
        refuse_failed_overrides([type("Mine", (base, mixin), {})])


@pytest.mark.parametrize("parent", [object, dg.Algorithm, dg.ERM])
def test_a_mixin_is_hidden_whatever_its_parent_and_behind_a_call_of_super(parent):
    class Smooth(parent):
        def objective(self, batch): ...

    class Extended(dg.ProtoCollab, Smooth):
        def objective(self, batch):
            return super().objective(batch)

    class Both(dg.ProtoCollab, Smooth):
        def objective(self, batch):
            return super().objective(batch) | Smooth.objective(self, batch)

    refuse_failed_overrides([Both])
    for cls in (Extended, type("Mine", (dg.ProtoCollab, Smooth), {})):
        with pytest.raises(dg.UserError, match=r"Smooth\.objective\(\) would never run"):
            refuse_failed_overrides([cls])


def test_a_mixin_may_come_last_to_say_what_it_needs_but_not_to_override():
    class Needs(abc.ABC):
        @abc.abstractmethod
        def predict(self, x): ...

        def objective(self, batch):
            raise NotImplementedError

    refuse_failed_overrides([type("Mine", (dg.ERM, Needs), {})])
    with pytest.raises(dg.UserError, match=r"Mine\.build\(\) would never run"):
        refuse_failed_overrides([type("Outer", (dg.ERM, subclass(Needs, "build")), {})])


def test_the_command_refuses_a_misspelt_override_and_writes_no_run(tmp_path, capsys):
    text = "import dgproto_algo as dg\n@dg.register_algorithm\nclass Mine(dg.ProtoCollab):\n"
    file = plugin(tmp_path, text + "    def mask(self, z, labels): return [z, z]\n")
    assert main(["train", *train_flags(tmp_path / "run", algorithm="Mine", plugin=file)]) == 2
    assert "did you mean masks()" in capsys.readouterr().err
    assert not (tmp_path / "run/run.json").exists()
