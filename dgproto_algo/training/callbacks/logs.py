"""The training curve: on the console, in ``curve.jsonl`` and, on request, for TensorBoard."""

from collections.abc import Mapping
from typing import Any

from dgproto_algo.spec.registry import register_callback
from dgproto_algo.store.folder import CURVE_BOOKKEEPING, Record, RunFolder
from dgproto_algo.training.callbacks.base import Callback
from dgproto_algo.training.log import tensorboard_writer_class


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


@register_callback
class Logs(Callback):
    switch = None
    _curve: Curve | None = None

    def on_log(self, row: Mapping[str, Any]) -> None:
        trainer, run = self.trainer, self.trainer.run
        self._curve = self._curve or Curve(run.folder, trainer.rows[:-1], run.spec.tensorboard)
        self._curve.add(dict(row))
        shown = [key for key in row if key not in CURVE_BOOKKEEPING and not key.startswith("env")]
        trainer.print(f"step {row['step']:>5}  " + "  ".join(f"{k} {row[k]:.4f}" for k in shown))

    def close(self) -> None:
        if self._curve:
            self._curve.close()

    def state_dict(self) -> dict[str, Any]:
        return {}  # the rows are the trainer's
