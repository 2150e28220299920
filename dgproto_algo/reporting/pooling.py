"""Pool selected results into rows, and give each row the baselines that it compares with."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas

from dgproto_algo.caveats import tally
from dgproto_algo.hparams.spec import Role
from dgproto_algo.reporting.cells import Cell, Row, average_of, target_of
from dgproto_algo.reporting.selection import OPTIMISER_KEYS, grouped
from dgproto_algo.spec.rows import Setting, pairs_text
from dgproto_algo.spec.shared import shared_defaults

# What a run knows beyond its own labels and backbone, by the key that brings it.
_OUTSIDE_KNOWLEDGE = {
    "clean_backbone": "labels judged by another, frozen backbone",
    "use_names": "class names as evidence",
}


def build_rows(picks: pandas.DataFrame, metrics: Sequence[str]) -> list[Row]:
    """Take the frame that :func:`select` returns."""
    # A row is expected to have every trial and held-out domain of any run that it compares with.
    # So all averages that are ever subtracted from one another are over the same domains.
    experiment = picks.setting.map(lambda s: (s.dataset, s.domains, s.data, s.recipe))
    rows = []
    for _, comparable in picks.groupby(experiment, sort=False):
        trials, columns = sorted(set(comparable.trial)), sorted(set(comparable.held_out))
        by_row = grouped(comparable.itertuples(), lambda pick: (pick.setting, pick.selection))
        for (_, selection), chosen in by_row.items():
            for metric in dict.fromkeys(metrics):
                if selection == "oracle" and metric.startswith("val"):
                    continue  # it is on the held-out domain
                if having := [pick for pick in chosen if _has(pick, metric)]:
                    rows.append(_row(having, metric, trials, columns))
    _add_baselines(rows)
    return rows


def _has(pick: Any, metric: str) -> bool:
    return any(key.partition("/")[0] == metric for key in pick.result.accuracies)


def _add_baselines(rows: list[Row]) -> None:
    by_setting = {(row.setting, row.selection, row.metric): row for row in rows}
    # ERM's revision has nothing to do with another algorithm's. The latest is the control.
    erm = {
        (_without_revision(row.setting, "algorithm"), row.selection, row.metric): row
        for row in sorted(rows, key=lambda row: _recency(row.setting))
        if row.setting.algorithm == "ERM"
    }
    of_erm = {key for setting, _, _ in erm for key, _ in setting.method}  # its callbacks'
    for row in rows:
        setting, view = row.setting, (row.selection, row.metric)
        averaged_alike, cleaned_alike = (erm.get((s, *view)) for s in _controls(setting, of_erm))
        plain = replace(_without_revision(setting, "judge"), method=setting.keys_of(Role.AVERAGING))
        found = {
            "vs_erm": averaged_alike or cleaned_alike,
            "vs_plain": by_setting.get((plain, *view)),
            "drop": by_setting.get((row.without_noise, *view)),
        }
        for name, base in found.items():
            # A class that only some rows have is not compared.
            if base and base is not row and base.by_domain.keys() == row.by_domain.keys():
                row.baselines[name] = base


def _controls(setting: Setting, of_erm: set[str]) -> list[Setting]:
    """Return the ERM settings, cleaned alike, to compare with: one that averages alike first."""
    callbacks = setting.keys_of(Role.CALLBACK, Role.AVERAGING)
    alike = [p for p in setting.method if p[0] != "members" and (p in callbacks or p[0] in of_erm)]
    methods = [tuple(alike), setting.keys_of(Role.CALLBACK)]
    setting = _without_revision(setting, "algorithm")
    return [replace(setting, algorithm="ERM", method=method) for method in methods]


def _without_revision(setting: Setting, part: str) -> Setting:
    kept = tuple(pair for pair in setting.revisions if not pair[0].startswith(f"{part} "))
    return replace(setting, revisions=kept)


def _recency(setting: Setting) -> int:
    """Return the algorithm's revision, or 0 if it is mixed."""
    text = dict(setting.revisions).get("algorithm revision", "1")
    return int(text) if text.isdecimal() else 0


def _row(picks: list[Any], metric: str, trials: list[int], columns: list[tuple[int, ...]]) -> Row:
    setting, selection = picks[0].setting, picks[0].selection
    results = {(pick.trial, pick.held_out): pick.result for pick in picks}
    if len(columns[0]) == len(setting.domains) - 1 > 1:  # in the order of their single sources
        columns = columns[::-1]
    by_domain = {}
    for held_out in columns:
        name = target_of(setting, held_out)
        found = {
            trial: results[trial, held_out] for trial in trials if (trial, held_out) in results
        }
        by_domain[name] = Cell(
            {trial: 100 * (r.accuracies.get(metric) or 0) for trial, r in found.items()},
            {trial: [run.path for run in result.runs] for trial, result in found.items()},
            [f"{name} trial {trial}" for trial in trials if trial not in found],
        )
    average = average_of(list(by_domain.values()), min if metric == "ood_worst" else fmean)
    if metric.endswith("by_class"):
        by_domain = _by_class(picks, metric, average)
        average = replace(average_of(list(by_domain.values())), missing=average.missing)
    specs = [run.spec for pick in picks for run in pick.result.runs]
    row = Row(
        *(setting, selection, metric, by_domain, average),
        caveats=_caveats(picks),
        held_out=tuple(columns),
        spec=specs[0],
        edges=[pick.edges for pick in picks],
        outside_knowledge=[
            text
            for key, text in _OUTSIDE_KNOWLEDGE.items()
            if any(s.hparams.get(key) for s in specs)
        ],
        headings={name: name for name in by_domain},
    )
    if row.is_single_source and not metric.endswith("by_class"):
        row.headings = {row.target(held_out): row.source(held_out) for held_out in columns}
    return row


def _by_class(picks: list[Any], metric: str, whole: Cell) -> dict[str, Cell]:
    """Average each class over the held-out domains that have it, in the trials of ``whole``."""
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for pick in picks:
        for key, value in pick.result.accuracies.items():
            if key.startswith(f"{metric}/"):
                found[key.partition("/")[2]][pick.trial].append(100 * value)
    return {
        name: Cell({t: fmean(v) for t, v in trials.items() if t in whole.trials}, whole.runs, [])
        for name, trials in sorted(found.items())
    }


def _caveats(picks: list[Any]) -> list[str]:
    setting, selection = picks[0].setting, picks[0].selection
    counts = [pick.candidates for pick in picks]
    runs = list(dict.fromkeys(run for pick in picks for run in pick.result.runs))
    caveats = tally([[c for c in run.caveats if c.selection in (None, selection)] for run in runs])
    if any(pick.ignores_noisy_val for pick in picks):
        caveats.append("the runs have noisy_val, but this selection validates on clean labels")
    number = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else max(counts)
    if any(pick.is_tuned for pick in picks):
        caveats.append(f"each figure is the best on validation among {number} tuned settings")
    elif max(counts) > 1:
        caveats.append(f"each figure is selected from {number} hyper-parameter draws")
    elif any(run.spec.hparams_seed or "ranges" in run.spec.declared for run in runs):
        caveats.append("the hyper-parameters are random draws, not the defaults")
    else:  # DomainBed's defaults are not the paper's
        expected = shared_defaults(setting.dataset) | dict(setting.recipe)
        used = [(key, runs[0].spec.hparams.get(key)) for key in OPTIMISER_KEYS]
        if other := tuple((k, value) for k, value in used if value not in (None, expected[k])):
            caveats.append(f"its defaults differ from the paper's in {pairs_text(other)}")
    return caveats
