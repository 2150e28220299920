"""Tell which levels of a tree of folders are its domains, classes and splits."""

import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

from dgproto_algo.caveats import caveat
from dgproto_algo.data.sources.files import Folder
from dgproto_algo.data.sources.names import usual_spellings
from dgproto_algo.data.sources.split_names import (
    names_a_test,
    refuse_domains_in_splits,
    split_named,
)
from dgproto_algo.data.table import ONE_DOMAIN
from dgproto_algo.errors import UserError, some, warn
from dgproto_algo.text import name_key, printable, trimmed_name

# Names that are seldom those of classes: a date, or a numbered occasion or place.
_OCCASION = re.compile(
    r"(19|20)\d\d( ?\d\d){0,2}|(shoot|session|batch|day|visit|take|run|scan|series|video|clip"
    r"|burst|roll|part|set|folder|patient|subject|camera|site) ?(\d+|[a-z])"
)
Domains = dict[str, list[Folder]]  # each domain's class folders


def stated_domains(root: Folder, levels: list[str]) -> Domains:
    """Return each domain's class folders, reading the tree by the ``levels`` of ``--layout``."""
    domains: Domains = defaultdict(list)
    places = [(root, ONE_DOMAIN, "", root.split)]
    for level in levels:
        below = [folder for place in places for folder in place[0].folders]
        names = spellings(below) if level == "domain" else {}
        for folder in below if level == "split" else ():
            if split_named(folder.name) is None:
                raise UserError(
                    f"--layout expects a split at {folder.path}; name it train, val or test"
                )
        places = [
            (
                folder,
                names.get(folder.name, domain),
                folder.name if level == "class" else label,
                split_named(folder.name) if level == "split" else split,
            )
            for parent, domain, label, split in places
            for folder in parent.folders
        ]
    if not places:
        raise UserError(f"--layout names {len(levels)} levels of folders, and the data has fewer")
    for folder, domain, label, split in places:
        domains[domain].append(Folder(label, folder.path, folder.all_images(), split=split))
    return domains


def refuse_other_readings(domains: Domains) -> None:
    """Raise a UserError that asks for ``--layout`` if another level may be the classes."""
    folders = class_folders(domains)
    classes = sorted({folder.name for folder in folders})
    levels = [] if list(domains) == [ONE_DOMAIN] else ["domain"]
    subfolders = [{name_key(child.name) for child in folder.folders} for folder in folders]
    below = set.intersection(*subfolders)
    if len(below) > 1 and not all(map(_is_split_name, below)):
        other, reason = [*levels, "any", "class"], f"each holds {some(sorted(below))}"
    elif len(domains) > 1:
        domain_counts = Counter(
            key for members in domains.values() for key in {name_key(f.name) for f in members}
        )
        if all(map(_is_split_name, classes)):
            other, reason = ["class", "split"], "those name splits"
        elif sum(count > 1 for count in domain_counts.values()) < len(domain_counts) / 4:
            other, reason = ["class"], "the domains hardly share any"
        elif all(map(_OCCASION.fullmatch, domain_counts)):
            other, reason = ["class"], "they may be parts of classes"
        else:
            return
    else:
        return
    where = f" in the domains {some(domains)}" if levels else ""
    raise UserError(
        f"the classes{where} seem to be {some(classes)}, but {reason}. Name the levels of folders "
        f"below --data_dir, as in --layout {'/'.join(other)} or "
        f"--layout {'/'.join([*levels, 'class'])}"
    )


def check_emptied(empty_folders: list[str], domains: Domains) -> None:
    """Refuse a domain of empty class folders: skipping it would renumber the others."""
    shapes = {(folder.path.count("/"), name_key(folder.name)) for folder in class_folders(domains)}
    for path in empty_folders:
        parent, _, name = path.rpartition("/")
        is_class = (path.count("/"), name_key(name)) in shapes and parent in empty_folders
        if is_class and not _is_split_name(parent.rpartition("/")[2]):
            raise UserError(f"{parent} has class folders but no image; fill it or remove it")


class Tree:
    """Infers which folders are domains and classes. If strict, it refuses unclear splits."""

    def __init__(self, keeps_splits: bool, is_strict: bool) -> None:
        """Set whether split folders will be kept, not pooled, and unclear ones refused."""
        self.keeps_splits, self.is_strict = keeps_splits, is_strict

    def domains(self, root: Folder, location: Path) -> Domains:
        """Return each domain's class folders, looking through wrapper and split folders."""
        # `location` names `root` in messages. A lone folder is a domain if it holds classes,
        # directly or within splits.
        while len(root.folders) == 1 and _depth(root) > 2 + self._are_splits(root.folders[0]):
            if self.keeps_splits and names_a_test([root.folders[0].name]) and self.is_strict:
                break
            root = root.folders[0]  # a wrapper, such as an archive's own folder
            warn(f"taking the folders in {root.path} as the domains")
        if _depth(root) < 1:
            missing = "images" if _depth(root) < 0 else "class folders"
            raise UserError(f"{location} has no {missing}; arrange it as <domain>/<class>/<image>")
        tops = self._through_splits(root)
        if _depth(Folder("", "", folders=tops)) == 1:
            if are_splits(tops):
                raise UserError(
                    f"{location} has splits without class folders; list the labels in a --manifest"
                )
            return {ONE_DOMAIN: tops}
        # A single folder within a domain, such as images/, is a wrapper unless a class elsewhere.
        known = {name_key(c.name) for top in tops if len(top.folders) > 1 for c in top.folders}
        domains: Domains = defaultdict(list)
        names = spellings(tops)
        for top in tops:
            level = top
            while len(level.folders) == 1 and _depth(level) > 1 and not self._are_splits(level):
                if name_key(level.folders[0].name) in known or level.folders[0].images:
                    break
                level = level.folders[0]
            if level.folders:
                domains[names[top.name]] += self._through_splits(level)
        return dict(sorted(domains.items()))

    def _are_splits(self, parent: Folder) -> bool:
        """Say whether the folders in ``parent`` are splits, of which at least one holds classes."""
        return are_splits(parent.folders) and any(folder.folders for folder in parent.folders)

    def _through_splits(self, parent: Folder) -> list[Folder]:
        """Return the folders in ``parent`` or, if they are splits, the folders within the splits.

        Marks each folder with its split, and raises UserError for an unclear level of splits.
        """
        holders = [folder.name for folder in parent.folders if folder.folders]
        if self.is_strict and names_a_test(holders):
            splits = [_undoubled(folder) for folder in parent.folders]
            splits = [f for f in splits if f.folders or _is_split_name(f.name)]
            if others := [folder.name for folder in splits if not _is_split_name(folder.name)]:
                raise UserError(
                    f"{some(others)} lies beside folders of splits in {parent.path or 'the data'}; "
                    "move it into one of them or, if those are no splits, name the levels of "
                    "folders, as in --layout domain/class"
                )
            advice = "arrange them as <domain>/<split> or, to join them, pass --layout"
            refuse_domains_in_splits([folder.name for folder in splits], advice)
        elif self._are_splits(parent):
            splits = parent.folders
        else:
            return parent.folders
        names = {name_key(split.name) for split in splits}
        if {"full", "crossval"} <= names:  # a copy of VLCS, where full repeats these two
            repeats = ("full",) if self.keeps_splits else ("train", "crossval")
            splits = [split for split in splits if name_key(split.name) not in repeats]
        elif "full" in names and len(names) > 1:
            raise UserError(
                f"in {parent.path or 'the data'}, the folder full may repeat the other splits; "
                "remove either full or the others"
            )
        for split in splits:
            classes = {name_key(f.name) for s in splits if s is not split for f in s.folders}
            is_lone = len(split.folders) == 1 and len(classes) > 1 and _depth(split) == 1
            if is_lone and name_key(split.folders[0].name) not in classes:
                raise UserError(
                    f"{split.folders[0].path} is no class of the other splits; list its labels in "
                    "a --manifest, or move it away"
                )
        return [folder for split in mark_splits(splits) for folder in split.folders]


def mark_splits(splits: list[Folder]) -> list[Folder]:
    """Set ``split`` on these folders and all below, by each top folder's name; return them."""
    for split in splits:
        for folder in split.walk():
            folder.split = split_named(split.name)
    return splits


def marked_names(root: Folder) -> list[str]:
    """Return the names of the folders that were taken as splits."""
    above = [folder for folder in root.walk() if folder.split is None]
    return [f.name for parent in above for f in parent.folders if f.split is not None]


def _undoubled(folder: Folder) -> Folder:
    """Return a folder's only subfolder if both have one name, as in ``train/train``, or itself."""
    inner = folder.folders[0] if len(folder.folders) == 1 else folder
    return inner if inner.name == folder.name else folder


def _depth(folder: Folder) -> int:
    """Return how many levels below ``folder`` most of its images lie; -1 if it has none."""
    counts: Counter[int] = Counter()
    level, depth = [folder], 0
    while level:
        counts[depth] = sum(len(member.images) for member in level)
        level, depth = [below for member in level for below in member.folders], depth + 1
    return counts.most_common(1)[0][0] if counts.total() else -1


def class_folders(domains: Domains) -> list[Folder]:
    """Return the class folders of all domains as one list."""
    return [folder for folders in domains.values() for folder in folders]


def _is_split_name(name: str) -> bool:
    """Say whether a folder is named for a split, or is ``full`` as in VLCS."""
    return name_key(name) == "full" or split_named(name) is not None


def are_splits(folders: list[Folder]) -> bool:
    """Say whether every folder is named for a split."""
    return all(_is_split_name(folder.name) for folder in folders)


def _composed(name: str) -> str:
    """Return a file name in Unicode's NFC form, with any non-UTF-8 bytes escaped."""
    return unicodedata.normalize("NFC", printable(name))


def spellings(folders: list[Folder]) -> dict[str, str]:
    """Map each folder name to its commonest spelling.

    Two spellings in one parent stay apart, as ``Cat`` and ``cat``, unless they are the same when
    trimmed, as ``cat.`` and ``cat``.
    """
    siblings = defaultdict(set)
    for folder in folders:
        siblings[folder.path.rpartition("/")[0]].add(_composed(folder.name))
    counts, distinct = Counter[str](), set()
    for names in siblings.values():
        counts.update(sorted(names))
        keys = Counter(map(name_key, {trimmed_name(name) for name in names}))
        distinct |= {key for key, count in keys.items() if count > 1}
    usual = usual_spellings(
        counts, lambda name: trimmed_name(name) if name_key(name) in distinct else name_key(name)
    )
    for key in sorted(distinct):
        apart = {name for name in usual.values() if name_key(name) == key}
        caveat(f"taking {some(map(repr, sorted(apart)))} as different names")
    return {folder.name: usual[_composed(folder.name)] for folder in folders}
