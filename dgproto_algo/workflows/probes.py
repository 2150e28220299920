"""Look inside a trained model: its features on held-out images, and where CBAM attends."""

from typing import Any

import numpy as np
import torch

from dgproto_algo.data.feed import Images
from dgproto_algo.errors import UserError
from dgproto_algo.store.folder import Record, RunFolder
from dgproto_algo.training.evaluation import batch_plan
from dgproto_algo.training.precision import using_precision
from dgproto_algo.training.preparation import Run
from dgproto_algo.workflows.predict import TrainedModel


@torch.no_grad()
def held_out_features(
    model: TrainedModel, folder: RunFolder, summary: Record, data_dir: str | None, most: int
) -> tuple[Any, Any]:
    """Return what the classifier sees of at most ``most`` OOD test images, and their labels."""
    if not summary["args"]["test_envs"]:
        raise UserError(f"{folder.path} holds no domain out")
    run = Run.reopen(folder, summary, data_dir)
    data, splits = run.data, run.splits
    indices = np.concatenate([splits.parts[part] for part in splits.of_held_out("in")])
    indices = np.random.RandomState(0).permutation(indices)[:most]
    device = next(model.parameters()).device
    images, features = Images(data, model.mean, model.std, device), []
    batches = batch_plan(model.algorithm, len(indices), device)
    hook = model.algorithm.classifier.register_forward_pre_hook(lambda _, x: features.append(x[0]))
    with hook, using_precision(model.precision):
        for batch in batches:
            model(images[indices[batch]])
    return torch.cat(features).cpu().numpy(), data.truth[indices[np.concatenate(batches)]]


@torch.no_grad()
def spatial_attention(model: TrainedModel, pixels: Any) -> tuple[Any, Any]:
    """Return CBAM's spatial gate ``[N, H, W]`` on RGB bytes, and the class probabilities."""
    cbam, gates = getattr(model.algorithm, "cbam", None), []
    if cbam is None:
        raise UserError(f"{model.algorithm.name} has no CBAM; attention is ProtoCollab's")
    hook = cbam.spatial.register_forward_hook(lambda _, x, out: gates.append(2 * out.sigmoid()))
    with hook, using_precision(model.precision):
        logits = model(model.from_pixels(pixels).to(cbam.spatial.weight.device))
    return gates[0][:, 0].cpu().numpy(), logits.softmax(dim=1).cpu().numpy()
