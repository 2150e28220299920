"""Set the learning rates before each step, and hold the backbone still in a head-only start."""

from typing import Any

from dgproto_algo.algorithms.optimizers import backbone_parameters, lr_factor
from dgproto_algo.caveats import caveat
from dgproto_algo.spec.registry import register_callback
from dgproto_algo.spec.shared import is_scheduled
from dgproto_algo.training.callbacks.base import Callback


@register_callback
class Schedule(Callback):
    name = "lr_scheduler"
    switch = None

    def on_start(self) -> None:
        self.active, self.step = is_scheduled(self.hparams), 0
        if not self.active:
            return
        self.rates = [group["lr"] for group in self.model.optimizer.param_groups]
        self.held = backbone_parameters(self.model)
        for name in ("lr_warmup_steps", "head_only_steps"):
            if self.hparams[name] >= self.trainer.steps:
                caveat(f"the run ends within its {name}")

    def before_step(self, step: int) -> None:
        if self.active:
            self.step, factor = step, lr_factor(step, self.trainer.steps, self.hparams)
            for group, rate in zip(self.model.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate * factor
            self._let_train(step >= self.hparams["head_only_steps"])

    def in_step(self) -> None:
        """Between steps, other callbacks must find every trainable weight marked as such."""
        if self.active:
            self._let_train(True)

    def _let_train(self, trains: bool) -> None:
        for parameter in self.held:
            parameter.requires_grad_(trains)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step} if self.active else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.before_step(state["step"])  # the run may have been saved between that and the step
