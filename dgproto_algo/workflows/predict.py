"""A trained model with its preprocessing and class names."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dgproto_algo.algorithms.base import Algorithm
from dgproto_algo.data.decode import Decoding, decode_files, decode_image
from dgproto_algo.data.depth import PixelRange
from dgproto_algo.data.feed import normalise
from dgproto_algo.errors import UserError, warn
from dgproto_algo.isolation import isolated
from dgproto_algo.training.evaluation import batch_plan

Source = str | os.PathLike[str] | Image.Image


class TrainedModel(nn.Module):
    """Maps images from :meth:`preprocess`, stacked as ``[N, C, S, S]``, to logits.

    Attributes:
        classes: the name of each output.
        selection: which of the run's models this is.
        batch_dependent: whether a prediction depends on the rest of its batch, as ARM's does.
        precision: the run's. :meth:`classify` follows it alone; a direct call, like any module's,
            also follows the caller's autocast and TF32 switches.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        classes: Sequence[str],
        selection: str,
        normalisation: tuple[Sequence[float], Sequence[float]],
        as_seen: bool,
        pixel_range: PixelRange = None,
    ) -> None:
        super().__init__()
        self.algorithm, self.classes, self.selection = algorithm, list(classes), selection
        self.input_shape, self.batch_dependent = algorithm.input_shape, algorithm.batch_dependent
        self.mean, self.std = map(tuple, normalisation)
        self.decoding = Decoding(self.input_shape[-1], as_seen, pixel_range)
        self.precision: str = algorithm.hparams["precision"]
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.algorithm.predict(x)

    def preprocess(self, image: Source) -> Tensor:
        """Turn a file or a PIL image into ``[C, S, S]``, as the run did for evaluation."""
        if isinstance(image, Image.Image):
            pixels = np.asarray(decode_image(image, self.decoding).pixels)
            return self.from_pixels(pixels[None])[0]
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
        for batch in batch_plan(self.algorithm, len(files), device):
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
                with isolated(self.precision), torch.no_grad():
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
        for path, image in zip(paths, decode_files(paths, self.decoding), strict=True):
            if image.truncated:
                warn(f"reading what there is of the truncated file {path}")
            yield image.pixels, image.fault

    def from_pixels(self, pixels: Any) -> Tensor:
        """Normalise RGB bytes ``[N, S, S, 3]``. A model of one channel gets them in grey."""
        channels = self.input_shape[0]
        if channels == 1:
            pixels = np.array([Image.fromarray(rgb).convert("L") for rgb in pixels])[..., None]
        x = torch.tensor(pixels[..., :channels], device="cpu").permute(0, 3, 1, 2)
        mean, std = torch.from_numpy(np.array([self.mean, self.std], np.float32)).view(2, -1, 1, 1)
        return normalise(x, mean, std)
