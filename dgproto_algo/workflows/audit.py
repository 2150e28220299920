"""Judge every image of a dataset by a pretrained backbone's features, with no training."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dgproto_algo import __version__
from dgproto_algo.algorithms.base import algorithm_class
from dgproto_algo.backbones import pool, starts_pretrained
from dgproto_algo.caveats import caveat, recorded_caveats, recording_caveats
from dgproto_algo.data.dataset import DomainData, Indices
from dgproto_algo.data.feed import Images
from dgproto_algo.detection import REVISION
from dgproto_algo.errors import UserError, explaining_memory
from dgproto_algo.hparams.spec import Hparams
from dgproto_algo.progress import progress_bar
from dgproto_algo.spec import registry
from dgproto_algo.spec.run import RunSpec
from dgproto_algo.spec.shared import SHARED_GROUPS
from dgproto_algo.store.folder import Record, RunFolder
from dgproto_algo.training.devices import choose_device
from dgproto_algo.training.evaluation import batch_plan
from dgproto_algo.training.features import cached_outputs
from dgproto_algo.training.inputs import load_data
from dgproto_algo.training.precision import resolve_precision, using_precision
from dgproto_algo.training.speed import check_switches
from dgproto_algo.workflows.findings import COLUMNS, Findings
from dgproto_algo.workflows.review import review_page

DEFAULTS: Hparams = {"backbone": "facebook/dinov2-small", "precision": "auto"}
_FIXED: Hparams = {"freeze_until": "all", "map_size": 1, "data_augmentation": False}
KEYS = [hparam.name for hparam in SHARED_GROUPS["Backbone"] if hparam.name not in _FIXED]
LEAST_IMAGES = 2


@explaining_memory()
def run_audit(spec: RunSpec, output_dir: str | None, objects: Any = None) -> pd.DataFrame:
    """Return the table, with the summary as its ``attrs``. Files need an ``output_dir``."""
    with recording_caveats():
        folder = RunFolder(output_dir) if output_dir else None
        if folder and (folder.settings.exists() or folder.done.exists()):
            raise UserError(f"{folder.path} holds a training run; choose another --output_dir")
        data, images, features, facts = features_of(spec, objects)
        with folder.locked() if folder else contextlib.nullcontext():
            print(f"Judging {len(images):,} labels", flush=True)
            findings = Findings.of(data, images, features)
            summary = findings.summary() | facts | {"caveats": recorded_caveats()}
            if folder:
                _write(folder, findings, summary)
    table = findings.table.reset_index(drop=True)
    table.attrs = summary
    return table


def features_of(spec: RunSpec, objects: Any = None) -> tuple[DomainData, Indices, Tensor, Record]:
    """Return the data, the images that no fix drops, their features, and how those were made."""
    if strangers := [name for name in spec.overrides if name not in (*KEYS, *_FIXED)]:
        raise UserError(f"an audit has no use for {strangers[0]}; it takes {', '.join(KEYS)}")
    spec = dataclasses.replace(spec, hparams=DEFAULTS | spec.overrides | _FIXED).checked()
    if registry.dataset_info(str(spec.dataset)).generated:
        raise UserError(f"{spec.dataset} is generated; an audit is for images of your own")
    device = choose_device(spec.device)
    hparams = resolve_precision(spec.resolved_hparams(), device)
    check_switches(spec, device, hparams["precision"])
    if not starts_pretrained(hparams):
        caveat("the backbone is not pretrained, so its features tell little")
    data = load_data(spec, hparams, objects)
    images = np.flatnonzero(data.kept)
    if len(images) < LEAST_IMAGES:
        raise UserError(f"an audit needs at least {LEAST_IMAGES} images")
    with torch.random.fork_rng(devices=[]), using_precision(hparams["precision"]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = algorithm_class("ERM")(data.input_shape, len(data.classes), 1, hparams)
        backbone = model.to(device).eval().featurizer
        print(f"Backbone: {backbone.origin}, on {device} in {hparams['precision']} precision")
        inputs = Images(data, backbone.mean, backbone.std, device)
        inputs = inputs if spec.no_cache else cached_outputs(model, inputs, spec, hparams)
        rows, cached = [], backbone.skips_frozen
        with progress_bar("Computing features", len(images), "image", disable=cached) as bar:
            for batch in batch_plan(model, len(images), device, cached):
                rows.append(pool(backbone(inputs[images[batch]])).cpu())
                bar.update(len(batch))
    features = torch.cat(rows)
    if not features.isfinite().all():
        raise UserError(f"{backbone.origin} gives features that are NaN or infinite")
    facts = {
        "backbone": backbone.origin,
        "hparams": {name: hparams[name] for name in KEYS},
        "fingerprint": data.fingerprint,
        "skipped_files": data.skipped,
        "revisions": {"judge": [REVISION]},
        "versions": {"dgproto": __version__, "torch": str(torch.__version__)},
    }
    return data, images, features, facts


def _write(folder: RunFolder, findings: Findings, summary: Record) -> None:
    rows = (
        (*row[:4], f"{row.score:.6g}", int(row.flagged), f"{row.outlier:.6g}", row.duplicate_of)
        for row in findings.table.itertuples(index=False)
    )
    folder.write_json(folder.path / "audit.json", summary)
    folder.write_csv(folder.path / "issues.csv", COLUMNS, rows)
    folder.write_text(folder.path / "review.html", review_page(findings, summary))
