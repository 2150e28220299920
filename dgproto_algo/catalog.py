"""The algorithms and datasets by name, with what is known of them before anything is loaded."""

from dataclasses import dataclass

from dgproto_algo.errors import unknown

# Each class's module.
ALGORITHMS = {
    "ERM": "dgproto_algo.baselines.erm",
    "CORAL": "dgproto_algo.baselines.coral",
    "RSC": "dgproto_algo.baselines.rsc",
    "SagNet": "dgproto_algo.baselines.sagnet",
    "Mixup": "dgproto_algo.baselines.mixup",
    "MixStyle": "dgproto_algo.baselines.mixstyle",
    "ARM": "dgproto_algo.baselines.arm",
    "SAM": "dgproto_algo.baselines.sam",
    "CutMix": "dgproto_algo.baselines.cutmix",
    "MIRO": "dgproto_algo.baselines.miro",
    "ProtoCollab": "dgproto_algo.protocollab.algorithm",
}


@dataclass(frozen=True)
class DatasetInfo:
    """A dataset's fixed facts and its training schedule.

    Attributes:
        domains: their names in index order; empty if only the user's folders can tell.
        folder: where its images lie below ``--data_dir``; None if it is generated.
        sizes: the official number of images in each domain, where we know it.
        classes: their names, where a source gives only numbers.
        small: 28 px images, which get a small CNN and DomainBed's small-image defaults.
    """

    domains: tuple[str, ...]
    folder: str | None = None
    num_classes: int | None = None
    sizes: tuple[int, ...] | None = None
    classes: tuple[str, ...] = ()
    small: bool = False
    steps: int = 5001
    checkpoint_freq: int = 100


DATASETS = {
    "PACS": DatasetInfo(
        ("art_painting", "cartoon", "photo", "sketch"),
        "PACS",
        7,
        (2048, 2344, 1670, 3929),
        ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
    ),
    "VLCS": DatasetInfo(
        ("Caltech101", "LabelMe", "SUN09", "VOC2007"),
        "VLCS",
        5,
        (1415, 2656, 3282, 3376),
        checkpoint_freq=50,
    ),
    "OfficeHome": DatasetInfo(("Art", "Clipart", "Product", "Real World"), "office_home", 65),
    "TerraIncognita": DatasetInfo(
        ("location_100", "location_38", "location_43", "location_46"), "terra_incognita", 10
    ),
    "DomainNet": DatasetInfo(
        ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
        "domain_net",
        345,
        checkpoint_freq=500,
    ),
    "SVIRO": DatasetInfo(
        ("aclass", "escape", "hilux", "i3", "lexus", "tesla", "tiguan", "tucson", "x5", "zoe"),
        "sviro",
    ),
    "Folders": DatasetInfo((), "."),
    "RotatedDigits": DatasetInfo(
        ("0", "15", "30", "45"), num_classes=10, small=True, steps=401, checkpoint_freq=25
    ),
    "RotatedMNIST": DatasetInfo(("0", "15", "30", "45", "60", "75"), num_classes=10, small=True),
    "ColoredMNIST": DatasetInfo(("+90%", "+80%", "-90%"), num_classes=2, small=True),
    "Debug28": DatasetInfo(("0", "1", "2"), num_classes=2, small=True),
    "Debug224": DatasetInfo(("0", "1", "2"), num_classes=2),
}

SMALL_IMAGES = tuple(name for name, info in DATASETS.items() if info.small)


def dataset_info(name: str) -> DatasetInfo:
    if name not in DATASETS:
        raise unknown("dataset", name, DATASETS)
    return DATASETS[name]


def check_algorithm(name: str) -> None:
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)


def differences_from_official(
    dataset: str, domains: list[str], num_classes: int, sizes: list[int]
) -> list[str]:
    """Say how a copy of a benchmark differs from what we know of the official one."""
    info, found = DATASETS[dataset], []
    if info.domains and tuple(domains) != info.domains:
        found.append(f"its domains are {', '.join(domains)}, not {', '.join(info.domains)}")
    if info.num_classes not in (None, num_classes):
        found.append(f"it has {num_classes} classes, not {info.num_classes}")
    official = dict(zip(info.domains, info.sizes or (), strict=False))
    for domain, size in zip(domains, sizes, strict=True):
        if official.get(domain, size) != size:
            found.append(f"{domain} has {size:,} images, not {official[domain]:,}")
    return found
