"""Look inside any Python object: what kind it is, what it holds, and whether it has changed."""

import contextlib
import functools
import inspect
import io
import logging
import pickle
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dgproto_algo.spec.plugins import is_library

CONTAINERS = (dict, list, deque, set, tuple, frozenset)
BUILDABLE = (*CONTAINERS, nn.Module, Optimizer, LRScheduler, SimpleNamespace)
GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (lambda g: g.get_state().numpy(), lambda g, s: g.set_state(torch.tensor(s))),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
}
_WITHOUT_DATA = (type(threading.Lock()), type(threading.RLock()), weakref.ref)


def is_resource(value: Any) -> bool:
    """Say whether the value is a file, a logger, or a library's object that can be closed."""
    if isinstance(value, Iterator | nn.Module):
        return isinstance(value, io.IOBase)
    kind = type(value)
    is_closable = hasattr(kind, "close") or hasattr(kind, "finish")
    return (is_closable and is_library(kind.__module__)) or isinstance(value, logging.Logger)


def is_code_or_resource(value: Any) -> bool:
    """Say whether the value is a class, module, function or resource, and so holds no progress."""
    is_code = isinstance(value, type | ModuleType | functools.partial) or inspect.isroutine(value)
    return is_code or is_resource(value)


def is_opaque(value: Any) -> bool:
    """Say whether the value may hold state that its items and its ``vars()`` do not show."""
    kind: Any = type(value)
    if isinstance(value, Tensor):
        return value.layout != torch.strided or value.is_complex() or value.is_quantized
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "OV"
    if isinstance(value, BUILDABLE) or kind in GENERATORS:
        return False
    has_slots = bool(getattr(kind, "__slots__", ()))
    return kind.__new__ is not object.__new__ or has_slots or not hasattr(value, "__dict__")


def items_of(value: Any) -> list[Any]:
    """Return a container's items, or a dict's keys and values in turn."""
    if isinstance(value, dict):
        return [part for entry in value.items() for part in entry]
    return list(value) if isinstance(value, CONTAINERS) else []


def children_of(path: str, value: Any) -> list[tuple[str, Any]]:
    """Return the path and the value of each item of a container, and of an object's ``vars()``."""
    children: list[tuple[str, Any]] = []
    if isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            name = f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{at}]"
            children.append((path.removesuffix(".__dict__") + name, item))
    elif isinstance(value, list | tuple | deque):
        children += [(f"{path}[{at}]", item) for at, item in enumerate(value)]
    if hasattr(value, "__dict__") and not (isinstance(value, Tensor) or is_opaque(value)):
        children.append((f"{path}.__dict__", vars(value)))
    return children


def bound_names(value: Any) -> list[str]:
    """Return the names of the attributes in which a tensor, partial or method holds objects."""
    if type(value) in (Tensor, nn.Parameter):
        return ["__dict__"]
    if isinstance(value, functools.partial):
        return ["func", "args", "keywords"]
    return ["__self__"] if inspect.isroutine(value) and hasattr(value, "__self__") else []


def host_addresses(value: Any) -> tuple[int, int] | None:
    """Return where the memory of an array or a CPU tensor starts and ends, if it has any."""
    if isinstance(value, np.ndarray) and value.size:
        reach = (np.array(value.shape, int) - 1) * np.array(value.strides, int)  # along each axis
        first = value.ctypes.data
        return first + reach[reach < 0].sum(), first + reach[reach > 0].sum() + value.itemsize
    if isinstance(value, Tensor) and value.is_cpu and (start := value.untyped_storage().data_ptr()):
        return start, start + value.untyped_storage().nbytes()
    return None


class _DataPickler(pickle.Pickler):
    """Pickles the data of objects that also hold a lambda or a lock, which ``pickle`` refuses."""

    ignored: Container[int] = ()  # the ids of objects whose data is left out

    def persistent_id(self, value: Any) -> int | None:
        """Return the ``id`` that stands for code, a resource or an ignored object; else None."""
        # Unlike in is_code_or_resource, bound methods and partials do not count: they hold data.
        is_code = isinstance(value, type | FunctionType | ModuleType)
        is_left_out = is_code or is_resource(value) or isinstance(value, _WITHOUT_DATA)
        return id(value) if is_left_out or id(value) in self.ignored else None


def pickled(value: Any, ignored: Container[int] = ()) -> bytes | None:
    """Return the value's pickle, or None if it has none. It only shows changes; none is loaded.

    Changes within the objects whose ids are ``ignored`` do not show.
    """
    pickler = _DataPickler(file := io.BytesIO())
    pickler.ignored = ignored
    with contextlib.suppress(Exception):  # whatever the object's own methods raise
        pickler.dump(value)
        return file.getvalue()
    return None


def may_have_changed(value: Any, first: Any) -> bool:
    """Say whether the value may differ from ``first``, its initial items or pickle."""
    if is_opaque(value):
        return isinstance(value, Iterator) if first is None else pickled(value) != first
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    if isinstance(value, (Tensor, *GENERATORS)):  # a write through .data leaves no trace
        return True
    return not identical(items_of(value), first)


def identical(now: list[Any], first: list[Any]) -> bool:
    """Say whether two lists hold the very same objects, in the same order."""
    return len(now) == len(first) and all(a is b for a, b in zip(now, first, strict=True))
