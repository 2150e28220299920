"""Find a method of a user's algorithm or callback that was meant as an override but is misspelt."""

import inspect
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

from dgproto_algo.errors import UserError, nearest
from dgproto_algo.spec.code import names_used_by, users_classes
from dgproto_algo.spec.plugins import is_built_in

_HOOK_PREFIXES = ("on_", "before_", "after_")  # as in other libraries' on_train_end
_SIMILARITY = 0.85  # mask is 0.89 like masks, and predict_proba is 0.7 like predict


def refuse_misspelt_overrides(parts: Collection[Any]) -> None:
    """Raise ``UserError`` if nothing calls a method that is named like one that is not overridden.

    The run would train without it, under the name of the user's class. ``parts`` are the run's
    algorithm, noise function and callbacks.
    """
    for cls in filter(inspect.isclass, parts):
        ours = _public_methods(base for base in cls.__mro__ if is_built_in(base.__module__))
        users = _public_methods(users_classes(cls))
        for name in sorted(users - ours):
            is_named_like_hook = name.startswith(_HOOK_PREFIXES)
            meant = nearest(name, ours - users, 0 if is_named_like_hook else _SIMILARITY)
            if meant and not any(name in names_used_by(part) for part in parts):
                raise UserError(
                    f"{cls.__name__}.{name}() overrides nothing, and the run never calls it; did "
                    f"you mean {meant}()? If it is a helper, name it _{name}"
                )


def _public_methods(classes: Iterable[type]) -> set[str]:
    """Return the names of the public methods that these classes define themselves."""
    return {
        name
        for cls in classes
        for name, member in vars(cls).items()
        if isinstance(member, FunctionType | classmethod | staticmethod) and name[0] != "_"
    }
