"""Register algorithms, callbacks and datasets, and look them up by name. No torch here."""

import inspect
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from dgproto_algo.errors import UserError, unknown
from dgproto_algo.spec.catalog import ALGORITHMS, CALLBACKS, DATASETS, DatasetInfo
from dgproto_algo.spec.plugins import load_installed, public_name

Class = TypeVar("Class", bound=type)

# A callback's name also names its selection, its weights file and its part of the resume state.
_RESERVED = {
    "algorithm": "Algorithm EoA DiWA",
    "callback": "iid last oracle leave_one_out selected labels logits verdict resume seen known "
    "algorithm noise judge crop step rows seconds stepping_seconds terms model optimizer random "
    "pending revisions caveats plugins unsaved attributes",
}
_classes: dict[tuple[str, str], Any] = {}


def register_algorithm(cls: Class) -> Class:
    """Register an algorithm under its class's name, for ``--algorithm``. Use it as a decorator.

    Args:
        cls: A subclass of ``Algorithm``.

    Returns:
        The class itself.

    Raises:
        UserError: The class is no ``Algorithm``, it overrides ``update``, or its name is invalid,
            reserved or registered by another module.
    """
    bases = _bases(cls, "dgproto_algo.algorithms.base", "Algorithm")
    if any("update" in vars(base) for base in bases):
        raise UserError(
            f"{cls.__name__} overrides update(), which our runner never calls; "
            "override objective() or step()"
        )
    return _register("algorithm", cls, ALGORITHMS)


def register_callback(cls: Class) -> Class:
    """Register a callback, which a hyper-parameter of its name turns on. Use it as a decorator.

    Args:
        cls: A subclass of ``Callback``. Its name is the class's, in lower case.

    Returns:
        The class itself.

    Raises:
        UserError: The class is no ``Callback``, a hook does not take the loop's arguments, or its
            name is invalid, reserved or registered by another module.
    """
    bases = _bases(cls, "dgproto_algo.training.callbacks.base", "Callback")
    _check_hooks(cls, base=cls.__mro__[len(bases)])
    return _register("callback", cls, CALLBACKS)


def register_dataset(name: str | Callable[..., Any], **facts: Any) -> Any:
    """Register a function that loads a dataset, for ``--dataset``. Use it as a decorator.

    The function takes ``--data_dir`` and returns data as ``train`` takes it, the same every time.

    Args:
        name: The dataset's name. A bare ``@register_dataset`` takes the function's.
        **facts: ``steps`` and ``checkpoint_freq`` set the default schedule, ``domains`` names the
            domains in order, and ``small=True`` takes the defaults for 28 px images.

    Returns:
        The decorator, which returns the function itself.

    Raises:
        UserError: The name is invalid, built in, or registered by another module.
    """
    if callable(name):
        return register_dataset(name.__name__, **facts)(name)

    def register(load: Callable[..., Any]) -> Callable[..., Any]:
        """Add the loading function to the catalog of datasets, and return the function."""
        owners = {n: getattr(i.load, "__module__", __name__) for n, i in DATASETS.items()}
        _check_free("dataset", name, load.__module__, owners)
        DATASETS[name] = DatasetInfo(tuple(facts.pop("domains", ())), load=load, **facts)
        return load

    return register


def _bases(cls: Any, module: str, name: str) -> tuple[type, ...]:
    """Return the classes in ``cls``'s MRO before the base ``module.name``; refuse if absent."""
    for at, base in enumerate(getattr(cls, "__mro__", ())):
        if (base.__module__, base.__name__) == (module, name):
            return cls.__mro__[:at]
    raise UserError(f"{getattr(cls, '__name__', repr(cls))} is no subclass of dgproto_algo.{name}")


def _check_hooks(cls: type, base: type) -> None:
    """Refuse an override that cannot be called as the base's hook is, before hours of training."""
    for name, hook in vars(base).items():
        if name.startswith("_") or not inspect.isfunction(hook):
            continue
        arguments = list(inspect.signature(hook).parameters)
        takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
        try:
            inspect.signature(getattr(cls, name)).bind(*arguments[0 if takes_self else 1 :])
        except TypeError:
            raise UserError(
                f"{cls.__name__}.{name}() must take the arguments ({', '.join(arguments)})"
            ) from None


def _register(kind: str, cls: Any, modules: dict[str, str]) -> Any:
    """Record the class and its module under its name, and return it; refuse a name in use."""
    _check_free(kind, cls.name, cls.__module__, modules)
    modules[cls.name], _classes[kind, cls.name] = cls.__module__, cls
    return cls


def _check_free(kind: str, name: str, module: str, owners: dict[str, str]) -> None:
    """Refuse a name that has odd characters, is reserved, or belongs to another module.

    The same module may register a name again, as when a notebook's cell is run twice.
    """
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UserError(f"the {kind} name {name!r} may have only letters, digits and _ . + -")
    owner = "dgproto" if name in _RESERVED.get(kind, "").split() else owners.get(name, module)
    if owner != module:
        raise UserError(
            f"the {kind} name {name!r} is in use by {public_name(owner)}; choose another"
        )


def _find(kind: str, name: str, modules: dict[str, str]) -> Any:
    """Return the algorithm or callback class of this name, importing its module if need be."""
    if (kind, name) not in _classes:
        module = import_module(modules[name])
        return _classes.get((kind, name)) or getattr(module, name)
    return _classes[kind, name]


def has_algorithm(name: str) -> bool:
    """Say whether the name is a built-in or registered algorithm's, installed plugins included."""
    if name not in ALGORITHMS:
        load_installed()
    return name in ALGORITHMS


def algorithm_class(name: str) -> Any:
    """Return the class of a built-in or registered algorithm.

    Args:
        name: The algorithm's name, such as ``"ERM"``.

    Raises:
        UserError: No algorithm has this name.
    """
    if not has_algorithm(name):
        raise unknown("algorithm", name, ALGORITHMS)
    return _find("algorithm", name, ALGORITHMS)


def algorithm_classes() -> list[Any]:
    """Import and return the class of every built-in and registered algorithm."""
    load_installed()
    return list(map(algorithm_class, list(ALGORITHMS)))


def callback_classes() -> list[Any]:
    """Import and return every callback class, in the order in which they are called."""
    load_installed()
    return [_find("callback", name, CALLBACKS) for name in list(CALLBACKS)]


def dataset_info(name: str) -> DatasetInfo:
    """Return the facts of a built-in or registered dataset; refuse an unknown name."""
    if name not in DATASETS:
        load_installed()
    if name not in DATASETS:
        raise unknown("dataset", name, DATASETS)
    return DATASETS[name]
