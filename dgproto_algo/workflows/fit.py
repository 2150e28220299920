"""A run without steps: a fitted or zero-shot head on frozen features, and its report."""

import time

import numpy as np
import torch
from torch import Tensor

from dgproto_algo.algorithms.base import Trainable
from dgproto_algo.data.dataset import DomainData, Indices
from dgproto_algo.data.feed import Images
from dgproto_algo.data.splits import training_images
from dgproto_algo.detection import Flags
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.probe.head import Examples, Head, fit_head
from dgproto_algo.probe.report import report
from dgproto_algo.probe.trust import UNTESTED, Truth, predictions_as_new
from dgproto_algo.progress import progress_bar
from dgproto_algo.store.folder import Record
from dgproto_algo.store.record import RunRecord
from dgproto_algo.store.tensors import save_tensors
from dgproto_algo.training import results
from dgproto_algo.training.callbacks.cleaner import record_cleaning
from dgproto_algo.training.callbacks.names import start_from_names
from dgproto_algo.training.evaluation import Evaluator
from dgproto_algo.training.features import cached_outputs
from dgproto_algo.training.fitting import examples_of, fit_classifier
from dgproto_algo.training.preparation import Run, backbone_of


def fit(run: Run, model: Trainable, images: Images) -> RunRecord:
    """Fit the model's classifier on frozen features, or set it from the class names; no steps.

    Scores and saves the model, and writes and returns the run's results.
    """
    started, backbone = time.monotonic(), backbone_of(model)
    if run.hparams["use_names"]:  # first, since it may refuse them
        start_from_names(model, run.data.classes, run.hparams)
    evaluator = Evaluator(cached_outputs(backbone, images, run.spec), run.splits)
    fitted = fit_classifier(run, model, evaluator) if run.hparams["fit_head"] else None

    # Tables select by `iid` or `last`, and the one model is both.
    scores = results.score_and_save(run, model, evaluator, "iid", is_checkpoint=True)
    results.save_last_model(run, model, images)
    selected = {name: results.Selected(scores, {"step": 0}) for name in ("iid", "last")}
    summary = results.summary_of(run, model, images, selected, time.monotonic() - started)
    if fitted:
        head, flags = fitted
        _record_head(run, head, flags, summary)
        summary |= _report(run, model, evaluator, head)
    return results.write(run, summary, selected, [{"step": 0}], {0: scores})


def _record_head(run: Run, head: Head, flags: Flags | None, summary: Record) -> None:
    """Save the head's label flags and calibration; add its penalty and cleaning to ``summary``."""
    summary["head"] = {"penalty": head.penalty}
    if flags:
        flagged = int(flags.flagged.sum())
        rounds = [{"step": 0, "flagged": flagged, "relabelled": flagged}]
        record_cleaning(run, flags, rounds, summary)
    if not run.spec.skip_model_save:
        save_tensors(run.folder, run.folder.known, head.calibration.state_dict())


def _report(run: Run, model: Trainable, evaluator: Evaluator, head: Head) -> Record:
    """Return the estimated accuracy on new domains, from heads that are fitted without each.

    Their predictions are saved for spot checks.
    """
    data, splits = run.data, run.splits
    parts = [part for name in ("in", "val", "id") for part in splits.of_sources(name)]
    parts += splits.of_held_out("in")
    examples = examples_of(run, model, evaluator, parts)
    images = np.concatenate([splits.parts[part] for part in parts])
    truth = _truth(data, examples, images)
    confidence, predicted = head.logits(examples.features).softmax(dim=1).max(dim=1)
    is_source = torch.from_numpy(~data.in_domains(splits.held_out)[images])
    if len(splits.sources) == 1 and splits.held_out:
        predicted[is_source] = UNTESTED
    else:
        is_trained = torch.from_numpy(np.isin(images, training_images(splits)))
        predicted[is_source], confidence[is_source] = _predict_as_new(
            examples[is_source], truth[is_source], is_trained[is_source], run.hparams
        )
    if data.paths and not run.spec.skip_model_save:
        _save_predictions(run, images, examples, truth, predicted, confidence)
    return report(examples, truth, predicted, data.classes, data.domains)


def _save_predictions(
    run: Run,
    images: Indices,
    examples: Examples,
    truth: Truth,
    predicted: Tensor,
    confidence: Tensor,
) -> None:
    """Write each tested image's path, label and prediction to the run's JSON for spot checks."""
    data, classes = run.data, np.array(run.data.classes, object)
    support = truth.probabilities.gather(1, predicted.clamp(min=0)[:, None])[:, 0]
    columns = {
        "path": np.array(data.paths, object)[images],
        "domain": np.array(data.domains, object)[data.envs[images]],
        "label": classes[examples.labels.numpy()],
        "predicted": classes[predicted.numpy()],
        "confidence": confidence.double().numpy().round(4),
        "support": support.double().numpy().round(4),
        "unit": examples.units.numpy(),
    }
    is_tested = (predicted != UNTESTED).numpy()
    tested = {name: column[is_tested].tolist() for name, column in columns.items()}
    run.folder.write_json(run.folder.as_new, {"root": str(data.base.absolute()), "images": tested})


def _truth(data: DomainData, examples: Examples, images: Indices) -> Truth:
    """Return the detector's estimate of each image's true class, or its ``true_label`` if any.

    The detector is given the labels as they were before the user's fixes.
    """
    before = data.labels_before_fixes[images]
    unfixed = np.where(data.is_fixed[images] & (before >= 0), before, examples.labels)
    truth = Truth.of(examples, torch.from_numpy(unfixed))
    if data.true_labels is None:
        return truth
    return truth.with_known(torch.from_numpy(data.true_labels[images]))


def _predict_as_new(
    sources: Examples, truth: Truth, is_trained: Tensor, hparams: Hparams
) -> tuple[Tensor, Tensor]:
    """Predict each source image with a head that was fitted, and cleaned, without its domain."""
    with progress_bar("Testing each domain as new", len(sources.folds()), "fit") as bar:

        def fit_without_domain(training: Examples) -> Head:
            """Fit a head to one fold's examples, cleaned if the run asks, and advance the bar."""
            posterior = training.posterior() if hparams["clean_labels"] else None
            head = fit_head(training, training.targets(posterior), hparams["class_balanced"])
            bar.update()
            return head

        return predictions_as_new(sources, truth, is_trained, fit_without_domain)
