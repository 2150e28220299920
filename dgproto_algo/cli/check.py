"""Report on a dataset: counts, unreadable files, identical images and its fingerprint."""

import argparse

from dgproto_algo.cli.options import add_cache_arguments, add_source_arguments, source_flags
from dgproto_algo.hparams.spec import integer
from dgproto_algo.machine import cache_home
from dgproto_algo.spec.catalog import DATASETS
from dgproto_algo.spec.flags import SourceFlags
from dgproto_algo.spec.registry import dataset_info
from dgproto_algo.spec.shared import SHARED, shared_defaults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data_dir")
    add("--dataset", help="default: PACS or VLCS if --data_dir holds just that, else Folders")
    add("--trial_seed", type=int, default=0, help="whose splits to look at (default: 0)")
    add("--image_size", type=int, default=224, help="of the cache, which training then reuses")
    add("--max_listed", type=int, default=10, help="groups of identical images of each kind")
    add(
        "--pixel_range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="as the hyper-parameter",
    )
    add_cache_arguments(parser)
    add_source_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Return 1 if training would refuse the data, for its unreadable files."""
    from dgproto_algo.data.inspection import count_table, duplicate_report, split_counts
    from dgproto_algo.data.load import list_faults, load_dataset
    from dgproto_algo.data.sources.layout import guess_dataset
    from dgproto_algo.data.splits import make_splits

    dataset = args.dataset or ("Manifest" if args.manifest else guess_dataset(args.data_dir))
    dataset_info(dataset)
    size = SHARED["image_size"].rule.check("--image_size", args.image_size)
    integer(0).check("--max_listed", args.max_listed)
    cache = None if args.no_cache else cache_home(args.cache_dir)
    flags = SourceFlags(**source_flags(args))
    pixel_range = SHARED["pixel_range"].rule.check("--pixel_range", args.pixel_range)
    data = load_dataset(
        dataset,
        args.data_dir,
        image_size=size,
        trial_seed=args.trial_seed,
        cache=cache,
        skip_unreadable=True,
        quiet=True,
        flags=flags,
        pixel_range=pixel_range,
    )
    splits = make_splits(data, [], args.trial_seed, shared_defaults(dataset))
    print(f"{dataset}: {data.kept.sum():,} images\n{count_table(data)}\n")
    print(split_counts(data, splits))
    print(f"Unreadable files: {len(data.skipped)}{list_faults(data.skipped)}")
    print(duplicate_report(data, splits, args.max_listed))
    if DATASETS[dataset].sizes or data.differences:
        print(f"Differences from the official {dataset}: {'; '.join(data.differences) or 'none'}")
    print(f"Fingerprint: {data.fingerprint}")
    return int(bool(data.skipped))
