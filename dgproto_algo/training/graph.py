"""A whole training step as one CUDA graph, so that a step costs the host a single launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from dgproto_algo.algorithms.base import Terms

Step = Callable[[list[Tensor]], Terms]

WARM_UP_STEPS = 3  # for the optimiser's state, cuDNN's plans and any compilation


class GraphedStep:
    """Runs ``step`` as it is a few times, then captures it, and from then on replays it.

    The warm-up steps are real ones, and capturing runs nothing, so every batch is trained on
    exactly once. The returned tensors are overwritten by the next call.
    """

    def __init__(self, step: Step, optimizer: torch.optim.Optimizer) -> None:
        self._step, self._warm_ups_left = step, WARM_UP_STEPS
        self._inputs: list[Tensor] = []
        self._stream: torch.cuda.Stream | None = None
        self._replay: Callable[[], Terms] | None = None
        for group in optimizer.param_groups:
            group["capturable"] = True

    def __call__(self, inputs: list[Tensor]) -> Terms:
        if self._warm_ups_left:
            self._warm_ups_left -= 1
            return self._warm_up(inputs)
        if self._replay is None:
            self._inputs = [tensor.clone() for tensor in inputs]
            self._replay = self._capture(self._inputs)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        return self._replay()

    def _warm_up(self, inputs: list[Tensor]) -> Terms:
        """Use the capture's stream: cuBLAS's workspaces and autograd's nodes belong to one."""
        self._stream = self._stream or torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            terms = self._step(inputs)
        torch.cuda.synchronize()
        return terms

    def _capture(self, inputs: list[Tensor]) -> Callable[[], Terms]:
        graph = torch.cuda.CUDAGraph()
        # The prefetching thread may pin memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            terms = self._step(inputs)

        def replay() -> Terms:
            graph.replay()
            return terms

        return replay
