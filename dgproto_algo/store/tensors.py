"""Weights and nested state in safetensors files, and DomainBed's ``model.pkl``.

Nothing here unpickles an arbitrary object: the structure around the tensors is JSON.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dgproto_algo.errors import UserError
from dgproto_algo.store.folder import FORMAT, RunFolder, check_format

_TENSOR = "$tensor"


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies, which share no memory and so suit any reader."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def save_tensors(
    folder: RunFolder, target: Path, tensors: Mapping[str, Tensor], **metadata: Any
) -> None:
    header = {"dgproto": json.dumps({"format": FORMAT, **metadata})}
    with folder.replacing(target) as partial:
        try:
            save_file(_on_host(tensors), partial, header)
        except SafetensorError as error:
            raise OSError(str(error).rpartition("error: ")[2]) from error
        partial.chmod(folder.path.stat().st_mode & 0o666)  # safetensors makes private files


def _moved(tensor: Tensor, device: str) -> Tensor:
    """An Apple GPU has no float64, so such a tensor was the host's."""
    stays = device.startswith("mps") and tensor.dtype == torch.float64
    return tensor.to("cpu" if stays else device, copy=True)


def load_tensors(path: Path, device: str = "cpu") -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {}).get("dgproto", "{}"))
            names = file.keys()
            tensors = {name: _moved(file.get_tensor(name), device) for name in names}
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    return tensors, check_format(metadata, path)


def save_state(folder: RunFolder, target: Path, state: dict[str, Any]) -> None:
    """Save dicts (with string keys) and lists of tensors and JSON values."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}  # a tensor in several places is stored once

    def outline(node: Any) -> Any:
        if isinstance(node, Tensor):
            tensors[key := keys.setdefault(id(node), str(len(keys)))] = node
            return {_TENSOR: key}
        if isinstance(node, dict):
            return {name: outline(value) for name, value in node.items()}
        return [outline(value) for value in node] if isinstance(node, list | tuple) else node

    structure = outline(state)
    save_tensors(folder, target, tensors, state=structure)


def load_state(path: Path, device: str) -> dict[str, Any]:
    tensors, metadata = load_tensors(path, device)

    def fill(node: Any) -> Any:
        if isinstance(node, dict):
            if _TENSOR in node:
                return tensors[node[_TENSOR]]
            return {name: fill(value) for name, value in node.items()}
        return [fill(value) for value in node] if isinstance(node, list) else node

    return fill(metadata["state"])


def save_model_pkl(
    folder: RunFolder, target: Path, header: dict[str, Any], weights: Mapping[str, Tensor]
) -> None:
    """Write DomainBed's model file, of plain values only, so that ``weights_only`` loads it."""
    with folder.replacing(target) as partial:
        try:
            torch.save({"format": FORMAT, **header, "model_dict": _on_host(weights)}, partial)
        except RuntimeError as error:  # PyTorch's writer does not pass the system's reason on
            raise OSError("the write failed; is the disk full?") from error


def load_model_pkl(path: Path) -> dict[str, Any]:
    """Read a ``model.pkl`` of ours or of DomainBed's loop, refusing all but tensors and values."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # whatever an arbitrary file provokes in the reader
        raise UserError(
            f"{path} is damaged, or holds more than tensors and values ({type(error).__name__})"
        ) from error
    if not isinstance(saved, dict) or not {"args", "model_dict", "model_hparams"} <= saved.keys():
        raise UserError(f"{path} is not a model file of DomainBed's layout")
    return check_format(saved, path) if "format" in saved else saved
