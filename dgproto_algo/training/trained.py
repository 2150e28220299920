"""A finished run's model, loaded without the network or the training data."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dgproto_algo.algorithm import Algorithm, algorithm_class
from dgproto_algo.catalog import ALGORITHMS, DATASETS
from dgproto_algo.data.decode import decode_files, to_square
from dgproto_algo.data.feed import normalise
from dgproto_algo.data.load import reads_as_seen
from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.hparams import Hparams
from dgproto_algo.hparams.resolve import domainbed_backbone
from dgproto_algo.results.runfiles import RunFolder, read_json
from dgproto_algo.training.evaluation import batch_plan
from dgproto_algo.training.tensorfiles import load_model_pkl, load_tensors

Source = str | os.PathLike[str] | Image.Image


class TrainedModel(nn.Module):
    """Maps images from :meth:`preprocess`, stacked as ``[N, C, S, S]``, to logits.

    Attributes:
        classes: the name of each output.
        selection: which of the run's models this is.
        batch_dependent: whether a prediction depends on the rest of its batch, as ARM's does.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        classes: Sequence[str],
        selection: str,
        normalisation: tuple[Sequence[float], Sequence[float]],
        as_seen: bool,
    ) -> None:
        super().__init__()
        self.algorithm, self.classes, self.selection = algorithm, list(classes), selection
        self.input_shape, self.batch_dependent = algorithm.input_shape, algorithm.batch_dependent
        self.mean, self.std = map(tuple, normalisation)
        self.as_seen = as_seen
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.algorithm.predict(x)

    def preprocess(self, image: Source) -> Tensor:
        """Turn a file or a PIL image into ``[C, S, S]``, as the run did for evaluation."""
        if isinstance(image, Image.Image):
            return self.from_pixels(to_square(image, self.input_shape[-1], self.as_seen)[None])[0]
        ((pixels, fault),) = self.decode([image])
        if fault:
            raise UserError(f"cannot read {image}: {fault}")
        return self.from_pixels(pixels[None])[0]

    def classify(
        self, files: Sequence[Any], faults: dict[str, str] | None = None
    ) -> Iterator[tuple[str, str, float]]:
        """Yield each file with its class's name and probability, in order, in bounded memory.

        An unreadable file is an error, unless ``faults`` is given to collect it.
        """
        device, next_index = next(self.parameters()).device, 0
        waiting: dict[int, tuple[str, str, float] | None] = {}
        for batch in batch_plan(self, len(files), device):
            readable = {}
            for index, (pixels, fault) in zip(
                batch, self.decode([files[i] for i in batch]), strict=True
            ):
                waiting[index] = None
                if not fault:
                    readable[index] = pixels
                elif faults is None:
                    raise UserError(f"cannot read {files[index]}: {fault}")
                else:
                    faults[str(files[index])] = fault
            if readable:
                with torch.no_grad():
                    x = self.from_pixels(np.stack(list(readable.values()))).to(device)
                    chances, labels = self(x).softmax(dim=1).max(dim=1)
                for index, label, chance in zip(
                    readable, labels.tolist(), chances.tolist(), strict=True
                ):
                    waiting[index] = str(files[index]), self.classes[label], chance
            while next_index in waiting:  # batches may come shuffled
                if result := waiting.pop(next_index):
                    yield result
                next_index += 1

    def decode(self, paths: Sequence[Any]) -> Iterator[tuple[Any, str]]:
        """Yield each file's RGB bytes, or None and its fault."""
        images = decode_files(paths, self.input_shape[-1], self.as_seen)
        for path, image in zip(paths, images, strict=True):
            if image.truncated:
                warn(f"reading what there is of the truncated file {path}")
            yield image.pixels, image.fault

    def from_pixels(self, pixels: Any) -> Tensor:
        """Normalise RGB bytes ``[N, S, S, 3]``. A model of one channel gets them in grey."""
        channels = self.input_shape[0]
        if channels == 1:
            pixels = np.array([Image.fromarray(rgb).convert("L") for rgb in pixels])[..., None]
        x = torch.tensor(pixels[..., :channels]).permute(0, 3, 1, 2)
        return normalise(x, *(torch.tensor(part).view(-1, 1, 1) for part in (self.mean, self.std)))


def load_model(path: str | os.PathLike[str], selection: str | None = None) -> TrainedModel:
    """Load a run folder's model, on the CPU and in evaluation mode.

    Without ``selection`` that is the averaged model if there is one, and else the selected one.
    ``path`` may also be a ``model.pkl``, or a folder of DomainBed's own loop that has one.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    folder = RunFolder(path if path.is_dir() else path.parent)
    summary = read_json(folder.summary) if folder.summary.exists() else None
    if (
        summary is None
        and path.is_dir()
        and (folder.settings.exists() or not folder.model.exists())
    ):
        raise UserError(f"{path} is not a finished run")
    if summary is not None and "members" in summary:
        raise UserError(
            f"{path} is an ensemble's score and has no weights; load one of its members"
        )
    if path.suffix == ".safetensors":
        raise UserError(f"pass the run's folder, {folder.path}, and choose with the selection")
    offered = ["last"] if summary is None or not path.is_dir() else list(summary["selections"])
    selection = selection or next(s for s in ("swad", "eoa", "iid", "last") if s in offered)
    if selection not in offered:
        raise UserError(f"{path} has no {selection} model, only {', '.join(offered)}")
    file = folder.model if selection == "last" else folder.weights(selection)
    file = file if path.is_dir() else path
    if not file.exists():
        raise UserError(f"{file} is missing; was the run made with --skip_model_save?")
    if summary is None:
        return _from_model_pkl(file)
    weights = load_model_pkl(file)["model_dict"] if selection == "last" else load_tensors(file)[0]
    shape, classes, args = summary["input"], summary["classes"], summary["args"]
    algorithm = _rebuilt(
        args["algorithm"], shape["shape"], len(classes), summary["hparams"], weights
    )
    normalisation = shape["mean"], shape["std"]
    return TrainedModel(
        algorithm, classes, selection, normalisation, reads_as_seen(args["dataset"])
    )


def _from_model_pkl(file: Path) -> TrainedModel:
    saved = load_model_pkl(file)
    args, shape, count = saved["args"], saved["model_input_shape"], saved["model_num_classes"]
    if not any(name.startswith("featurizer.") for name in saved["model_dict"]) or any(
        name.startswith("network.") for name in saved["model_dict"]
    ):
        raise UserError(f"{file} is of DomainBed's own {args['algorithm']}, not one of ours")
    hparams = saved["model_hparams"]
    hparams = hparams | {"backbone": domainbed_backbone(shape[-1], hparams)}
    algorithm = _rebuilt(args["algorithm"], shape, count, hparams, saved["model_dict"])
    info = DATASETS.get(args["dataset"])
    backbone = algorithm.featurizer
    # DomainBed's loop gives every photograph ImageNet's normalisation, whatever the backbone.
    source = backbone if "format" in saved else type(backbone)
    generated = info is not None and info.folder is None
    normalisation = ([0.0], [1.0]) if generated else (source.mean, source.std)
    classes = saved.get("classes") or _class_names(args, count)
    return TrainedModel(algorithm, classes, "last", normalisation, reads_as_seen(args["dataset"]))


def _class_names(args: dict[str, Any], count: int) -> list[str]:
    """DomainBed saves no names. Take them from its data if that is still there."""
    info = DATASETS.get(args["dataset"])
    names: Sequence[str] = ()
    if info and info.folder and args.get("data_dir"):
        domains = sorted(p for p in Path(args["data_dir"], info.folder).glob("*") if p.is_dir())
        names = sorted(p.name for p in domains[-1].iterdir() if p.is_dir()) if domains else ()
    names = names or (info.classes if info else ())
    return list(names) if len(names) == count else [str(index) for index in range(count)]


def _rebuilt(
    name: str, shape: Sequence[int], num_classes: int, hparams: Hparams, weights: dict[str, Tensor]
) -> Algorithm:
    if name not in ALGORITHMS:
        raise UserError(
            f"{name} is DomainBed's; only the models of our own algorithms can be loaded"
        )
    offline = {"pretrained": False, "weights": None, "resnet18": False, "resnet50_augmix": False}
    with torch.random.fork_rng(devices=[]):
        algorithm = algorithm_class(name)(shape, num_classes, 1, hparams | offline)
    expected = algorithm.state_dict()
    shapes = [{key: value.shape for key, value in state.items()} for state in (expected, weights)]
    if misfits := sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()}):
        raise UserError(f"the saved weights do not fit {name}: see {some(misfits, 3)}")
    algorithm.load_state_dict(weights)
    return algorithm.to(memory_format=torch.contiguous_format)  # as exporters expect
