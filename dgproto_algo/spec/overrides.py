"""Find a method of a user's algorithm or callback that was meant as an override but is none."""

import inspect
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

from dgproto_algo.errors import UserError, nearest
from dgproto_algo.spec.code import attributes_used_by, users_classes
from dgproto_algo.spec.plugins import is_built_in

# The names that Lightning, Keras and Transformers have for our methods.
_NAMES_ELSEWHERE = {
    "objective": ("training_step", "train_step", "compute_loss"),
    "parameter_groups": ("configure_optimizers",),
    "on_start": ("on_train_begin", "on_train_start", "on_fit_start"),
    "before_step": ("on_train_batch_begin", "on_train_batch_start", "on_step_begin"),
    "after_step": ("on_train_batch_end", "on_batch_end", "on_step_end"),
    "on_checkpoint": ("on_epoch_end", "on_train_epoch_end", "on_validation_end"),
    "on_end": ("on_train_end", "on_fit_end"),
}
_SIMILARITY = 0.85  # mask is 0.89 like masks, and predict_proba is 0.7 like predict


def refuse_failed_overrides(parts: Collection[Any]) -> None:
    """Raise ``UserError`` if a user's class has an unused method that looks like an override.

    The method is misspelt, or hidden by one of ours, and the run would train without it under the
    name of the user's class. ``parts`` are the run's algorithm, noise function and callbacks.
    """
    for cls in filter(inspect.isclass, parts):
        for mixin in users_classes(cls):
            _refuse_hidden_methods(cls, mixin)
        ours = _public_methods(base for base in cls.__mro__ if is_built_in(base.__module__))
        users = _public_methods(users_classes(cls))
        for name in sorted(users - ours):
            meant = _method_meant_by(name, ours - users)
            if meant and not any(name in attributes_used_by(part) for part in parts):
                raise UserError(
                    f"{cls.__name__}.{name}() overrides nothing, and no code of the run names it; "
                    f"did you mean {meant}()? If it is a helper, name it _{name}"
                )


def _refuse_hidden_methods(cls: type, mixin: type) -> None:
    """Refuse the class if one of our methods hides the mixin's, as in ``Mine(ERM, Mixin)``.

    A method that a user's own class replaces is no mistake, nor is an abstract one.
    """
    earlier = cls.__mro__[: cls.__mro__.index(mixin)]
    for name in sorted(_public_methods([mixin])):
        is_abstract = getattr(vars(mixin)[name], "__isabstractmethod__", False)
        if is_abstract or "NotImplementedError" in _names_in(mixin, name):
            continue
        for base in (base for base in earlier if name in vars(base)):
            used = _names_in(base, name)
            if "super" in used and mixin.__name__ not in used:
                continue  # the call goes on to the next base
            if is_built_in(base.__module__):
                raise UserError(
                    f"{mixin.__name__}.{name}() would never run, since {base.__name__}'s comes "
                    f"first; list {mixin.__name__} first among the bases of {cls.__name__}"
                )
            break


def _names_in(cls: type, method: str) -> tuple[str, ...]:
    """Return the names of the attributes and outer variables that a method of the class uses."""
    function = inspect.unwrap(vars(cls)[method])
    if not inspect.isfunction(function):
        return ()
    return function.__code__.co_names + function.__code__.co_freevars


def _method_meant_by(name: str, methods: set[str]) -> str | None:
    """Return the method for which ``name`` is a typing slip or another library's name, if any."""
    for method in sorted(methods):
        if sorted(name) == sorted(method) or name in _NAMES_ELSEWHERE.get(method, ()):
            return method
    return nearest(name, methods, _SIMILARITY)


def _public_methods(classes: Iterable[type]) -> set[str]:
    """Return the names of the public methods that these classes define themselves."""
    return {
        name
        for cls in classes
        for name, member in vars(cls).items()
        if isinstance(member, FunctionType | classmethod | staticmethod) and name[0] != "_"
    }
