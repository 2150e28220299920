"""DiWA (Ramé et al., 2022): one model whose weights are the mean of several runs'."""

from collections.abc import Callable, Sequence

import torch

from dgproto_algo.algorithms.base import check_finite, joined
from dgproto_algo.backbones import starts_pretrained
from dgproto_algo.caveats import Caveat, as_records
from dgproto_algo.data.feed import Feed, Images
from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.store.folder import Record, RunFolder, read_json
from dgproto_algo.store.metrics import figures_of
from dgproto_algo.store.tensors import save_tensors
from dgproto_algo.training.evaluation import Evaluator, mean_accuracy
from dgproto_algo.training.features import use_cached_features
from dgproto_algo.training.finish import refresh_batch_norm
from dgproto_algo.training.precision import using_precision
from dgproto_algo.training.preparation import Run
from dgproto_algo.training.weights import Weights
from dgproto_algo.workflows.ensemble import ensemble_summary, write_ensemble
from dgproto_algo.workflows.loading import load_model

# What must agree for weights to stand for the same thing.
_NETWORK = (
    *("backbone", "pretrained", "weights_part", "image_size", "pixel_range", "freeze_until"),
    *("freeze_bn", "class_token", "map_size", "nonlinear_classifier"),
)
OTHER_HEADS = Caveat("the averaged runs differ in --seed, so their heads did not start alike")


def average_weights(
    members: Sequence[RunFolder],
    output: RunFolder,
    selection: str,
    kind: str,
    device: torch.device,
    data_dir: str | None = None,
    cache_dir: str | None = None,
) -> Record:
    """Average each member's ``selection``, score the result, and write it as a run of its own.

    ``greedy`` goes from the best member on validation to the worst, and keeps each one that does
    not lower the average's validation accuracy.
    """
    summary = ensemble_summary(members, output, selection)
    stored = [read_json(member.summary) for member in members]
    caveats = _check_members(members, stored)
    run = Run.reopen(members[0], stored[0], data_dir, cache_dir)
    first = load_model(members[0].path, selection)
    model = first.algorithm.to(device).to(memory_format=torch.channels_last).train()
    images = Images(run.data, first.mean, first.std, device)
    feed = Feed(images, run.splits, run.hparams, 0, run.crop)
    splits, val = run.splits, run.splits.of_sources("val")

    def weights_of(member: int) -> Weights:
        weights = load_model(members[member].path, selection).algorithm.state_dict()
        if [w.shape for w in weights.values()] != [w.shape for w in model.state_dict().values()]:
            raise UserError(f"{members[member].path} and {members[0].path} differ in their layers")
        return weights

    def load(weights: Weights) -> None:
        model.load_state_dict(weights)
        refresh_batch_norm(model, lambda i: joined(feed.minibatches(i))[0], run.spec.steps or 1)

    def validation_accuracy(weights: Weights) -> float:
        load(weights)
        return mean_accuracy(evaluator.score(model, val), val) or 0.0

    with using_precision(run.hparams["precision"]):
        use_cached_features(run, model, feed)
        evaluator = Evaluator(feed.images, splits)
        order = list(range(len(members)))
        if kind == "greedy":
            order.sort(key=lambda member: -stored[member]["selections"][selection]["val_acc"])
        kept, mean = _mean(order, weights_of, validation_accuracy if kind == "greedy" else None)
        load(mean)
        scores = evaluator.score(model, [*val, *splits.of_sources("id"), *splits.of_held_out("in")])
    check_finite({"the average's test loss": sum(score.loss for score in scores.values())})

    name = stored[0]["args"]["algorithm"]
    title = ("DiWA" if kind == "uniform" else "DiWA-greedy") + f"({name})" * (name != "ERM")
    outputs = {part: (s.logits.numpy(), s.labels.numpy()) for part, s in scores.items()}
    summary |= {key: stored[0][key] for key in ("input", "training_images") if key in stored[0]}
    summary |= {
        "args": summary["args"] | {"algorithm": title},
        "caveats": summary["caveats"] + as_records(caveats),
        "averaged": [summary["members"][member]["run"] for member in kept],
        "summed_logits": summary["selections"],
        "selections": {selection: figures_of(outputs, run.data.domains, run.data.classes)},
    }
    logits = {f"labels/{env}/{part}": s.labels for (env, part), s in scores.items()}
    logits |= {f"{selection}/{env}/{part}": s.logits for (env, part), s in scores.items()}

    def save() -> None:
        save_tensors(output, output.weights(selection), model.state_dict())
        save_tensors(output, output.logits, logits)

    write_ensemble(output, summary, save)
    return summary


def _mean(
    order: list[int],
    weights_of: Callable[[int], Weights],
    accuracy: Callable[[Weights], float] | None,
) -> tuple[list[int], Weights]:
    """Return the members kept, and their mean. Counters keep the first one's values."""
    kept, mean = order[:1], weights_of(order[0])
    best = accuracy(mean) if accuracy else 0.0
    for member in order[1:]:
        share, other = 1 / (len(kept) + 1), weights_of(member)
        tried = {
            k: w.lerp(other[k], share) if w.is_floating_point() else w for k, w in mean.items()
        }
        if (figure := accuracy(tried) if accuracy else 0.0) >= best:
            kept, mean, best = [*kept, member], tried, figure
    return kept, mean


def _check_members(members: Sequence[RunFolder], summaries: list[Record]) -> list[Caveat]:
    def network(summary: Record) -> Record:
        facts = {"algorithm": summary["args"]["algorithm"], "weights": summary["weights_digest"]}
        return facts | {key: summary["hparams"].get(key) for key in _NETWORK}

    for member, summary in zip(members, summaries, strict=True):
        if differing := [k for k, v in network(summary).items() if v != network(summaries[0])[k]]:
            raise UserError(
                f"{member.path} and {members[0].path} differ in {some(differing)}; "
                "only the weights of one network can be averaged"
            )
    if len({summary["args"]["seed"] for summary in summaries}) == 1:
        return []
    if not starts_pretrained(summaries[0]["hparams"]):
        raise UserError(
            "these runs began from different random weights, whose mean is meaningless; "
            "give them one --seed, and vary --hparams_seed"
        )
    warn(f"{OTHER_HEADS}; DiWA gives them one --seed, and varies --hparams_seed")
    return [OTHER_HEADS]
