"""State that hides in slots, sets or shared memory is restored or refused, and never lost."""

import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dgproto_algo.training.attributes import Attributes, UnsavableError
from dgproto_algo.training.introspection import host_addresses


@dataclasses.dataclass(slots=True)
class Slotted:
    calls: int
    function: object


class Counter:
    calls = 0

    def __init__(self):
        self.lock = threading.RLock()


def tracked(owner):
    return Attributes({"owner": owner}, {}, [], torch.device("cpu"))


def resumed(stopped, attributes, fresh):
    tracked(fresh).restore(attributes.state())
    assert vars(fresh).keys() == vars(stopped).keys()
    return fresh


@pytest.mark.parametrize(
    "function", [None, lambda: 1, np.random.RandomState(0).rand, threading.Lock()]
)
def test_a_helper_with_slots_is_refused_once_it_has_changed(function):
    attributes = tracked(owner := SimpleNamespace(helper=Slotted(0, function)))
    assert attributes.state() == []
    owner.helper.calls += 1
    with pytest.raises(UnsavableError, match="helper holds a Slotted"):
        attributes.state()


@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_helper_that_only_a_set_holds_is_refused_once_it_has_changed(kind):
    attributes = tracked(SimpleNamespace(helpers=kind([helper := Counter(), (1, 2), "a"])))
    assert attributes.state() == []
    helper.calls = 1
    with pytest.raises(UnsavableError, match="helpers holds a set of objects that may change"):
        attributes.state()


def test_a_set_is_refused_if_it_cannot_be_told_whether_its_helper_has_changed():
    (helper := Counter()).steps = (step for step in range(3))
    with pytest.raises(UnsavableError, match="helpers holds a set of objects that may change"):
        tracked(SimpleNamespace(helpers={helper})).state()


def test_a_set_of_named_parameters_is_restored():
    layers = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    stopped, fresh = (SimpleNamespace(layer=x, named={*x.named_parameters()}) for x in layers)
    attributes = tracked(stopped)
    stopped.layer.bias.data.fill_(7)
    assert dict(resumed(stopped, attributes, fresh).named)["bias"].item() == 7


def test_a_helper_in_a_set_is_restored_if_an_attribute_holds_it_too():
    stopped, fresh = (SimpleNamespace(all={one}, one=one) for one in (Counter(), Counter()))
    attributes = tracked(stopped)
    stopped.one.calls = 3
    assert [helper.calls for helper in resumed(stopped, attributes, fresh).all] == [3]


@pytest.mark.parametrize("is_initial", [True, False], ids=["from the start", "made later"])
@pytest.mark.parametrize(
    ("zeros", "view_of"),
    [
        (torch.zeros, torch.Tensor.numpy),
        (np.zeros, torch.from_numpy),
        (np.zeros, lambda table: torch.from_numpy(table[1])),
        (np.zeros, lambda table: table[::-1, 1]),
    ],
    ids=["array of a tensor", "tensor of an array", "tensor of a row", "reversed column"],
)
def test_a_late_view_that_involves_an_array_is_refused(zeros, view_of, is_initial):
    attributes = tracked(owner := SimpleNamespace(table=zeros((3, 2))))
    if not is_initial:
        owner.table = zeros((3, 2))
    owner.view = view_of(owner.table)
    with pytest.raises(UnsavableError, match="holds a view of another array"):
        attributes.state()


def test_initial_views_and_late_rows_of_no_attribute_are_restored():
    stopped, fresh = (SimpleNamespace(table=t, view=t.numpy()) for t in torch.zeros(2, 3).unbind())
    attributes = tracked(stopped)
    stopped.view += 2
    stopped.rows = list(torch.arange(4).reshape(2, 2).numpy())
    resumed(stopped, attributes, fresh).view += 1
    assert fresh.table.tolist() == [3, 3, 3] and np.array_equal(fresh.rows, [[0, 1], [2, 3]])


@pytest.mark.parametrize("seed", range(5))
def test_an_arrays_addresses_run_from_its_lowest_item_to_the_end_of_its_highest(seed):
    random, table = np.random.default_rng(seed), np.arange(120, dtype=np.int32).reshape(4, 5, 6)
    view = table[tuple(slice(random.integers(4), None, random.choice([-2, 1, 3])) for _ in "ijk")]
    start, end = np.subtract(host_addresses(view.T), table.ctypes.data)
    assert (start, end) == (4 * view.min(), 4 * (view.max() + 1))  # an item's value is its place
