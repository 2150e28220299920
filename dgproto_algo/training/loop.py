"""The training loop: steps, checkpoints, and saving enough to carry on exactly."""

import contextlib
import time
from statistics import fmean
from typing import Any

import torch

from dgproto_algo.algorithm import Terms, check_finite
from dgproto_algo.caveats import caveat, from_records, recorded_caveats
from dgproto_algo.data.feed import Feed
from dgproto_algo.progress import progress_bar
from dgproto_algo.results.provenance import cache_caveats, merged_revisions, revisions_of
from dgproto_algo.results.runfiles import CURVE_BOOKKEEPING, Record
from dgproto_algo.training import resume, speed
from dgproto_algo.training.cleaner import Cleaner
from dgproto_algo.training.evaluation import Evaluator, Scores, accuracy_fields, mean_accuracy
from dgproto_algo.training.graph import GraphedStep, Step
from dgproto_algo.training.log import Curve, TermMeans
from dgproto_algo.training.run import Run
from dgproto_algo.training.selection import Best, MovingAverage, Swad
from dgproto_algo.training.tensorfiles import load_state, save_model_pkl, save_state

_LOG_SECONDS = 2.0
_ROUND_TEXT = "step {step:>5}  cleaning flagged {flagged} labels, and replaced {relabelled} of them"


class Trainer:
    """Trains one run. Between any two steps or evaluation batches its state can be saved."""

    def __init__(self, run: Run, algorithm: Any, feed: Feed) -> None:
        assert run.config.steps is not None and run.config.checkpoint_freq is not None
        self.run, self.algorithm, self.feed = run, algorithm, feed
        self.steps, self.checkpoint_freq = run.config.steps, run.config.checkpoint_freq
        self.device = feed.images.device
        self.resumable: bool = getattr(algorithm, "resumable", True)
        self.stop = resume.StopRequest()
        self.clock = resume.SaveClock(run.config.save_interval)
        self.evaluator = Evaluator(feed.images, run.splits, self.stop.check)

        self.step = -1  # the last one taken
        self.revisions = run.revisions()  # and, after resuming, those of the earlier steps
        self.rows: list[Record] = []
        self.terms = TermMeans()
        self.best = Best()
        self.swad = Swad(algorithm, run.hparams) if run.hparams["swad"] else None
        self.eoa = MovingAverage(algorithm, run.hparams) if run.hparams["eoa"] else None
        self.cleaner = None
        if run.hparams["clean_labels"]:
            self.cleaner = Cleaner(algorithm, feed, run.splits, run.hparams, self.steps)
        self._fetch = speed.data_path(run.config, feed)
        if run.config.compile:
            speed.compile_step(algorithm, feed)
        self._take: Step = self._on_device
        if run.config.cuda_graph:
            self._take = GraphedStep(self._on_device, algorithm.optimizer)
        self._origin = time.monotonic()
        self._stepping_seconds = 0.0  # since the last checkpoint

    @property
    def seconds(self) -> float:
        """The time spent in the loop, over all sittings."""
        return time.monotonic() - self._origin

    @property
    def finished(self) -> bool:
        valley_ended = self.swad is not None and self.swad.valley.ended
        return self.step == self.steps - 1 or (valley_ended and self.run.hparams["swad_stop"])

    def train(self) -> None:
        curve = Curve(self.run.folder, self.rows, self.run.config.tensorboard)
        bar = progress_bar("Training", self.steps, "step", initial=self.step + 1)
        logged = time.monotonic()
        with bar, contextlib.closing(curve):
            while self._checkpoint_due() or not self.finished:
                self.stop.check()
                if self._checkpoint_due():
                    curve.add(row := self._checkpoint())
                    bar.clear()
                    print(_row_text(row))
                elif self.cleaner is not None and self.cleaner.due(self.step + 1):
                    found = self.cleaner.clean(self.step + 1, self.evaluator)
                    bar.clear()
                    print(_ROUND_TEXT.format(**found))
                else:
                    started = time.monotonic()
                    self.advance()
                    if started - logged > _LOG_SECONDS or self._checkpoint_due():
                        means, logged = self.terms.read(self.step), started
                        bar.set_postfix(dict(list(means.items())[:1]), refresh=False)
                    self._stepping_seconds += time.monotonic() - started
                    bar.update()
                if self.resumable and self.clock.due():
                    self.save()

    def advance(self) -> None:
        """Take the next step, without waiting for the device."""
        step = self.step + 1
        if self.eoa is not None:
            self.eoa.before_step(step)
        if self.run.config.task == "domain_adaptation" and hasattr(self.algorithm, "unlabeled"):
            self.algorithm.unlabeled = self.feed.unlabeled(step)
        self.terms.add(self._take(self._fetch(step)))
        self.step = step

    def _on_device(self, inputs: list[torch.Tensor]) -> Terms:
        """Augment, optimise and average: all of a step that a CUDA graph can hold."""
        terms = self.algorithm.step(self.feed.assemble(inputs))
        if self.swad is not None and not self.swad.valley.ended:
            self.swad.sum.add()
        if self.eoa is not None:
            self.eoa.sum.add()
        if self.cleaner is not None:
            self.cleaner.sum.add()
        return terms

    def _checkpoint_due(self) -> bool:
        scheduled = self.step % self.checkpoint_freq == 0 or self.step == self.steps - 1
        return scheduled and self.step > self._last_checkpoint

    @property
    def _last_checkpoint(self) -> int:
        return self.rows[-1]["step"] if self.rows else -1

    def _validate(self, every_part: bool = False) -> tuple[Scores, float, float]:
        splits = self.run.splits
        val = splits.of_sources("val")
        scores = self.evaluator.score(self.algorithm, splits.parts if every_part else val)
        loss = fmean(scores[part].loss for part in val)
        check_finite({"the validation loss": loss}, f"at step {self.step}")
        return scores, mean_accuracy(scores, val) or 0.0, loss

    def _checkpoint(self) -> Record:
        """Evaluate first, and only then change any state: a signal may cut an evaluation short."""
        run, step = self.run, self.step
        scores, val_acc, val_loss = self._validate(run.config.eval_all)
        row = self.terms.read(step) | accuracy_fields(scores) | self.evaluator.noisy_fields(scores)
        if self.eoa is not None:
            accuracy = self.eoa.at_checkpoint(step, self.algorithm, lambda: self._validate()[1])
            row |= {} if accuracy is None else {"eoa_val_acc": accuracy}
        if run.config.save_model_every_checkpoint and not run.config.skip_model_save:
            weights = self.algorithm.state_dict()
            save_model_pkl(run.folder, run.folder.model_at(step), run.model_header(), weights)
        self.best.offer(val_acc, step, self.algorithm)
        if self.swad is not None:
            self.swad.at_checkpoint(step, val_loss)
        smallest = min(len(pool.images) for pool in self.feed.pools)
        on_gpu = self.device.type == "cuda"
        row |= {
            "step": step,
            "epoch": step * self.feed.batch_size / smallest,
            "val_acc": val_acc,
            "val_loss": val_loss,
            "step_time": self._stepping_seconds / (step - self._last_checkpoint),
            "seconds": self.seconds,
            "mem_gb": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0,
        }
        self.terms, self._stepping_seconds = TermMeans(), 0.0
        return row

    def save(self) -> None:
        started = time.monotonic()
        self.terms.read(self.step)  # never replace a sound state with a diverged one
        state = {
            "step": self.step,
            "rows": self.rows,
            "seconds": self.seconds,
            "stepping_seconds": self._stepping_seconds,
            "terms": self.terms.state(),
            "model": dict(self.algorithm.state_dict()),
            "optimizer": resume.optimizer_state(self.algorithm),
            "random": resume.random_state(self.device),
            "best": vars(self.best),
            "swad": self.swad and self.swad.state(),
            "eoa": self.eoa and self.eoa.state(),
            "cleaner": self.cleaner and self.cleaner.state(),
            "revisions": self.revisions,
            "caveats": recorded_caveats(),
        }
        save_state(self.run.folder, self.run.folder.resume, state)
        self.clock.saved(time.monotonic() - started)

    def restore(self, state: dict[str, Any] | None = None) -> None:
        """Take up the saved state, which is read from the run's folder unless it is given."""
        state = state or load_state(self.run.folder.resume, str(self.device))
        unrecorded = cache_caveats(self.run.config.as_args(), self.run.hparams)
        for earlier in from_records(state["caveats"]) if "caveats" in state else unrecorded:
            caveat(earlier)
        saved = revisions_of(state | {"hparams": self.run.hparams})
        self.revisions = merged_revisions([saved, self.revisions])
        for part, numbers in self.revisions.items():
            if len(numbers) > 1:
                caveat(f"the run was resumed under another revision of its {part}, and is mixed")
        self.step, self.rows = state["step"], state["rows"]
        self._origin = time.monotonic() - state["seconds"]
        self._stepping_seconds = state["stepping_seconds"]
        self.terms.restore(state["terms"])
        self.algorithm.load_state_dict(state["model"])
        resume.restore_optimizer_state(self.algorithm, state["optimizer"])
        resume.restore_random_state(state["random"], self.device)
        self.best = Best(**state["best"])
        if self.swad is not None:
            self.swad.restore(state["swad"])
        if self.eoa is not None:
            self.eoa.restore(state["eoa"])
        if self.cleaner is not None:
            self.cleaner.restore(state["cleaner"])


def _row_text(row: Record) -> str:
    shown = [name for name in row if name not in CURVE_BOOKKEEPING and not name.startswith("env")]
    return f"step {row['step']:>5}  " + "  ".join(f"{name} {row[name]:.4f}" for name in shown)
