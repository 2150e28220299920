"""Measure what each of ProtoCollab's losses does to the backbone, at the paper's learning rate.

Trains on PACS at 128 px, once for each trial, with trial i holding out domain i. Only source
domains are ever scored. Prints a JSON line for each window of steps, and one for the run.
"""

import argparse
import json
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from dgproto_algo.algorithms.base import Terms, joined
from dgproto_algo.algorithms.protocollab.attention import negative_labels
from dgproto_algo.machine import keep_freed_memory
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.training.evaluation import Evaluator, mean_accuracy
from dgproto_algo.training.preparation import Run
from dgproto_algo.training.weights import StepSum, trainable, using_weights

RECIPE = {"backbone": "resnet18.tv_in1k", "image_size": 128, "precision": "bf16"}
WINDOW = 5  # steps, ending at each of WINDOW_ENDS
WINDOW_ENDS = (4, 100, 400)


def gradient_shares(model: Any, terms: Terms) -> dict[str, float]:
    """Return each weighted term's share of the summed norms, and its cosine with the main loss."""
    hp = model.hparams
    weights = {
        "main": 1,
        "margin": hp["lambda_margin"],
        "align": hp["lambda_align"],
        "pos": hp["lambda_collab"],
        "neg": hp["lambda_collab"] * hp["lambda_neg"],
    }
    parameters = list(model.featurizer.parameters())
    gradients: dict[str, Tensor] = {}
    for name, weight in weights.items():
        parts = torch.autograd.grad(weight * terms[f"loss_{name}"], parameters, retain_graph=True)
        gradients[name] = torch.cat([part.flatten() for part in parts]).double()
    total = sum(gradient.norm().item() for gradient in gradients.values())
    return {f"share_{name}": g.norm().item() / total for name, g in gradients.items()} | {
        f"cosine_{name}": torch.cosine_similarity(g, gradients["main"], dim=0).item()
        for name, g in list(gradients.items())[1:]
    }


@torch.no_grad()
def positive_loss_of_wrong_labels(model: Any, x: Tensor, y: Tensor) -> float:
    """Return Eq. 8 for labels that are all wrong. It is low only if the mask gives them away."""
    with torch.random.fork_rng(devices=[]):
        wrong = negative_labels(y, model.num_classes)
        return model.collaborative_terms(model.featurizer(x), wrong, y)["loss_pos"].item()


def measure(run: Run, steps: int) -> Iterator[dict[str, Any]]:
    model, feed = run.build(torch.device("cpu"))
    average, window = StepSum(trainable(model)), []
    for step in range(steps):
        batch = feed.minibatches(step)
        model.optimizer.zero_grad()
        terms = model.objective(batch)
        if any(0 <= end - step < WINDOW for end in WINDOW_ENDS):
            control = {"loss_pos_wrong": positive_loss_of_wrong_labels(model, *joined(batch))}
            values = {name: term.item() for name, term in terms.items()}
            window.append(values | control | gradient_shares(model, terms))
        terms["loss"].backward()
        model.optimizer.step()
        if step == steps // 4:
            average.restart(step)
        average.add()
        if step in WINDOW_ENDS:
            yield {"step": step} | {name: fmean(row[name] for row in window) for name in window[0]}
            window = []
    with using_weights(model, average.mean(steps - 1)):
        scores = Evaluator(feed.images, run.splits).score(model, run.splits.of_sources("val"))
    loss = fmean(score.loss for score in scores.values())
    yield {"val_acc": mean_accuracy(scores, list(scores)), "val_loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--hparams", default="{}", help=f"JSON, over {json.dumps(RECIPE)}")
    parser.add_argument("--steps", type=int, default=401)
    parser.add_argument("--trials", type=int, default=2, choices=range(1, 5))
    args = parser.parse_args()
    keep_freed_memory()
    for trial in range(args.trials):
        config = RunSpec(
            algorithm="ProtoCollab",
            dataset="PACS",
            data_dir=args.data_dir,
            hparams=json.dumps(RECIPE | json.loads(args.hparams)),
            test_envs=[trial],
            trial_seed=trial,
            seed=trial,
        ).checked()
        for row in measure(Run.prepare(config, config.resolved_hparams()), args.steps):
            rounded = {name: round(value, 4) for name, value in row.items()}
            print(json.dumps({"trial": trial} | rounded), flush=True)


if __name__ == "__main__":
    main()
