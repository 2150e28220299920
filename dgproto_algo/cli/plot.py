"""Draw a figure: t-SNE of features, accuracy against noise, curves, confusion, or attention."""

import argparse
from pathlib import Path
from typing import Any

from dgproto_algo.cli.options import add_flags
from dgproto_algo.errors import UserError, some
from dgproto_algo.store.folder import RunFolder, read_lines

_FORMATS = ("png", "pdf", "svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    figures = {}
    for name, draw in _KINDS.items():
        figures[name] = figure = kinds.add_parser(name, help=draw.__doc__, description=draw.__doc__)
        figure.add_argument("--output", default=f"{name}.png", help=f"a {', '.join(_FORMATS)} file")
        add_flags(figure, "plugin")
    for name in ("tsne", "curves", "confusion"):
        figures[name].add_argument("runs", nargs="+", metavar="RUN_DIR")
    figures["confusion"].add_argument("--split", choices=("ood", "id", "val"), help="default: ood")
    figures["confusion"].add_argument("--selection", help="default: as predict")
    figures["tsne"].add_argument("--data_dir", help="if the data has moved since training")
    figures["attention"].add_argument("run", metavar="RUN_DIR")
    figures["attention"].add_argument("paths", nargs="+", metavar="PATH", help="images or folders")
    for name, most in (("tsne", 2000), ("attention", 12)):
        add_flags(figures[name], "device")
        figures[name].add_argument(
            "--selection", help="iid, last, swad or eoa (default: as predict)"
        )
        figures[name].add_argument("--max_images", type=int, default=most, help=f"default: {most}")
    figures["noise"].add_argument("--input_dir", nargs="+", action="extend", required=True)
    figures["noise"].add_argument("--dataset", help="if there are several")
    figures["noise"].add_argument("--selection", help="default: swad if there is one, else iid")
    figures["noise"].add_argument("--spread", default="domainbed", help="domainbed, sem or std")


def run(args: argparse.Namespace) -> None:
    output = Path(args.output).expanduser()
    if output.suffix.lower()[1:] not in _FORMATS or not output.parent.is_dir():
        raise UserError(f"--output must be a {', '.join(_FORMATS)} file in a folder that exists")
    if getattr(args, "max_images", 1) < 1:
        raise UserError("--max_images must be at least 1")

    from dgproto_algo.reporting import plots

    plots.save(_KINDS[args.kind](args, plots), output)
    print(f"Saved {output}")


def _title(folder: RunFolder, spec: Any) -> str:
    hparams = spec.hparams
    noise = f", {hparams['noise_type']} {hparams['noise_rate']}" if hparams["noise_rate"] else ""
    return f"{spec.algorithm}{noise}\n{folder.path.resolve().name}"


def _model(path: str, args: argparse.Namespace) -> Any:
    from dgproto_algo.training.devices import choose_device
    from dgproto_algo.workflows.loading import load_model

    return load_model(path, args.selection).to(choose_device(args.device))


def _tsne(args: argparse.Namespace, plots: Any) -> Any:
    """Each run's features on its held-out domain, side by side, as in the paper's Figure 3."""
    from sklearn.manifold import TSNE

    from dgproto_algo.store.record import RunRecord
    from dgproto_algo.workflows.probes import held_out_features

    panels, classes = [], []
    for path in args.runs:
        record, model = RunRecord.read(RunFolder(path)), _model(path, args)
        classes.append(model.classes)
        if classes[0] != classes[-1]:
            raise UserError(f"{path} has other classes than {args.runs[0]}")
        features, labels = held_out_features(model, record, args.data_dir, args.max_images)
        if len(labels) < 4:
            raise UserError("t-SNE needs at least 4 images")
        tsne = TSNE(perplexity=min(30, (len(labels) - 1) / 3), init="pca", random_state=0)
        held_out = ", ".join(
            record.summary["domains"][env] for env in record.spec.args["test_envs"]
        )
        title = f"{_title(record.folder, record.spec)}\n{model.selection} model on {held_out}"
        panels.append((title, tsne.fit_transform(features), labels))
    return plots.embedding_figure(panels, classes[0])


def _noise(args: argparse.Namespace, plots: Any) -> Any:
    """ID and OOD accuracy against the noise rate."""
    from dgproto_algo.reporting.report import Report
    from dgproto_algo.reporting.tables import Style, views

    wanted = [args.selection] if args.selection else ["swad", "iid"]
    found = views(Report.of(args.input_dir, wanted, Style(args.spread)).rows)
    noisy = {key: rows for key, rows in found.items() if any(r.setting.noise.rate for r in rows)}
    datasets = sorted({dataset for dataset, _ in noisy if args.dataset in (None, dataset)})
    if len(datasets) > 1:
        raise UserError(f"choose a --dataset from {', '.join(datasets)}")
    for key in ((dataset, selection) for dataset in datasets for selection in wanted):
        if figure := plots.noise_figure(noisy.get(key, []), args.spread):
            return figure
    raise UserError("no trial with label noise has finished on every held-out domain")


def _curves(args: argparse.Namespace, plots: Any) -> Any:
    """Loss terms, validation loss with the SWAD valley, and validation accuracy."""
    from dgproto_algo.store.record import RunRecord, stored_spec

    runs = []
    for folder in map(RunFolder, args.runs):
        curve, _ = read_lines(folder.curve)
        if not curve:
            raise UserError(f"{folder.path} has not reached a checkpoint yet")
        selections = RunRecord.read(folder).selections if folder.done.exists() else {}
        runs.append((_title(folder, stored_spec(folder)), curve, selections))
    return plots.curves_figure(runs)


def _confusion(args: argparse.Namespace, plots: Any) -> Any:
    """The confusion matrix, from stored logits. Several runs' counts are added up."""
    import numpy as np

    from dgproto_algo.store.metrics import FIGURES
    from dgproto_algo.store.record import RunRecord

    records = {path: RunRecord.read(RunFolder(path)) for path in args.runs}
    first = records[args.runs[0]]
    classes, split = (
        first.summary["classes"],
        args.split or ("ood" if first.spec.test_envs else "id"),
    )
    selection = args.selection or first.default_selection
    counts, domains = np.zeros((len(classes), len(classes)), int), []
    for path, record in records.items():
        if record.summary["classes"] != classes:
            raise UserError(f"{path} has other classes than {args.runs[0]}")
        outputs = record.outputs(selection)
        if not (parts := [key for key in outputs if FIGURES[key[1]] == split]):
            raise UserError(f"{path} has no {split} figures of a {selection} model")
        for env, part in sorted(parts):
            logits, labels = outputs[env, part]
            np.add.at(counts, (labels, logits.argmax(axis=1)), 1)
            domains.append(record.summary["domains"][env])
    names = some(dict.fromkeys(record.spec.algorithm for record in records.values()))
    title = (
        f"{names}, {selection} model\n{split.upper()} images of {some(dict.fromkeys(domains), 4)}"
    )
    return plots.confusion_figure(counts, classes, title)


def _attention(args: argparse.Namespace, plots: Any) -> Any:
    """CBAM's spatial gate over images, spread evenly over those given."""
    import numpy as np

    from dgproto_algo.data.sources.files import image_files
    from dgproto_algo.workflows.probes import spatial_attention

    files, model = image_files(args.paths), _model(args.run, args)
    count = min(args.max_images, len(files))
    files = [files[index * len(files) // count] for index in range(count)]
    pixels = []
    for file, (image, fault) in zip(files, model.decode(files), strict=True):
        if fault:
            raise UserError(f"cannot read {file}: {fault}")
        pixels.append(image)
    gates, chances = spatial_attention(model, np.stack(pixels))
    titles = [f"{model.classes[p.argmax()]} ({p.max():.0%})" for p in chances]
    return plots.attention_figure(pixels, gates, titles)


_KINDS = {
    "tsne": _tsne,
    "noise": _noise,
    "curves": _curves,
    "confusion": _confusion,
    "attention": _attention,
}
