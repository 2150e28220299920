"""What an algorithm is given at each step."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from dgproto_algo.errors import UserError


class Batch(list[tuple[Tensor, Tensor]]):
    """One ``(images, labels)`` pair for each source domain."""

    def __init__(
        self,
        pairs: Iterable[tuple[Tensor, Tensor]],
        indices: Sequence[Tensor] | None = None,
        step: int | None = None,
    ) -> None:
        super().__init__(pairs)
        self._indices, self._step = indices, step

    @property
    def indices(self) -> Sequence[Tensor]:
        """Each domain's images as numbers among the run's training images, from 0.

        Sampling is with replacement, so a batch can hold an image twice.
        """
        if self._indices is None:
            raise UserError(
                "this algorithm needs its images' indices, which DomainBed's update() is not "
                "given; run `dgproto train` with the same flags"
            )
        return self._indices

    @property
    def step(self) -> int:
        """The number of steps taken before this one."""
        if self._step is None:
            raise UserError("this algorithm reads the step, which --cuda_graph would freeze")
        return self._step
