"""Name the rows of a table, and apply ``--rename``, ``--methods`` and ``--dataset``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dgproto_algo.errors import UserError, unknown
from dgproto_algo.hparams.spec import Role
from dgproto_algo.reporting.cells import Row
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.spec.rows import Noise, Pairs, Setting, pairs_text
from dgproto_algo.spec.run import RunSpec

_NOISE_WORDS = {"symm_exc": "symmetric", "symm_inc": "symmetric (inclusive)"}


def method_label(setting: Setting, name: str = "") -> str:
    """Return a method's name with its non-default keys, such as ``GCE + cleaning (gce_q=0.5)``.

    ``name``, if given, takes the place of the algorithm's.
    """
    if not name:
        name = setting.algorithm
        if setting.variant != name:
            name += f" {setting.variant}"
    tuning = tuple(pair for pair in setting.tuning if pair[0] != "clean_labels")
    if tuning != setting.tuning:
        name += " + cleaning"
    tuning += setting.revisions
    return f"{name} ({pairs_text(tuning)})" if tuning else name


def noise_title(noise: Noise, with_validation: bool) -> str:
    """Return a noise setting in a paper's words, such as ``40% symmetric``."""
    if not noise.rate:
        return "Clean"
    kind = noise.kind.replace(noise.type, _NOISE_WORDS.get(noise.type, noise.type), 1)
    title = kind if noise.rates else f"{100 * noise.rate:g}% {kind}"
    return f"{title}, noisy validation" if noise.noisy_val and with_validation else title


def name_rows(rows: list[Row]) -> None:
    """Give each row a ``data_title`` and a ``name`` that tell it from the other rows."""
    groups = group_by(rows, lambda row: (row.setting.dataset, row.setting.data, row.held_out))
    titles = {key: _data_title(members[0]) for key, members in groups.items()}
    for key, members in groups.items():
        _, fingerprint, held_out = key
        namesakes = [groups[other][0] for other in groups if titles[other] == titles[key]]
        parts = [titles[key]]
        if len({row.setting.data for row in namesakes}) > 1:
            parts.append(f"data={fingerprint}")
        if len({row.held_out for row in namesakes}) > 1:
            parts.append(f"{len(held_out[0])} held out")
        for of_selection in group_by(members, lambda row: row.selection).values():
            _name_methods(of_selection, ", ".join(parts))


def _data_title(row: Row) -> str:
    """Return the dataset's name, with the held-out domains unless each is held out in turn."""
    setting, parts = row.setting, [row.setting.dataset]
    if column := dict(setting.shared).get("label_column"):
        parts.append(f"labels {column}")
    if row.is_single_source and row.is_partial:
        parts.append(f"source {' or '.join(map(setting.source, row.held_out))}")
    elif row.is_single_source:
        parts.append("single source")
    elif row.is_partial or len(row.held_out[0]) > 1:
        parts.append(f"{' or '.join(map(setting.target, row.held_out))} held out")
    return ", ".join(parts)


def _name_methods(rows: list[Row], data_title: str) -> None:
    """Name the rows of one dataset and selection, leaving out the keys that all of them share.

    A recipe's keys, revisions and searched ranges are left out too, unless names would then clash.
    """
    settings = list(dict.fromkeys(row.setting for row in rows))
    shared = tuple(pair for pair in settings[0].shared if all(pair in s.shared for s in settings))
    averaging = settings[0].keys_of(Role.AVERAGING) if len(settings) > 1 else ()
    shared += tuple(pair for pair in averaging if all(pair in s.method for s in settings))
    for row in rows:
        own = row.setting.without(shared)
        recipe, pairs = _recipe_title_and_keys(own, row.spec)
        searched = row.spec.declared.get("ranges", {})
        pairs += tuple(pair for pair in (*own.method, *own.shared) if pair[0] in searched)
        row.data_title, row.shared_keys = data_title, shared
        row.abridged_keys = pairs + own.revisions
        row.rank["recipe"] = bool(recipe)
        row.name = _full_name(replace(own.without(pairs), revisions=()), recipe)
    for same in group_by(rows, lambda row: row.name).values():
        cells = {(row.setting.noise, row.metric) for row in same}
        trainings = {r.without_noise.without(r.setting.keys_of(Role.AVERAGING)) for r in same}
        is_ambiguous = len(cells) < len(same) or len(trainings) > 1  # as with two revisions
        if is_ambiguous:
            for row in same:
                row.name, row.abridged_keys = _full_name(row.setting.without(shared)), ()


def _full_name(setting: Setting, recipe: str = "") -> str:
    """Return the method's label, followed by its non-default shared settings."""
    return ", ".join(filter(None, [method_label(setting, recipe), pairs_text(setting.shared)]))


def _recipe_title_and_keys(setting: Setting, spec: RunSpec) -> tuple[str, Pairs]:
    """Return the title of the run's recipe, and the pairs of the setting that it stands for."""
    if spec.recipe is None or _departs_from_recipe(setting, spec):
        return "", ()
    title = f"{spec.recipe} recipe"
    if setting.variant != spec.recipe_settings.get("algorithm", "ERM"):
        title = f"{setting.variant} + {title}"
    asked = vars(spec) | spec.overrides
    kept = {key for key, value in spec.recipe_settings.items() if asked.get(key) == value}
    return title, tuple(pair for pair in (*setting.method, *setting.shared) if pair[0] in kept)


def _departs_from_recipe(setting: Setting, spec: RunSpec) -> bool:
    """Return whether the user changed or tuned a key of the recipe's method, such as cleaning."""
    of_row = spec.declared["defaults"] | dict(setting.method)
    for key, value in spec.recipe_settings.items():
        if key in spec.overrides and spec.role(key) != Role.SHARED:
            actual = of_row if spec.role(key) == Role.CALLBACK else spec.overrides
            if actual.get(key) != value:
                return True
    return False


def matches_name(name: str, wanted: str, with_keys: bool = True) -> bool:
    """Return whether the name that a user ``wanted`` matches a row's ``name``.

    ``ERM`` matches ``ERM``, ``ERM, lr=0.1`` and, ``with_keys``, ``ERM (eoa=true)``.
    """
    endings = (", ", " (") if with_keys else (", ",)
    return name == wanted or name.startswith(tuple(wanted + ending for ending in endings))


def expand_recipe(name: str, rows: list[Row]) -> str:
    """Return ``robust recipe`` for ``robust`` if a row has that name, and otherwise ``name``."""
    longer = f"{name} recipe"
    return longer if any(_begins_with_name(row.name, longer) for row in rows) else name


def rename(rows: list[Row], names: Mapping[str, str]) -> None:
    """Rename the rows' methods, datasets and domains, by a mapping from old names to new ones.

    Two methods may get the same name only if they share no cell.
    """
    known = dict.fromkeys(
        text for r in rows for text in (r.name, r.data_title, *r.headings.values())
    )
    for old in names:
        if not any(_begins_with_name(text, old) for text in known):
            raise unknown("name to rename", old, known)
    longest_first = sorted(names, key=len, reverse=True)

    def renamed(text: str) -> str:
        old = next((old for old in longest_first if _begins_with_name(text, old)), None)
        return text if old is None else names[old] + text.removeprefix(old)

    titles = {row.data_title: renamed(row.data_title) for row in rows}
    merges_datasets = len({*titles.values()}) < len(titles)
    name_in_cell: dict[object, str] = {}
    for row in rows:
        old, row.name, row.data_title = row.name, renamed(row.name), titles[row.data_title]
        headings = {key: names.get(text, text) for key, text in row.headings.items()}
        place = row.name, row.data_title, row.setting.noise, row.selection, row.metric
        merges_domains = len({*headings.values()}) < len(headings)
        if merges_datasets or merges_domains:
            raise UserError("--rename would give two datasets, or two domains, the same name")
        if name_in_cell.setdefault(place, old) != old:
            raise UserError(
                f"--rename would put {name_in_cell[place]!r} and {old!r} in the same cell; "
                "give them different names"
            )
        row.headings = headings


def _begins_with_name(text: str, name: str) -> bool:
    """Say whether a row's label is this method's name, alone or before `` + `` and additions."""
    return matches_name(text, name) or text.startswith(f"{name} + ")


def keep_named(rows: list[Row], kind: str, wanted: Sequence[str]) -> list[Row]:
    """Return the rows whose ``method`` or ``dataset`` is ``wanted``, and rank them in its order."""
    if not wanted:
        return rows
    names = {row: row.name if kind == "method" else row.data_title for row in rows}
    places: dict[str, int] = {}
    for place, each in enumerate(wanted):
        if not (found := [name for name in names.values() if matches_name(name, each)]):
            raise unknown(kind, each, dict.fromkeys(names.values()))
        places |= {name: place for name in found if name not in places or name == each}
    kept = [row for row in rows if names[row] in places]
    for row in kept:
        row.rank[kind] = places[names[row]]
    return kept
