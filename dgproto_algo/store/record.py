"""The keys of ``run.json`` and ``summary.json``. An earlier release's files lack the newer ones."""

from collections.abc import Collection
from typing import Any, NotRequired, TypedDict, cast

from dgproto_algo.store.folder import RunFolder, read_json


class Declared(TypedDict):
    """The hyper-parameters as they were declared when the run was made.

    Attributes:
        searched: those that the random search draws.
        own: the algorithm's and the callbacks', which mark a table's row and not its recipe.
        ignored: other algorithms', which a sweep of DomainBed's hands to all.
    """

    defaults: dict[str, Any]
    searched: list[str]
    own: list[str]
    ignored: list[str]


class Settings(TypedDict):
    """``hparams`` is what the run resolved, and ``overrides`` what the user set."""

    args: dict[str, Any]
    hparams: dict[str, Any]
    overrides: dict[str, Any]
    declared: Declared
    fingerprint: str
    weights_digest: str | None
    revisions: dict[str, list[int]]
    plugins: dict[str, str]


class Selection(TypedDict):
    """A model's accuracies from 0 to 1, and its step or the first and last of its average."""

    val_acc: float
    id_acc: float
    ood_acc: float | None
    val_balanced_acc: float
    id_balanced_acc: float
    ood_balanced_acc: float | None
    val_worst_acc: float
    id_worst_acc: float
    ood_worst_acc: float | None
    val_by_class: dict[str, float]
    id_by_class: dict[str, float]
    ood_by_class: dict[str, float]
    val_by_domain: dict[str, float]
    id_by_domain: dict[str, float]
    ood_by_domain: dict[str, float]
    step: NotRequired[int]
    steps: NotRequired[list[int]]


class Summary(Settings):
    """Callbacks may add keys, as cleaning does."""

    selections: dict[str, Selection]
    caveats: list[dict[str, Any]]
    classes: list[str]
    domains: list[str]
    sizes: list[int]
    differences: list[str]
    skipped_files: dict[str, str]
    training_images: int
    changed_labels: int
    real_noise_rate: float
    input: dict[str, Any]
    backbone: str
    steps_taken: int
    stopped_early: bool
    seconds: float
    device: str
    precision: str
    threads: int
    versions: dict[str, str]
    cleaning: NotRequired[dict[str, Any]]


def default_selection(offered: Collection[str]) -> str:
    """Return the averaged model if there is one, and else the selected one."""
    return next(name for name in ("swad", "eoa", "iid", "last", *offered) if name in offered)


def read_summary(folder: RunFolder) -> Summary:
    return cast(Summary, read_json(folder.summary))
