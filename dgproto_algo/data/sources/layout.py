"""Read a tree of folders as domains and classes, matching names across its spellings."""

import unicodedata
from collections import Counter, defaultdict
from pathlib import Path
from typing import TypeVar

from dgproto_algo.caveats import caveat
from dgproto_algo.data.sources.files import Folder, Scan
from dgproto_algo.data.table import ONE_DOMAIN, ImageTable, split_named
from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.spec.catalog import DATASETS, DatasetInfo
from dgproto_algo.text import name_key, printable

Value = TypeVar("Value")

# Another common copy of VLCS, whose names would sort into other indices.
_DOMAIN_ALIASES = {"caltech": "caltech101", "sun": "sun09", "pascal": "voc2007", "voc": "voc2007"}
_LOOSE = "ignoring images outside a <domain>/<class> folder"


def dataset_root(dataset: str, data_dir: str | None) -> tuple[Path, str]:
    """Return ``data_dir`` and the dataset's folder within it, or say what is missing."""
    folder = DATASETS[dataset].folder or "."
    if data_dir is None:
        raise UserError(f"{dataset} needs --data_dir")
    base = Path(data_dir).expanduser()
    if not base.is_dir():
        raise UserError(f"--data_dir {base} is not a folder")
    if not (base / folder).is_dir():
        hint = f"; pass --data_dir {base.resolve().parent}" if base.resolve().name == folder else ""
        raise UserError(f"{dataset} should be in {base / folder}, which does not exist{hint}")
    return base, "" if folder == "." else folder


def guess_dataset(data_dir: str | None) -> str:
    """Return the benchmark that ``data_dir`` holds, or ``Folders`` if it holds none."""
    base = dataset_root("Folders", data_dir)[0]
    found = [
        n
        for n, info in DATASETS.items()
        if info.domains and info.folder and (base / info.folder).is_dir()
    ]
    if len(found) > 1:
        raise UserError(f"{base} holds {' and '.join(found)}; choose one with --dataset")
    return found[0] if found else "Folders"


def read_layout(dataset: str, data_dir: str | None, given_splits: bool = False) -> ImageTable:
    return layout_below(dataset, *dataset_root(dataset, data_dir), given_splits)


def layout_below(dataset: str, base: Path, folder: str, given_splits: bool = False) -> ImageTable:
    scan = Scan(base, benchmark=dataset != "Folders")
    root = scan.folder(folder)
    if scan.runs:
        warn(f"ignoring the folders of runs: {some(scan.runs)}")
    domains = _domains(root, base / folder, given_splits)
    if scan.benchmark and list(domains) == [ONE_DOMAIN]:
        raise UserError(
            f"{base / folder} has no domain level; arrange it as <domain>/<class>/<image>"
        )
    _check_emptied(scan.empty_folders, domains)
    domains = in_official_order(domains, DATASETS[dataset])
    if scan.other_files:
        warn(f"ignoring files that are not images: {some(scan.other_files)}")
    if scan.empty_folders:
        warn(f"ignoring folders without images: {some(scan.empty_folders)}")

    spelling = _spellings(class_folders := _class_folders(domains))
    classes = sorted(set(spelling.values()))
    if len(classes) < 2:
        raise UserError(f"{base / folder} has only the class {classes[0]}; it takes at least 2")
    _check_level(class_folders, classes)
    rows: list[tuple[str, int, int]] = []
    splits: dict[str, int] = {}
    for env, (domain, folders) in enumerate(domains.items()):
        by_class: dict[str, list[str]] = defaultdict(list)
        for class_folder in folders:
            by_class[spelling[class_folder.name]] += (images := class_folder.all_images())
            if given_splits:
                splits |= dict.fromkeys(images, _split_above(class_folder))
        if missing := [name for name in classes if name not in by_class]:
            caveat(f"domain {domain} has no images of {some(missing)}")
        rows += [(path, env, at) for at, name in enumerate(classes) for path in by_class[name]]
    paths, envs, labels = map(list, zip(*rows, strict=True))
    given = [splits[path] for path in paths] if given_splits else None
    return ImageTable(base, base / folder, list(domains), classes, paths, envs, labels, given)


def _split_above(class_folder: Folder) -> int:
    found = map(split_named, reversed(class_folder.path.split("/")[:-1]))
    if (split := next((split for split in found if split is not None), None)) is None:
        raise UserError(f"--given_splits: {class_folder.path} is in no train, val or test folder")
    return split


def _check_emptied(empty_folders: list[str], domains: dict[str, list[Folder]]) -> None:
    """Passing over a domain without images would shift the numbers of the others."""
    shapes = {(folder.path.count("/"), name_key(folder.name)) for folder in _class_folders(domains)}
    for path in empty_folders:
        parent, _, name = path.rpartition("/")
        is_class = (path.count("/"), name_key(name)) in shapes and parent in empty_folders
        if is_class and not _is_split_name(parent.rpartition("/")[2]):
            raise UserError(f"{parent} has class folders but no image; fill it or remove it")


def _domains(root: Folder, location: Path, given: bool) -> dict[str, list[Folder]]:
    """Return each domain's class folders."""
    # A lone folder is a domain if it holds classes, directly or within splits.
    while len(root.folders) == 1 and _depth(root) > (
        3 if _is_split(root.folders[0].folders) else 2
    ):
        root = root.folders[0]  # a wrapper, such as an archive's own folder
        warn(f"taking the folders in {root.path} as the domains")
    if _depth(root) < 1:
        found = "images" if _depth(root) < 0 else "class folders"
        raise UserError(f"{location} has no {found}; arrange it as <domain>/<class>/<image>")
    tops = _merge_splits(root, given)
    if _depth(Folder("", "", folders=tops)) == 1:
        if root.images:
            caveat(f"{_LOOSE}: {some(root.images)}")
        if all(_is_split_name(top.name) for top in tops):
            raise UserError(
                f"{location} has splits without class folders; list the labels in a --manifest"
            )
        return {ONE_DOMAIN: tops}
    # A single folder within a domain, such as images/, is a wrapper unless it is a class elsewhere.
    known = {name_key(c.name) for top in tops if len(top.folders) > 1 for c in top.folders}
    loose = list(root.images)
    domains: dict[str, list[Folder]] = defaultdict(list)
    names = _spellings(tops)
    for top in tops:
        level = top
        while len(level.folders) == 1 and _depth(level) > 1:
            if name_key(level.folders[0].name) in known or level.folders[0].images:
                break
            loose += level.images
            level = level.folders[0]
        loose += level.images
        if level.folders:
            domains[names.get(top.name, _composed(top.name))] += _merge_splits(level, given)
    if loose:
        caveat(f"{_LOOSE}: {some(loose)}")
    return dict(sorted(domains.items()))


def _depth(folder: Folder) -> int:
    """Return how many levels below ``folder`` most of its images lie; -1 if it has none."""
    counts: Counter[int] = Counter()
    level, depth = [folder], 0
    while level:
        counts[depth] = sum(len(member.images) for member in level)
        level, depth = [below for member in level for below in member.folders], depth + 1
    return counts.most_common(1)[0][0] if counts.total() else -1


def _check_level(class_folders: list[Folder], classes: list[str]) -> None:
    """Warn if the folders one level down look at least as much like the classes."""
    below = [frozenset(name_key(f.name) for f in folder.folders) for folder in class_folders]
    shared = frozenset.intersection(*below)
    if len(shared) > 1 and not all(map(_is_split_name, shared)):
        caveat(
            f"the classes are taken to be {some(classes)}, but each holds {some(sorted(shared))}; "
            "if those are the classes, move them up to <domain>/<class>"
        )


def _class_folders(domains: dict[str, list[Folder]]) -> list[Folder]:
    return [folder for folders in domains.values() for folder in folders]


def _is_split_name(name: str) -> bool:
    return split_named(name_key(name).replace("full", "test")) is not None


def _is_split(folders: list[Folder]) -> bool:
    """A split may lack classes, as an unlabelled test folder does, but not all of them."""
    named = all(_is_split_name(folder.name) for folder in folders)
    return named and any(folder.folders for folder in folders)


def _merge_splits(parent: Folder, given: bool) -> list[Folder]:
    """Return the folders in ``parent``, looking through a level of train, val and test."""
    if not _is_split(parent.folders):
        return parent.folders
    splits = parent.folders
    names = {name_key(split.name) for split in splits}
    if {"full", "crossval"} <= names:  # a copy of VLCS, where full repeats these two
        repeats = ("full",) if given else ("train", "crossval")
        splits = [split for split in splits if name_key(split.name) not in repeats]
    elif "full" in names and len(names) > 1:
        raise UserError(
            f"in {parent.path or 'the data'}, full may repeat the other splits; keep only it"
        )
    for split in splits:
        others = {name_key(f.name) for other in splits if other is not split for f in other.folders}
        if (
            len(split.folders) == 1 < len(others)
            and name_key(split.folders[0].name) not in others
            and _depth(split) == 1
        ):
            raise UserError(
                f"{split.folders[0].path} is no class of the other splits; list its labels in a "
                "--manifest, or move it away"
            )
    if not given:
        pooled = f"pooling {some(split.path for split in splits)}; the run makes its own splits"
        caveat(pooled, ", unless you pass --given_splits")
    if loose := [image for split in splits for image in split.images]:
        caveat(f"{_LOOSE}: {some(loose)}")
    return [folder for split in splits for folder in split.folders]


def _composed(name: str) -> str:
    """Return one Unicode form of a name, as text even if the file system's bytes were not."""
    return unicodedata.normalize("NFC", printable(name))


def _spellings(folders: list[Folder]) -> dict[str, str]:
    """Map each name to its commonest spelling. Two spellings in one parent stay two names."""
    siblings = defaultdict(set)
    for folder in folders:
        siblings[folder.path.rpartition("/")[0]].add(_composed(folder.name))
    variants: dict[str, Counter[str]] = defaultdict(Counter)
    distinct = set()
    for names in siblings.values():
        for name in sorted(names):
            variants[name_key(name)][name] += 1
        distinct |= {key for key, n in Counter(map(name_key, names)).items() if n > 1}
    for key, counts in variants.items():
        if len(counts) > 1:
            how = "as different names" if key in distinct else "as one name"
            caveat(f"taking {some(map(repr, counts))} {how}")
    spelling = {}
    for name in {folder.name for folder in folders}:
        key = name_key(_composed(name))
        spelling[name] = _composed(name) if key in distinct else variants[key].most_common(1)[0][0]
    return spelling


def in_official_order(domains: dict[str, Value], info: DatasetInfo) -> dict[str, Value]:
    """Give a benchmark's domains their official names and indices, whatever their spelling."""
    by_key = {_DOMAIN_ALIASES.get(name_key(name), name_key(name)): name for name in domains}
    official = {name: by_key.get(name_key(name)) for name in info.domains}
    if not official or None in official.values():
        return domains
    if others := [name for name in domains if name not in official.values()]:
        warn(f"ignoring folders that are not domains of the benchmark: {some(others)}")
    return {name: domains[str(folder)] for name, folder in official.items()}
