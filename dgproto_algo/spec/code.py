"""A digest of a user's code as it is in memory, whatever file or notebook it came from.

It covers a class or a function, and all that this reaches: base classes, class attributes, helper
functions and modules, and the values of globals. Libraries, and our own code, count by name alone.
"""

import contextlib
import copyreg
import hashlib
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

from dgproto_algo.errors import UserError
from dgproto_algo.spec.plugins import is_built_in, is_library, public_name
from dgproto_algo.spec.syntax import instructions, nested_code, normal_form

# A run records the hyper-parameters themselves, and the role that a callback declares.
_NOT_CODE = ("defaults", "changes_training", "_abc_impl")
_UNSET = "unset"
# Random generators, by package and class. Unseeded ones differ in every process.
_GENERATORS = ("random.Random", "numpy.Generator", "numpy.RandomState", "torch.Generator")

_same: dict[str, str] = {}  # the old digest, by the new one
_before_runs: dict[tuple[str, str], str] = {}  # a variable's first value, by its name and last one


def same_code(old: str, new: str) -> None:
    """Declare that an edit of your algorithm, noise or callback changes no result.

    Runs of the new code then resume, and share a table row with, those of the old code. The
    declaration holds in this process, so put the call beside the code. A further edit gives
    another digest, and needs another call.

    Args:
        old: The digest before the edit, as the refusal to resume prints it.
        new: The digest after the edit.

    Raises:
        UserError: A digest is empty or is not a string.
    """
    if not all(isinstance(digest, str) and digest for digest in (old, new)):
        raise UserError('same_code takes two digests as text, such as "3fa9c1d2"')
    if original_digest(old) != new:
        _same[new] = old


def original_digest(digest: str) -> str:
    """Return the oldest digest that ``same_code`` declared equal to this one, or else this one."""
    return original_digest(_same[digest]) if digest in _same else digest


def code_digests(parts: Mapping[str, Any]) -> dict[str, str]:
    """Return, by the same keys, an 8-digit digest of each class or function that a user wrote."""
    users = {name: part for name, part in parts.items() if not is_built_in(_module_of(part))}
    return {name: original_digest(_Walk(part).digest(part)[:8]) for name, part in users.items()}


def plugin_digests(parts: Iterable[Any]) -> dict[str, str]:
    """Return a digest of each class or function that a user wrote, by the name of its module."""
    return code_digests({public_name(_module_of(part)): part for part in parts})


def users_classes(cls: type) -> list[type]:
    """Return the class and its bases, without those of dgproto or of another library."""
    walk = _Walk(cls)
    return [base for base in cls.__mro__ if walk.is_users(base.__module__)]


def attributes_used_by(part: Any) -> set[str]:
    """Return the names of the attributes and globals that a user's code uses.

    A function's use of its own name, as in a call of ``super()``, does not count.
    """
    walk = _Walk(part)
    walk.digest(part)
    return walk.attributes


def uses_names_or_assigns(cls: type, names: set[str], *, but: Collection[str]) -> bool:
    """Say whether the code that a user's class reaches names one of ``names``, or has side effects.

    A side effect is an assignment to a global, or to an attribute of anything but ``self``.
    The methods named in ``but`` are not searched.
    """
    walk = _Walk(cls)
    for base in users_classes(cls):
        walk.digest([member for name, member in vars(base).items() if name not in but])
    return walk.assigns or not names.isdisjoint(walk.names)


@contextlib.contextmanager
def ignoring_state(parts: Iterable[Any]) -> Iterator[None]:
    """Keep the digests of these parts unchanged by what the ``with`` block does to their variables.

    A run may fill a global, such as a list of its losses, and that is no edit of the code.
    """

    def variables() -> dict[tuple[int, str], str]:
        """Return the digest of each variable that the user's code reaches, by owner id and name."""
        walks = [_Walk(part) for part in user_parts]
        for walk, part in zip(walks, user_parts, strict=True):
            walk.digest(part)
        return {place: digest for walk in walks for place, digest in walk.variables.items()}

    user_parts = [part for part in parts if not is_built_in(_module_of(part))]
    before = variables()
    try:
        yield
    finally:
        for (owner, name), digest in variables().items():
            if (first := before.get((owner, name), _UNSET)) != digest:
                _before_runs[name, digest] = first


def _module_of(part: Any) -> str:
    """Return the name of the module that defines a class, a function or a partial's function."""
    return getattr(part, "func", part).__module__


class _Walk:
    """Digests a value and all that it refers to. ``root``'s package counts as the user's code.

    Attributes:
        names: every name that the visited functions use.
        attributes: those of attributes and globals alone, without a function's use of its own.
        assigns: whether one of them assigns to a global, or to another object's attribute.
        variables: the digest of each visited global and attribute, by its owner's id and name.
    """

    def __init__(self, root: Any) -> None:
        self.package = _module_of(root).partition(".")[0]
        self.names: set[str] = set()
        self.attributes: set[str] = set()
        self.assigns = False
        self.variables: dict[tuple[int, str], str] = {}
        self._seen: dict[int, tuple[Any, str]] = {}  # holds each value, so that no id is reused

    def digest(self, value: Any) -> str:
        """Return the ``repr`` of a string, number or None, and else a SHA-256 of the content."""
        if isinstance(value, str | int | float | complex | None):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "within itself"
            content = value if isinstance(value, bytes) else ascii(self._content(value)).encode()
            self._seen[id(value)] = value, hashlib.sha256(content).hexdigest()
        return self._seen[id(value)][1]

    def is_users(self, module: str) -> bool:
        """Say whether a module is the user's code, and neither dgproto's nor a library's."""
        if is_built_in(module):
            return False
        return module.partition(".")[0] == self.package or not is_library(module)

    def _content(self, value: Any) -> object:
        """Return the structure that is hashed for a value: the digests of its items or state."""
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            is_users = self.is_users(value.__name__)
            return self._members(value, vars(value)) if is_users else value.__name__
        if type(value) in (list, tuple):
            return list(map(self.digest, value))
        if type(value) is dict:
            return [(self.digest(key), self.digest(item)) for key, item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        state = None if self._is_logger_or_generator(type(value)) else _state_of(value)
        return self.digest(type(value)), self.digest(state)

    def _is_logger_or_generator(self, kind: type) -> bool:
        """Say whether a library makes this a file, an experiment tracker or a random generator.

        Their state is no setting. The names in a user's own class say nothing of what it is.
        """
        if f"{kind.__module__.partition('.')[0]}.{kind.__name__}" in _GENERATORS:
            return True
        bases = [base for base in kind.__mro__ if not self.is_users(base.__module__)]
        methods = {name for base in bases for name, item in vars(base).items() if callable(item)}
        return "finish" in methods or {"flush", "close"} <= methods

    def _class(self, cls: type) -> object:
        """Return the digests of a user's class's bases and members, or another class's name."""
        if not self.is_users(cls.__module__):
            return cls.__qualname__
        members = {name: member for name, member in vars(cls).items() if name not in _NOT_CODE}
        return self.digest(cls.__bases__), self._members(cls, members)

    def _function(self, function: FunctionType) -> object:
        """Return a user's function's source, with digests of its defaults and the variables used.

        Updates ``names``, ``attributes`` and ``assigns``. A library's function counts by name and
        by what it wraps.
        """
        code, scope = function.__code__, function.__globals__
        if not self.is_users(scope.get("__name__", "")):  # but it may be a decorator's wrapper
            wrapped = [vars(function).get("__wrapped__"), dict(vars(function).get("registry", {}))]
            return function.__qualname__, self.digest(wrapped)
        names = {name for inner in nested_code(code) for name in inner.co_names}
        self.names |= {*names, *code.co_varnames}
        self.attributes |= names - {code.co_name}
        used = {f".{name}": value for name, value in vars(function).items() if name[:2] != "__"}
        if "globals" in names:
            used |= {name: scope[name] for name in code.co_consts if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable is not assigned yet
                used[name] = cell.cell_contents
        for steps in map(instructions, nested_code(code)):
            for at, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                    used[step.argval] = scope[step.argval]
                elif step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                    owner = steps[at - 1].argval  # a pair, where Python fuses two loads
                    is_self = (owner[-1] if isinstance(owner, tuple) else owner) == "self"
                    is_update = steps[at - 1].opname == "SWAP"  # as in `self.count += 1`
                    self.assigns |= step.opname == "STORE_GLOBAL" or not (is_self or is_update)
                elif step.opname == "IMPORT_NAME":
                    level, members = steps[at - 2].argval, steps[at - 1].argval
                    used[step.argval] = self._imported(function, step.argval, members, level)
        defaults = self.digest([function.__defaults__, function.__kwdefaults__])
        wanted = None if "getattr" in names else names
        return normal_form(code), defaults, self._members(function, used, wanted)

    def _imported(self, function: Any, name: str, members: Any, level: int) -> Any:
        """Import and return the user's module that the function imports; None for a library."""
        with contextlib.suppress(Exception):  # the run raises it, if it comes to that line
            if level or self.is_users(name):
                load = function.__builtins__["__import__"]
                return load(name, function.__globals__, None, members, level)
        return None

    def _members(
        self, owner: Any, members: Mapping[str, Any], wanted: set[str] | None = None
    ) -> list[object]:
        """Return each member's name and digest, and record the digests in ``variables``.

        Of a member that is a user's module, only the ``wanted`` names count.
        """
        digests: list[object] = []
        for name, value in sorted(members.items()):
            if name.startswith("__") and name.endswith("__") and not inspect.isroutine(value):
                continue
            if wanted and isinstance(value, ModuleType) and self.is_users(value.__name__):
                used = {key: item for key, item in vars(value).items() if key in wanted}
                digests.append((name, self._members(value, used, wanted - {name} or None)))
                continue
            digest = self.digest(value)
            digest = self.variables[id(owner), name] = _before_runs.get((name, digest), digest)
            if digest != _UNSET:
                digests.append((name, digest))
        return digests


def _state_of(value: Any) -> Any:
    """Return the data that identifies an object, mostly what pickling keeps; None if it fails."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return (
            value.shape[:],
            str(value.dtype),
            value.detach().cpu().to_dense().cdouble().numpy().tobytes(),
        )
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return value.func
    with contextlib.suppress(Exception):  # whatever the object's own methods raise
        if "__wrapped__" in dir(value):  # a static method, a cached function or another decorator
            wrapped = value.__wrapped__
            attributes = {} if is_library(type(value).__module__) else vars(value)
            settings = {k: v for k, v in attributes.items() if k[:2] != "__" and v is not wrapped}
            return (wrapped, settings) if settings else wrapped
        reduce = copyreg.dispatch_table.get(type(value))  # as for NumPy's functions
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return None
