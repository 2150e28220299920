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

    The run would train without it, under the name of the user's class. ``parts`` are the run's
    algorithm, noise function and callbacks.
    """
    for cls in filter(inspect.isclass, parts):
        _refuse_hidden_mixins(cls)
        ours = _public_methods(base for base in cls.__mro__ if is_built_in(base.__module__))
        users = _public_methods(users_classes(cls))
        for name in sorted(users - ours):
            meant = _method_meant_by(name, ours - users)
            if meant and not any(name in attributes_used_by(part) for part in parts):
                raise UserError(
                    f"{cls.__name__}.{name}() overrides nothing, and no code of the run names it; "
                    f"did you mean {meant}()? If it is a helper, name it _{name}"
                )


def _refuse_hidden_mixins(cls: type) -> None:
    """Refuse ``class Mine(ERM, Mixin)`` if Python takes a method from ``ERM`` for ``Mixin``'s."""
    ours = [base for base in cls.__mro__ if is_built_in(base.__module__)]
    overridden: set[str] = set()
    for base in users_classes(cls):
        if not ours or cls.__mro__.index(base) < cls.__mro__.index(ours[-1]):
            overridden |= _public_methods([base])
        elif hidden := (_public_methods([base]) & _public_methods(ours)) - overridden:
            raise UserError(
                f"{base.__name__}.{min(hidden)}() would never run, since {ours[0].__name__}'s "
                f"comes first; list {base.__name__} first among the bases of {cls.__name__}"
            )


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
