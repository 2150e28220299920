"""Spot checks: a model's true accuracy from a person's answers about a few of its images."""

import os
from collections.abc import Sequence
from typing import Any

from dgproto_algo.errors import UserError
from dgproto_algo.hparams.spec import integer
from dgproto_algo.store.folder import RunFolder
from dgproto_algo.store.record import RunRecord
from dgproto_algo.workflows.spotcheck.answers import report_answers
from dgproto_algo.workflows.spotcheck.population import new_population, own_population
from dgproto_algo.workflows.spotcheck.sample import draw_sample
from dgproto_algo.workflows.train import fixes_as_file

USUAL_IMAGES, MOST_IMAGES = 60, 2000
Location = str | os.PathLike[str]


def spotcheck(
    run: Location,
    new_images: Location | Sequence[Location] = (),
    *,
    output_dir: Location,
    images: int | None = None,
    answers: Any = None,
    seed: int | None = None,
    data_dir: Location | None = None,
    **prediction: Any,
) -> dict[str, Any]:
    """Draw a sample of images to check or, given the ``answers``, estimate the accuracy from them.

    Args:
        run: the folder of a finished run.
        new_images: files or folders without labels. By default, a fitted head's own images.
        output_dir: gets ``sample.csv`` and ``spotcheck.html``, and later any ``fixes.csv``.
        images: the size of the sample, 60 by default. A larger one adds to the folder's sample.
        answers: ``sample.csv`` with its labels filled in, the page's export, or a DataFrame.
        seed: of the sample, 0 by default.
        data_dir: where the run's own images lie, if they have moved.
        **prediction: ``selection``, ``device``, ``cache_dir``, ``assume_new`` and ``new_groups``,
            for new images.

    Returns:
        What ``--format json`` prints. For a sample, how many images were ``sampled`` of how many
            ``images``. For answers, also how many were ``checked``, the ``accuracy``, and ``low``
            and ``high`` of its 95% interval, as shares from 0 to 1.

    Raises:
        UserError: the run, the images or the answers cannot be used.
    """
    record, folder = RunRecord.read(RunFolder(run)), RunFolder(output_dir)
    if answers is not None:
        if new_images or images is not None or seed is not None:
            raise UserError("--answers uses the stored sample; drop IMAGES, --images and --seed")
        with fixes_as_file({"fixes": answers}, dataset=None) as given:
            return report_answers(record, folder, given["fixes"])
    count = integer(1, MOST_IMAGES).check("--images", USUAL_IMAGES if images is None else images)
    paths = [new_images] if isinstance(new_images, str | os.PathLike) else new_images
    if paths:
        population = new_population(record, [os.fspath(path) for path in paths], **prediction)
    else:
        population = own_population(record, data_dir)
    return draw_sample(record, population, folder, count, seed)
