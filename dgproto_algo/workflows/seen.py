"""Find the images that are not new to a run: copies of its own images, and images of its groups."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dgproto_algo.data.copies import SIDE
from dgproto_algo.data.dataset import Indices
from dgproto_algo.data.decode import FilePixels
from dgproto_algo.data.seen import (
    Stored,
    copies_in_data,
    copies_in_stored,
    group_digests,
    stored_form,
)
from dgproto_algo.data.table import ImageTable
from dgproto_algo.errors import UserError
from dgproto_algo.store import migrate
from dgproto_algo.store.folder import RunFolder
from dgproto_algo.store.record import RunRecord
from dgproto_algo.store.tensors import load_tensors
from dgproto_algo.training.preparation import Run
from dgproto_algo.workflows.predict import TrainedModel

_IS_COPY = "the run trained or selected on it, or on a copy"
_IS_OF_GROUP = "the run has seen its group"


def seen_by(path: str, cache_dir: str | None = None, exact_copies: bool = False) -> Run | Stored:
    """Return what shows the images that a run has seen: its data, or else its stored thumbnails.

    Raises ``UserError`` if the data has changed or moved and no thumbnails were stored. With
    ``exact_copies``, the signatures that version 0.2.0 stored are enough.
    """
    folder = RunFolder(path)
    folder = RunFolder(folder.path.parent) if folder.path.is_file() else folder
    try:
        record = RunRecord.read(folder)
        if record.members:  # they share their data and splits
            folder = record.member_folders()[0]
            record = RunRecord(folder, record.summary | record.summary["members"][0])
        if (run := Run.reopen(record, None, cache_dir)).data.from_files:
            return run
        reason = "its training images were not files"
    except UserError as error:
        reason = str(error).removesuffix("; see --data_dir")  # which here is the new images'
    stored = load_tensors(folder.seen)[0] if folder.seen.exists() else {}
    if "thumbnails" in stored or (stored and exact_copies):
        arrays = {key: tensor.numpy() for key, tensor in stored.items()}
        return migrate.with_known_groups(arrays, folder)
    weaker_check = " `evaluate --exact_copies` leaves out unaltered copies only." if stored else ""
    raise UserError(
        f"cannot check that these images are new to the model: {reason}. If you know that it has "
        f"seen none of them, of their copies or of their groups, pass --assume_new.{weaker_check}"
    )


def check_groups(seen: Run | Stored, table: ImageTable) -> None:
    """Raise ``UserError`` if the table's groups cannot be compared with those that a run has seen.

    Another photo of a patient whom the run has seen is no copy, so only its group can show it.
    """
    if not isinstance(seen, Run) and "group_keys" not in seen:
        raise UserError(
            "this run did not store whether its images had a `group`, such as a patient. Put its "
            "data back where it was, or pass --new_groups if it had none, or none of these images'"
        )
    ungrouped = np.sum(group_digests(table, np.arange(len(table.paths))) == 0)
    if ungrouped and _seen_groups(seen).any():
        raise UserError(
            f"the run's images have a `group`, and {ungrouped:,} of these have none, so they may "
            "be of groups that it trained on. Give `evaluate` a label file with each image's "
            "`group` (--group_column names another heading), or pass --new_groups if the run has "
            "seen none of their groups"
        )


def _seen_groups(seen: Run | Stored) -> Indices:
    """Return the digests of the names of the groups that a run has seen."""
    if isinstance(seen, Run):
        return group_digests(seen.data, seen.seen_images())
    return seen["group_keys"]


def copies_and_reasons(
    images: pd.DataFrame,
    table: ImageTable,
    model: TrainedModel,
    seen: Run | Stored,
    exact_copies: bool,
) -> tuple[Indices, NDArray[Any]]:
    """Return a key that each image shares with its copies, and why the image is not new to a run.

    The reason is empty unless the run has ``seen`` the image, a copy or its group. ``images`` has
    the ``path``, ``digest`` and ``dimensions`` of each image, and its ``row`` in ``table``.
    """
    files = FilePixels(table.base, list(images.path), model.decoding, list(images.digest))
    if isinstance(seen, Run):
        exact_copies = exact_copies or seen.spec.exact_copies
        decoding = dataclasses.replace(model.decoding, side=SIDE, resizing="bilinear")
        thumbnails = dataclasses.replace(files, decoding=decoding)[range(len(images))]
        copies = copies_in_data(seen.data, seen.seen_images(), thumbnails, list(images.dimensions))
    elif "thumbnails" in seen:
        exact_copies = exact_copies or bool(seen["exact_copies"])
        copies = copies_in_stored(seen, stored_form(files, np.arange(len(images))), exact_copies)
    else:
        is_copy = migrate.among_signatures(files, seen["signatures"])
        return images.digest.factorize()[0], np.where(is_copy, _IS_COPY, "")

    seen_count = len(copies) - len(images)
    first_copy = copies[seen_count:, 0 if exact_copies else 1]
    is_copy = first_copy < seen_count
    groups = group_digests(table, images.row.to_numpy())
    seen_groups = np.concatenate([_seen_groups(seen), groups[is_copy]])
    is_of_group = (groups != 0) & np.isin(groups, seen_groups)
    return first_copy, np.select([is_copy, is_of_group], [_IS_COPY, _IS_OF_GROUP], "")
