"""How accurate a head is in a new domain, although that domain's labels are partly wrong too."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from dgproto_algo.detection.noise_model import NoiseModel, anchor_counts
from dgproto_algo.probe.head import Examples, fit_head
from dgproto_algo.store.metrics import effective_count, interval

UNTESTED = -1
CONTESTED_SHARE = 0.4


def predictions_as_new(
    examples: Examples,
    truth: Tensor,
    is_trained: Tensor,
    cleans: bool,
    advance: Callable[[], object],
) -> Tensor:
    """Predict each image's class ``[N]`` by all of :func:`fit_head`, run without its domain.

    An image of a class that only its own domain has is ``UNTESTED``. That goes by ``truth``, from
    :func:`true_classes`, since a few wrong labels elsewhere teach no class.
    """
    predicted = torch.full_like(examples.labels, UNTESTED)
    likely = torch.where(truth.amax(dim=1) > 0.5, truth.argmax(dim=1), examples.labels)
    for others, test in examples.folds():
        training = examples[others & is_trained]
        if len(training.labels.unique()) > 1:
            test = test & torch.isin(likely, likely[others & is_trained])
            predicted[test] = fit_head(training, cleans).logits(examples.features[test]).argmax(1)
        advance()
    return predicted


def true_classes(examples: Examples) -> Tensor:
    """Return the probabilities ``[N, C]`` of each image's true class. No head has a part in them.

    They come from the detector's scores, which draw on the other images of the domain itself, and
    from a model of the mistakes that is fitted to each domain apart.
    """
    posterior = examples.posterior()
    found = torch.full_like(posterior.logits, 1 / examples.num_classes)  # if nothing can be told
    for domain in examples.domains.unique() if posterior.informative else ():
        own = examples.domains == domain
        logits, labels = posterior.logits[own], examples.labels[own]
        model = NoiseModel(logits, labels, anchor_counts(logits, labels))
        model.fit(dependence=0)
        found[own] = model.posterior()
    return found


def despite_fixes(examples: Examples, unfixed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the labels to estimate from, and their :func:`true_classes`.

    A fix that the detector would suggest may have been accepted unseen, and would then only make
    the detector sure of itself. So it is undone. A fix against the detector is taken to be right.
    """
    truth = true_classes(dataclasses.replace(examples, labels=unfixed))
    is_news = (examples.labels != unfixed) & (examples.labels != truth.argmax(dim=1))
    truth[is_news] = F.one_hot(examples.labels[is_news], examples.num_classes).float()
    return torch.where(is_news, examples.labels, unfixed), truth


def estimate(
    predicted: Tensor,
    labels: Tensor,
    truth: Tensor,
    units: Tensor,
    is_unsettled: Tensor | bool = False,
) -> dict[str, float]:
    """Return a domain's entry of ``generalization``. ``truth`` is from :func:`true_classes`.

    ``is_unsettled`` marks the predictions of classes that may bear the wrong name altogether.
    """
    classes = truth.shape[1]
    right = truth.gather(1, predicted[:, None])[:, 0].double()
    agrees, accuracy = predicted == labels, right.mean().item()
    # A label that is wrong at the rate ρ is worth (1 - ρ C / (C - 1))² right ones.
    rate = 1 - truth.gather(1, labels[:, None]).mean().item()
    count = effective_count(units.numpy()) * max(1 - rate * classes / (classes - 1), 0) ** 2
    # Where most images of a predicted class bear one other label, either may be right.
    cells = predicted * classes + labels
    shares = cells.bincount()[cells] / predicted.bincount()[predicted]
    is_contested = ~agrees & (shares > CONTESTED_SHARE)
    least = right.masked_fill(is_contested | is_unsettled, 0).mean().item()
    most = right.masked_fill(is_contested, 1).mean().item()
    return {
        "images": len(labels),
        "agreement": agrees.double().mean().item(),
        "accuracy": accuracy,
        "low": interval(least, count)[0],
        "high": interval(most, count)[1],
    }
