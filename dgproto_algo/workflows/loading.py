"""Load a finished run's model, without the network or the training data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dgproto_algo.algorithms.base import Algorithm, algorithm_class
from dgproto_algo.data.load import reads_as_seen
from dgproto_algo.errors import UserError, some
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.spec.catalog import DATASETS
from dgproto_algo.spec.registry import has_algorithm
from dgproto_algo.spec.resolve import domainbed_backbone
from dgproto_algo.store.folder import Record, RunFolder, read_json
from dgproto_algo.store.migrate import needing_plugins
from dgproto_algo.store.record import default_selection
from dgproto_algo.store.tensors import load_model_pkl, load_tensors
from dgproto_algo.workflows.predict import TrainedModel


def load_model(path: str | os.PathLike[str], selection: str | None = None) -> TrainedModel:
    """Load a run folder's model, on the CPU and in evaluation mode.

    Without ``selection`` that is the averaged model if there is one, and else the selected one.
    ``path`` may also be a ``model.pkl``, or a folder of DomainBed's own loop that has one.
    """
    folder = RunFolder(path)
    if not folder.path.exists():
        raise UserError(f"{path} does not exist")
    if folder.path.suffix == ".safetensors":
        raise UserError(f"pass the run's folder, {folder.path.parent}, and name a selection")
    summary = _summary(folder) if folder.path.is_dir() else {}
    offered = list(summary.get("selections", ["last"]))
    selection = selection or default_selection(offered)
    if selection not in offered:
        raise UserError(f"{path} has no {selection} model, only {', '.join(offered)}")
    if not folder.path.is_dir():
        return _from_model_pkl(folder.path)
    pickled = selection == "last" and "averaged" not in summary
    file = folder.model if pickled else folder.weights(selection)
    if not file.exists():
        raise UserError(f"{file} is missing; was the run made with --skip_model_save?")
    if pickled:
        return _from_model_pkl(file)
    given, classes, args = summary["input"], summary["classes"], summary["args"]
    shape, weights = given["shape"], load_tensors(file)[0]
    algorithm = _rebuilt(summary, shape, len(classes), summary["hparams"], weights)
    as_seen = given.get("as_seen", reads_as_seen(args["dataset"]))
    return TrainedModel(
        algorithm,
        classes,
        selection,
        (given["mean"], given["std"]),
        as_seen,
        given.get("pixel_range"),
    )


def _summary(folder: RunFolder) -> dict[str, Any]:
    """Return the folder's summary; an empty one if DomainBed's loop made the run."""
    if not folder.summary.exists():
        if folder.settings.exists() or not folder.model.exists():
            raise UserError(f"{folder.path} is not a finished run")
        return {}
    summary = read_json(folder.summary)
    if "averaged" in summary:
        return summary | {"args": summary["members"][0]["args"]}
    if "members" in summary:
        raise UserError(f"{folder.path} is an ensemble's score; load one of its members")
    return summary


def _from_model_pkl(file: Path) -> TrainedModel:
    saved = load_model_pkl(file)
    args, shape, count = saved["args"], saved["model_input_shape"], saved["model_num_classes"]
    parts = {name.partition(".")[0] for name in saved["model_dict"]}
    by_plugin = args.get("dgproto", saved).get("plugins")
    if not by_plugin and ("featurizer" not in parts or "network" in parts):
        raise UserError(f"{file} is of DomainBed's own {args['algorithm']}, not one of ours")
    hparams = saved["model_hparams"]
    hparams = hparams | {"backbone": domainbed_backbone(shape[-1], hparams)}
    algorithm = _rebuilt(saved, shape, count, hparams, saved["model_dict"])
    info = DATASETS.get(args["dataset"])
    backbone = algorithm.featurizer
    # DomainBed's loop gives every photograph ImageNet's normalisation, whatever the backbone.
    source = backbone if "format" in saved else type(backbone)
    generated = info is not None and info.generated
    normalisation = ([0.0], [1.0]) if generated else (source.mean, source.std)
    if given := saved.get("input") or {}:
        normalisation = given["mean"], given["std"]
    classes = saved.get("classes") or _class_names(args, count)
    as_seen = given.get("as_seen", reads_as_seen(args["dataset"]))
    return TrainedModel(
        algorithm, classes, "last", normalisation, as_seen, given.get("pixel_range")
    )


def _class_names(args: dict[str, Any], count: int) -> list[str]:
    """DomainBed saves no names. Take them from its data if that is still there."""
    info = DATASETS.get(args["dataset"])
    names: Sequence[str] = ()
    if info and info.folder and args.get("data_dir"):
        domains = sorted(p for p in Path(args["data_dir"], info.folder).glob("*") if p.is_dir())
        names = sorted(p.name for p in domains[-1].iterdir() if p.is_dir()) if domains else ()
    names = names or (info.classes if info else ())
    return list(names) if len(names) == count else [str(index) for index in range(count)]


def _rebuilt(run: Record, shape: Any, classes: int, hparams: Hparams, weights: Any) -> Algorithm:
    args, name = run["args"], run["args"]["algorithm"]
    with needing_plugins(run):
        if not has_algorithm(name):
            raise UserError(
                f"the algorithm {name} is not registered; DomainBed's own cannot be loaded"
            )
    offline = {"pretrained": False, "weights": None, "resnet18": False, "resnet50_augmix": False}
    no_noise = {"noise_type": "none", "noise_matrix": None}  # they may name a plugin or a file
    added = args | args.get("dgproto", run)
    size = added.get("training_images", 0), added.get("steps") or 0
    sources = len(run.get("domains", ())) - len(args.get("test_envs", ()))
    domains = run.get("model_num_domains", max(sources, 1))
    with torch.random.fork_rng(devices=[]):
        algorithm = algorithm_class(name)(shape, classes, domains, hparams | offline | no_noise)
        algorithm.prepare(*size)
    expected = algorithm.state_dict()
    shapes = [{key: value.shape for key, value in state.items()} for state in (expected, weights)]
    if misfits := sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()}):
        raise UserError(f"the saved weights do not fit {name}: see {some(misfits, 3)}")
    algorithm.load_state_dict(weights)
    return algorithm.to(memory_format=torch.contiguous_format)  # as exporters expect
