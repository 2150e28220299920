"""The training curve: means of the loss terms between checkpoints, and where they are written."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from dgproto_algo.algorithm import Terms, check_finite
from dgproto_algo.errors import UserError
from dgproto_algo.results.runfiles import Record, RunFolder


class TermMeans:
    """Adds terms up on their device. Only :meth:`read` waits for it."""

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}
        self.counts: Counter[str] = Counter()

    def add(self, terms: Terms) -> None:
        for name, term in terms.items():
            if name not in self.totals:
                self.totals[name] = torch.zeros_like(term)
        torch._foreach_add_([self.totals[name] for name in terms], list(terms.values()))
        self.counts.update(terms.keys())

    def read(self, step: int) -> dict[str, float]:
        """Return the means, or end the run if one is not finite."""
        means = {name: total.item() / self.counts[name] for name, total in self.totals.items()}
        check_finite(means, f"by step {step}")
        return means

    def state(self) -> dict[str, Any]:
        return {"totals": self.totals, "counts": dict(self.counts)}

    def restore(self, state: dict[str, Any]) -> None:
        self.totals, self.counts = state["totals"], Counter(state["counts"])


def tensorboard_writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("--tensorboard needs `pip install tensorboard`") from None
    return SummaryWriter


class Curve:
    """One row for each checkpoint, in ``curve.jsonl`` and, on request, for TensorBoard.

    Both start again from ``rows``, so rows that a killed run wrote after its last save vanish.
    """

    def __init__(self, folder: RunFolder, rows: list[Record], tensorboard: bool) -> None:
        self.folder, self.rows = folder, rows
        folder.write_lines(folder.curve, rows)
        self._writer = None
        if tensorboard:
            for stale in folder.tensorboard.glob("events.out.tfevents.*"):
                stale.unlink()
            self._writer = tensorboard_writer_class()(str(folder.tensorboard))
            for row in rows:
                self._plot(row)

    def add(self, row: Record) -> None:
        self.rows.append(row)
        self.folder.append_line(self.folder.curve, row)
        self._plot(row)

    def _plot(self, row: Record) -> None:
        if self._writer is not None:
            for name, value in row.items():
                if name != "step" and value is not None:
                    self._writer.add_scalar(name, value, row["step"])
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
