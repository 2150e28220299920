"""Save and restore all that some objects hold: optimisers, containers, helpers, generators.

A resumed run builds the same initial objects as the first process did. So each initial object is
known by its path, such as ``ERM.optimizer``, and is restored in place. Objects that were made
during training are built anew, and references between objects hold.

A state is a list of nodes, one for each object. Unlike a pickle, it names no function and imports
nothing. ``torch.load`` with ``weights_only`` cannot do this: it builds every object anew, and no
deque or defaultdict at all.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dgproto_algo.errors import UserError
from dgproto_algo.spec.plugins import is_built_in, is_library, public_name
from dgproto_algo.training.introspection import (
    BUILDABLE,
    CONTAINERS,
    GENERATORS,
    bound_names,
    children_of,
    host_addresses,
    identical,
    is_code_or_resource,
    is_opaque,
    is_resource,
    items_of,
    may_have_changed,
    pickled,
)

Node = dict[str, Any]  # one object. It refers to another by a list with that one's index.

_PLAIN = (type(None), bool, int, float, str)
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}


class UnsavableError(Exception):
    """Names an attribute that could not be restored, and says what to do about it."""

    def __init__(self, path: str, kind: str, remedy: str) -> None:
        super().__init__(f"{path} holds a {kind}, which cannot be saved ({remedy})")


class _Buffer(NamedTuple):
    """The addresses of an array's or a tensor's memory, from ``start`` up to ``end``."""

    start: int
    end: int
    path: str
    is_initial: bool
    is_array: bool


class Attributes:
    """Saves and restores every object that the ``owners`` reach, short of those ``outside``.

    ``loggers`` are owners that cannot change training. One that has since opened a file or a
    connection keeps its first attributes, and so opens it again.
    """

    def __init__(
        self,
        owners: Mapping[str, Any],
        outside: Mapping[str, Any],
        loggers: Sequence[Any],
        device: torch.device,
    ) -> None:
        """Walk the owners before training, and note each object's path and initial content."""
        self.device, self._loggers = device, loggers
        self.objects = dict(outside)
        self.paths = {id(value): path for path, value in outside.items()}
        self.first: dict[str, Any] = {}  # a container's items, or the pickle of an opaque object
        # A save knows an object by its first path, which avoids any method or tensor if it can.
        queue, deferred = deque(owners.items()), deque[tuple[str, Any]]()
        while queue or deferred:
            path, value = (queue or deferred).popleft()
            if type(value) in _PLAIN or id(value) in self.paths:
                continue
            while path in self.objects:
                path += "'"
            self.objects[path], self.paths[id(value)] = value, path
            if not is_code_or_resource(value):
                self.first[path] = pickled(value) if is_opaque(value) else items_of(value)
                queue += children_of(path, value)
            deferred += [(f"{path}.{name}", getattr(value, name)) for name in bound_names(value)]
        self.classes = {_class_name(type(value)): type(value) for value in self.objects.values()}
        # A set's order differs between processes, so what only a set holds can have no path.
        self._pathless = []
        for path, value in self.objects.items():
            if isinstance(value, set | frozenset):
                items = [item for item in value if type(item) not in _PLAIN]
                self._pathless.append((path, items, pickled(items, ignored=self.paths)))

    def state(self) -> list[Node]:
        """Return nodes for the objects that may have changed, or raise ``UnsavableError``."""
        for path, items, first in self._pathless:
            if first is None or pickled(items, ignored=self.paths) != first:
                raise UnsavableError(path, "set of objects that may change", "use a list")
        reopening = [
            self.paths[id(vars(logger))]
            for logger in self._loggers
            if any(is_resource(v) and id(v) not in self.paths for v in vars(logger).values())
        ]
        writer = _NodeWriter(self)
        # Tensors come first, so that a later view of one is known as such.
        for path in sorted(self.first, key=lambda at: not isinstance(self.objects[at], Tensor)):
            value = self.objects[path]
            if path not in reopening and may_have_changed(value, self.first[path]):
                writer.refer(value, path)
        writer.check_arrays_share_no_memory()
        return writer.nodes

    def restore(self, nodes: list[Node]) -> None:
        """Restore the initial objects in place from saved nodes, and rebuild any later objects."""
        reader = _NodeReader(self, nodes)
        for index in range(len(nodes)):
            reader.read([index])

    def class_named(self, name: str) -> Any:
        """Return the imported class ``module:qualname`` if it is safe to rebuild, else None."""
        module, _, qualname = name.partition(":")
        if module not in sys.modules:  # a plugin's is named after its folder, which may have moved
            moved = [m for m in list(sys.modules) if m != public_name(m) == public_name(module)]
            module = moved[0] if len(moved) == 1 else module
        if known := self.classes.get(f"{module}:{qualname}"):
            return known
        cls: Any = sys.modules.get(module)
        for attribute in qualname.split("."):
            cls = getattr(cls, attribute, None)
        if not isinstance(cls, type):
            return None
        is_known = issubclass(cls, (*BUILDABLE, *GENERATORS)) or hasattr(cls, "get_params")
        return cls if is_known or is_built_in(module) or not is_library(module) else None


class _NodeWriter:
    """Serialises objects as nodes: dicts of tensors, JSON values and references to other nodes."""

    def __init__(self, initial: Attributes) -> None:
        self.initial = initial
        self.nodes: list[Node] = []
        self._seen: dict[int, tuple[Any, int]] = {}  # holds each value, so that no id is reused
        self._memory: dict[object, Tensor] = {}  # the tensors of which others may be views
        self._buffers: list[_Buffer] = []

    def refer(self, value: Any, path: str) -> Any:
        """Return a plain value itself, or else ``[index]`` of its node, which is added if new."""
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, len(self.nodes)
            node: Node = {}
            self.nodes.append(node)
            node |= self._describe(value, self.initial.paths.get(id(value), path))
        return [self._seen[id(value)][1]]

    def check_arrays_share_no_memory(self) -> None:
        """Raise ``UnsavableError`` if an array shares memory that would be restored as two copies.

        Two initial objects may share it, since both are restored in place.
        """
        furthest = None  # of the buffers so far, the one that ends last
        for buffer in sorted(self._buffers, key=lambda buffer: (buffer.start, -buffer.end)):
            if furthest and buffer.start < furthest.end and (buffer.is_array or furthest.is_array):
                for view in (buffer, furthest):
                    if not view.is_initial:
                        raise UnsavableError(view.path, "view of another array", "copy it")
            if not furthest or buffer.end > furthest.end:
                furthest = buffer

    def _describe(self, value: Any, path: str) -> Node:
        """Return the node that serialises one object, or raise ``UnsavableError``."""
        is_initial, first = id(value) in self.initial.paths, self.initial.first
        node: Node = {"at": path} if is_initial else {}
        if is_initial and not (path in first and may_have_changed(value, first[path])):
            return node
        if isinstance(value, torch.device):
            return {"device": self._is_on_host(value)}
        if is_code_or_resource(value) or is_opaque(value):
            raise _refusal(path, value)
        if addresses := host_addresses(value):
            self._buffers.append(_Buffer(*addresses, path, is_initial, not torch.is_tensor(value)))
        if isinstance(value, Tensor):
            return node | self._tensor(value, path, is_initial)
        if isinstance(value, np.ndarray | np.generic):
            data = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
            facts = {"dtype": value.dtype.str, "shape": value.shape}
            return node | facts | {"array": data, "is_number": isinstance(value, np.generic)}
        if not is_initial:
            node |= self._constructor_fields(value, path)
            is_buildable = self.initial.class_named(node["class"]) is type(value)
            if not is_buildable or node.get("factory") not in (None, *_FACTORIES):
                raise _refusal(path, value)
        if type(value) in GENERATORS:
            node["random"] = self.refer(GENERATORS[type(value)][0](value), path)
        elif isinstance(value, dict):
            node |= self._changed_entries(value, path, first[path] if is_initial else [])
        elif isinstance(value, CONTAINERS):
            node["items"] = [self.refer(item, path) for item in value]
        return node

    def _constructor_fields(self, value: Any, path: str) -> Node:
        """Return the node's fields for rebuilding an object: its class, options and ``vars()``."""
        node: Node = {"class": _class_name(type(value))}
        if isinstance(value, defaultdict) and value.default_factory:
            node["factory"] = getattr(value.default_factory, "__name__", "")
        if isinstance(value, deque):
            node["maxlen"] = value.maxlen
        if isinstance(value, torch.Generator):
            node["place"] = self.refer(value.device, path)
        if isinstance(value, np.random.Generator):
            node["bits"] = type(value.bit_generator).__name__
        if hasattr(value, "__dict__"):
            node["vars"] = self.refer(vars(value), path)
        return node

    def _changed_entries(self, value: dict[Any, Any], path: str, first: list[Any]) -> Node:
        """Return a dict's changed entries as node fields: all, with ``clear``, if it lost a key.

        The rest are left out, since a resumed process may set them up otherwise.
        """
        keeps_keys = identical([*value][: len(first) // 2], first[::2])
        kept = dict(zip(first[::2], first[1::2], strict=True)) if keeps_keys else {}
        entries, owner = [], path.removesuffix(".__dict__")
        for key, item in value.items():
            if key not in kept or kept[key] is not item:
                place = f"{owner}.{key}" if isinstance(key, str) else owner
                entries.append([self.refer(key, place), self.refer(item, place)])
        return {"entries": entries, "clear": not keeps_keys}

    def _tensor(self, value: Tensor, path: str, is_initial: bool) -> Node:
        """Return a tensor's node fields: its gradient, and its data or the tensor that it views."""
        node: Node = {
            "is_parameter": isinstance(value, nn.Parameter),
            "requires_grad": value.is_leaf and value.requires_grad,
            "grad": self.refer(value.grad, path) if value.is_leaf else None,
        }
        if not is_initial and bound_names(value) and vars(value):
            node["vars"] = self.refer(vars(value), path)
        storage = value.untyped_storage()
        place = storage.data_ptr(), value.dtype
        base = self._memory.get(place)
        if base is not None and not is_initial:
            view = value.shape, value.stride(), value.storage_offset()
            return node | {"tensor": None, "base": self.refer(base, path), "view": view}
        strides = torch.empty_like(value, device="meta").stride()
        is_whole = strides == value.stride() and 0 < value.nbytes == storage.nbytes()
        if is_whole and storage.data_ptr():  # a subclass that wraps its data has no address
            self._memory.setdefault(place, value)
        # Fused optimisers walk a parameter and its moments as flat memory, so strides matter.
        return node | {"tensor": value, "strides": strides, "host": self._is_on_host(value.device)}

    def _is_on_host(self, device: torch.device) -> bool:
        """Say whether the device is of another type than the training device, so the CPU."""
        return device.type != self.initial.device.type


class _NodeReader:
    """Restores objects from nodes: the initial objects in place, and later ones built anew."""

    def __init__(self, initial: Attributes, nodes: list[Node]) -> None:
        self.initial, self.nodes = initial, nodes
        self._made: dict[int, Any] = {}

    def read(self, reference: Any) -> Any:
        """Return a plain value itself, or the object of node ``[index]``, restored only once."""
        if not isinstance(reference, list):
            return reference
        (index,) = reference
        if index not in self._made:
            node = self.nodes[index]
            if "at" in node and node["at"] not in self.initial.objects:
                raise UserError(f"resume.safetensors has {node['at']}, which this run lacks")
            value = self.initial.objects[node["at"]] if "at" in node else self._create(node)
            self._made[index] = value
            self._fill(value, node)
        return self._made[index]

    def _create(self, node: Node) -> Any:
        """Build a node's object. A mutable container or instance is empty until it is filled."""
        if "tensor" in node:
            tensor = self._tensor(node)
            return nn.Parameter(tensor, requires_grad=False) if node["is_parameter"] else tensor
        if "array" in node:
            return _array(node)[()] if node["is_number"] else _array(node)
        if "device" in node:
            return self._device(node["device"])
        cls = self.initial.class_named(node["class"])
        if cls is None:
            raise UserError(f"resume.safetensors needs {node['class']}, which is not imported")
        if cls is torch.Generator:
            return cls(self.read(node["place"]))
        if cls is np.random.Generator:
            kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
            return cls(kinds[node["bits"]]())
        if cls in GENERATORS:
            return cls()
        if issubclass(cls, tuple | frozenset):
            items = list(map(self.read, node["items"]))
            return cls._make(items) if hasattr(cls, "_make") else cls(items)
        value = cls.__new__(cls)
        if "maxlen" in node:
            deque.__init__(value, (), node["maxlen"])
        if "factory" in node:
            value.default_factory = _FACTORIES[node["factory"]]
        return value

    def _fill(self, value: Any, node: Node) -> None:
        """Put a node's data, attributes, generator state or items into ``value``, in place."""
        if "tensor" in node:
            if "at" in node:
                _overwrite(value, self._tensor(node))
            if value.is_leaf:
                value.requires_grad_(node["requires_grad"]).grad = self.read(node["grad"])
        if "array" in node and "at" in node:
            value[...] = _array(node)
        if "vars" in node:
            vars(value).update(self.read(node["vars"]))
        if "random" in node:
            GENERATORS[type(value)][1](value, self.read(node["random"]))
        if node.get("clear"):
            value.clear()
        for key, item in node.get("entries", ()):
            value[self.read(key)] = self.read(item)
        if "items" in node and not isinstance(value, tuple | frozenset):
            value.clear()
            add = value.update if isinstance(value, set) else value.extend
            add(map(self.read, node["items"]))

    def _tensor(self, node: Node) -> Tensor:
        """Return a node's tensor: a view of its base, or a copy with the saved strides."""
        if "view" in node:
            return self.read(node["base"]).detach().as_strided(*node["view"])
        saved, device = node["tensor"], self._device(node["host"])
        empty = torch.empty_strided(saved.shape, node["strides"], dtype=saved.dtype, device=device)
        return empty.copy_(saved)

    def _device(self, is_host: bool) -> torch.device:
        """Return the CPU if ``is_host``, or else the training device."""
        return torch.device("cpu") if is_host else self.initial.device


def _refusal(path: str, value: Any) -> UnsavableError:
    """Return the error that the value at ``path`` cannot be saved, with a remedy for its kind."""
    remedy = "keep its state in numbers, tensors, arrays or plain containers"
    if is_code_or_resource(value):
        remedy = "make it in build() or on_start()"
    elif isinstance(value, Iterator):
        remedy = "keep a counter or a list in its place"
    return UnsavableError(path, type(value).__name__, remedy)


def _overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Copy the saved values into the tensor in place, so that views of it stay valid.

    If the shape or the type differs, replace the tensor's data instead.
    """
    if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
        tensor.data = saved
    elif not torch.equal(tensor, saved.to(tensor.device)):  # a constant may not be writable
        tensor.detach().copy_(saved)


def _array(node: Node) -> Any:
    """Return the NumPy array whose bytes, type and shape a node holds."""
    data = node["array"].cpu().numpy().tobytes()
    return np.frombuffer(data, node["dtype"]).reshape(node["shape"]).copy()


def _class_name(cls: type) -> str:
    """Return ``module:qualname``."""
    return f"{cls.__module__}:{cls.__qualname__}"
