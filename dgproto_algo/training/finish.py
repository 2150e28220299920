"""Score a run's chosen models on the test splits, and write its results."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from dgproto_algo import __version__
from dgproto_algo.algorithm import check_finite, joined
from dgproto_algo.caveats import recorded_caveats
from dgproto_algo.data.splits import real_noise_rate
from dgproto_algo.results.runfiles import Record
from dgproto_algo.training.evaluation import Scores, accuracy_fields, mean_accuracy
from dgproto_algo.training.loop import Trainer
from dgproto_algo.training.run import Run, backbone_of
from dgproto_algo.training.selection import Choice, refresh_batch_norm
from dgproto_algo.training.suspects import detection
from dgproto_algo.training.tensorfiles import save_model_pkl, save_tensors
from dgproto_algo.training.weights import wearing


def finish(trainer: Trainer) -> Record:
    """Write every result file, ``done`` last, and return the summary."""
    run, folder, splits = trainer.run, trainer.run.folder, trainer.run.splits
    choices = {
        "iid": Choice(trainer.best.weights, {"step": trainer.best.step}),
        "last": Choice({}, {"step": trainer.step}),
    }
    if trainer.swad is not None:
        choices["swad"] = trainer.swad.choice()
    if trainer.eoa is not None:
        choices["eoa"] = trainer.eoa.choice(trainer.step)
    print("Scoring the test splits")
    scores: dict[str, Scores] = {}
    for name, choice in choices.items():
        same_model = name == "last" and trainer.best.step == trainer.step
        scores[name] = scores["iid"] if same_model else _score_and_save(trainer, name, choice)
    if not run.config.skip_model_save:
        save_model_pkl(folder, folder.model, run.model_header(), trainer.algorithm.state_dict())

    reported = [*splits.of_sources("val"), *splits.of_sources("id"), *splits.of_held_out("in")]
    logits = {f"labels/{env}/{part}": scores["iid"][env, part].labels for env, part in reported}
    for name in choices:
        logits |= {f"{name}/{env}/{part}": scores[name][env, part].logits for env, part in reported}
    save_tensors(folder, folder.logits, logits)
    selections = {name: _selection(run, scores[name]) | choices[name].facts for name in choices}
    summary = _summary(trainer, selections)
    if (cleaner := trainer.cleaner) and cleaner.verdict:
        save_tensors(folder, folder.verdict, vars(cleaner.verdict))
        summary["cleaning"] = {"rounds": cleaner.rounds, **detection(run, cleaner.verdict)}
    folder.write_lines(folder.records, _records(trainer, scores))
    folder.write_json(folder.summary, summary)
    folder.mark_done()
    folder.resume.unlink(missing_ok=True)
    return summary


def _score_and_save(trainer: Trainer, name: str, choice: Choice) -> Scores:
    run, algorithm, splits = trainer.run, trainer.algorithm, trainer.run.splits
    parts = [*splits.of_sources("val"), *splits.of_sources("id"), *splits.of_held_out("in")]
    if name in ("iid", "last"):  # DomainBed's collector wants these of every record
        parts += splits.of_held_out("out") + splits.of_held_out("uda")

    def batch(index: int) -> torch.Tensor:
        trainer.stop.check()
        return joined(trainer.feed.minibatches(trainer.steps + index))[0]

    with wearing(algorithm, choice.weights):
        if name == "swad":
            refresh_batch_norm(algorithm, batch, trainer.steps)
        scores = trainer.evaluator.score(algorithm, parts)
        check_finite({f"the {name} model's test loss": sum(s.loss for s in scores.values())})
        if name != "last" and not run.config.skip_model_save:
            save_tensors(run.folder, run.folder.weights(name), algorithm.state_dict())
    return scores


def _selection(run: Run, scores: Scores) -> Record:
    splits = run.splits
    parts = {
        "val": splits.of_sources("val"),
        "id": splits.of_sources("id"),
        "ood": splits.of_held_out("in"),
    }
    means = {f"{name}_acc": mean_accuracy(scores, keys) for name, keys in parts.items()}
    return means | {
        f"{name}_by_domain": {run.data.domains[key[0]]: scores[key].accuracy for key in keys}
        for name, keys in parts.items()
    }


def _records(trainer: Trainer, scores: dict[str, Scores]) -> list[Record]:
    """Return DomainBed's records: the selected and last steps, or all with ``--eval_all``."""
    run = trainer.run
    scored = {trainer.best.step: scores["iid"], trainer.step: scores["last"]}
    empty = {f"env{env}_out_acc": None for env in range(len(run.data.domains))}
    settings = {"args": run.config.as_args(), "hparams": run.hparams}
    return [
        empty | row | accuracy_fields(scored.get(row["step"], {})) | settings
        for row in trainer.rows
        if run.config.eval_all or row["step"] in scored
    ]


def _summary(trainer: Trainer, selections: dict[str, Any]) -> Record:
    run, data, images, device = trainer.run, trainer.run.data, trainer.feed.images, trainer.device
    packages = {name: version(name) for name in ("torch", "torchvision", "timm", "numpy", "pillow")}
    return run.settings() | {
        "revisions": trainer.revisions,
        "caveats": recorded_caveats(),
        "selections": selections,
        "classes": data.classes,
        "domains": data.domains,
        "sizes": data.sizes,
        "differences": data.differences,
        "skipped_files": data.skipped,
        "changed_labels": int((run.splits.labels != data.labels).sum()),
        "real_noise_rate": real_noise_rate(run.splits, data),
        "input": {"shape": data.input_shape, "mean": images.mean, "std": images.std},
        "backbone": backbone_of(trainer.algorithm).origin,
        "steps_taken": trainer.step + 1,
        "stopped_early": trainer.step + 1 < trainer.steps,
        "seconds": trainer.seconds,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else device.type,
        "precision": run.hparams["precision"],
        "threads": torch.get_num_threads(),
        "versions": {"dgproto": __version__, "python": platform.python_version(), **packages},
    }
