"""Score a run's models on the test splits and write its results, with or without steps."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch

from dgproto_algo import __version__
from dgproto_algo.algorithms.base import Trainable, check_finite
from dgproto_algo.backbones.published import weights_to_store
from dgproto_algo.caveats import recorded_caveats
from dgproto_algo.data.feed import Images
from dgproto_algo.data.seen import group_digests, stored_form
from dgproto_algo.data.splits import changed_by_noise, real_noise_rate, training_images
from dgproto_algo.store.folder import Record
from dgproto_algo.store.metrics import metrics_of
from dgproto_algo.store.record import RunRecord
from dgproto_algo.store.tensors import save_model_pkl, save_tensors
from dgproto_algo.training.evaluation import (
    Evaluator,
    Scores,
    accuracy_fields,
    outputs_of,
    reported_parts,
)
from dgproto_algo.training.preparation import Run, backbone_of


class Selected(NamedTuple):
    """The scores of one selection's model, and the facts that the summary gives beside them."""

    scores: Scores
    facts: Record


def score_and_save(
    run: Run, model: Trainable, evaluator: Evaluator, selection: str, *, is_checkpoint: bool
) -> Scores:
    """Return the model's validation and test scores, and save its weights as ``selection``.

    ``last`` is not saved here, and nothing is with ``--skip_model_save``.
    """
    parts = reported_parts(run.splits)
    if is_checkpoint:  # DomainBed's collector wants these of every record
        parts += run.splits.of_held_out("out") + run.splits.of_held_out("uda")
    scores = evaluator.score(model, parts) | evaluator.score_as_given(model)
    check_finite({f"the {selection} model's test loss": sum(s.loss for s in scores.values())})
    if selection != "last" and not run.spec.skip_model_save:
        save_tensors(run.folder, run.folder.weights(selection), weights_to_store(model))
    return scores


def save_last_model(run: Run, model: Trainable, images: Images) -> None:
    """Write ``model.pkl``, and ``seen.safetensors``, by which training images are recognised.

    With ``--skip_model_save``, write nothing.
    """
    if run.spec.skip_model_save:
        return
    header = run.model_header(model, images)
    save_model_pkl(run.folder, run.folder.model, header, weights_to_store(model))
    if run.data.from_files:
        seen = run.seen_images()
        stored = stored_form(run.data.pixels, seen)
        stored["exact_copies"] = np.array(run.spec.exact_copies)
        stored["group_keys"] = np.unique(group_digests(run.data, seen))
        save_tensors(run.folder, run.folder.seen, {k: torch.tensor(v) for k, v in stored.items()})


def summary_of(
    run: Run,
    model: Trainable,
    images: Images,
    selected: Mapping[str, Selected],
    seconds: float,
    steps_taken: int = 0,
) -> Record:
    """Return the content of ``summary.json``: settings, metrics, the data's facts and versions."""
    data, device, selections = run.data, images.device, {}
    for name, (scores, facts) in selected.items():
        metrics = metrics_of(outputs_of(scores, run.splits), data.domains, data.classes)
        selections[name] = metrics | {k: v for k, v in facts.items() if k not in metrics}
    packages = {name: version(name) for name in ("torch", "torchvision", "timm", "numpy", "pillow")}
    return {
        **run.spec.as_json(),
        "caveats": recorded_caveats(),
        "selections": selections,
        "classes": data.classes,
        "domains": data.domains,
        "sizes": data.sizes,
        "differences": data.differences,
        "skipped_files": data.skipped,
        "training_images": len(training_images(run.splits)),
        "changed_labels": len(changed_by_noise(run.splits, data)),
        "real_noise_rate": real_noise_rate(run.splits, data),
        "input": run.input_facts(images),
        "backbone": backbone_of(model).origin,
        "backbone_sources": backbone_of(model).sources,
        "steps_taken": steps_taken,
        "stopped_early": steps_taken < run.spec.steps,
        "seconds": seconds,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else device.type,
        "precision": run.hparams["precision"],
        "threads": torch.get_num_threads(),
        "versions": {"dgproto": __version__, "python": platform.python_version(), **packages},
    }


def write(
    run: Run,
    summary: Record,
    selected: Mapping[str, Selected],
    curve: Sequence[Record],
    scores_by_step: Mapping[int, Scores],
) -> RunRecord:
    """Write DomainBed's records, the logits and the summary, mark the run done, and return it.

    The records are of the steps that were scored or, with ``--eval_all``, of every checkpoint.
    """
    empty = {f"env{env}_out_acc": None for env in range(len(run.data.domains))}
    settings = {"args": run.spec.args, "hparams": run.hparams}
    records = [
        empty | row | accuracy_fields(scores_by_step.get(row["step"], {})) | settings
        for row in curve
        if run.spec.eval_all or row["step"] in scores_by_step
    ]
    run.folder.write_lines(run.folder.records, records)
    outputs = {name: outputs_of(scores, run.splits) for name, (scores, _) in selected.items()}
    RunRecord(run.folder, summary | {"caveats": recorded_caveats()}).write(outputs)
    return RunRecord.read(run.folder)
