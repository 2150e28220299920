"""Pretrained networks that a sweep's worker loads once, and that each forked job takes a copy of.

Building a network draws initial weights, which moves the random generator. A job repeats those
draws into scratch memory, so that all its later ones are those of a run by itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_FILLS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)
_kept: dict[object, tuple[Any, "_Draws"]] = {}


class _Draws(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.fills: list[tuple[Any, torch.Tensor]] = []
        self.repeatable = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FILLS and args[0].is_cpu:
            self.fills.append((func, torch.empty_like(args[0], device="meta")))
        elif torch.Tag.nondeterministic_seeded in func.tags or func is torch.ops.aten.any.default:
            self.repeatable = False  # with the latter, rejection sampling asks whether to go on
        return func(*args, **kwargs or {})


def keep(key: object, build: Callable[[], Any]) -> None:
    """Build the network unless it is kept already. It replaces any other."""
    if key not in _kept:
        _kept.clear()
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
        try:
            with _Draws() as draws:
                network = build()
        finally:
            torch.set_num_threads(threads)
        _kept[key] = network if draws.repeatable else None, draws


def take(key: object) -> Any:
    """Return the kept network, once, as if it had just been built; or None."""
    network, draws = _kept.pop(key, (None, None))
    for fill, like in draws.fills if draws and network is not None else ():
        fill(torch.empty_like(like, device="cpu"))
    return network
