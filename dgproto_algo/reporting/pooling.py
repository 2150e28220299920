"""Pool the selected results of all trials and held-out domains into rows, with their caveats."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from dgproto_algo.caveats import caveat_sentences
from dgproto_algo.reporting.cells import Cell, Row, average_of, is_single_source
from dgproto_algo.reporting.grouping import group_by
from dgproto_algo.reporting.selection import OPTIMISER_KEYS, Pick
from dgproto_algo.spec.rows import Setting, pairs_text
from dgproto_algo.spec.shared import shared_defaults

# What a run knows beyond its own labels and backbone, by the key that brings it.
_OUTSIDE_KNOWLEDGE = {
    "clean_backbone": "labels judged by another, frozen backbone",
    "use_names": "class names as evidence",
}


def build_rows(picks: list[Pick], metrics: Sequence[str]) -> list[Row]:
    """Return a row for each setting, selection and metric among the picks."""
    rows = []
    # A row is expected to have every trial and held-out domain of any run that it compares with.
    # So all averages that are ever subtracted from one another are over the same domains.
    for comparable in group_by(
        picks, lambda pick: _data_and_shared_settings(pick.setting)
    ).values():
        trials = sorted({pick.trial for pick in comparable})
        columns = sorted({pick.held_out for pick in comparable})
        for own in group_by(comparable, lambda pick: (pick.setting, pick.selection)).values():
            for metric in dict.fromkeys(metrics):
                if own[0].selection == "oracle" and metric.startswith("val"):
                    continue  # it is on the held-out domain
                if with_metric := [pick for pick in own if _has_metric(pick, metric)]:
                    rows.append(_row(with_metric, metric, trials, columns))
    return rows


def _data_and_shared_settings(setting: Setting) -> tuple[object, ...]:
    """Return what settings must have in common for their rows to be compared."""
    return setting.dataset, setting.domains, setting.data, setting.shared


def _has_metric(pick: Pick, metric: str) -> bool:
    """Say whether a selected run has an accuracy of this metric, overall or for a part."""
    return any(key.partition("/")[0] == metric for key in pick.result.accuracies)


def _row(picks: list[Pick], metric: str, trials: list[int], columns: list[tuple[int, ...]]) -> Row:
    """Return the row of these picks, with a cell for each held-out domain of ``columns``."""
    setting = picks[0].setting
    results = {(pick.trial, pick.held_out): pick.result for pick in picks}
    if is_single_source(setting, columns[0]):  # put them in the order of their sources
        columns = columns[::-1]
    by_domain = {}
    for held_out in columns:
        name = setting.target(held_out)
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
        by_domain = _cells_by_class(picks, metric, average)
        average = replace(average_of(list(by_domain.values())), missing=average.missing)
    specs = [run.spec for pick in picks for run in pick.result.runs]
    row = Row(
        setting=setting,
        selection=picks[0].selection,
        metric=metric,
        by_domain=by_domain,
        average=average,
        caveats=_row_caveats(picks),
        held_out=tuple(columns),
        spec=max(specs, key=lambda spec: spec.recipe or ""),
        picks=picks,
        outside_knowledge=[
            text
            for key, text in _OUTSIDE_KNOWLEDGE.items()
            if any(s.hparams.get(key) for s in specs)
        ],
        headings={name: name for name in by_domain},
    )
    if row.is_single_source and not metric.endswith("by_class"):
        row.headings = {setting.target(held_out): setting.source(held_out) for held_out in columns}
    return row


def _cells_by_class(picks: list[Pick], metric: str, average: Cell) -> dict[str, Cell]:
    """Return a cell for each class: its mean over domains, in the trials that ``average`` has."""
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for pick in picks:
        for key, value in pick.result.accuracies.items():
            if key.startswith(f"{metric}/"):
                found[key.partition("/")[2]][pick.trial].append(100 * value)
    return {
        name: Cell(
            {t: fmean(v) for t, v in trials.items() if t in average.trials}, average.runs, []
        )
        for name, trials in sorted(found.items())
    }


def _row_caveats(picks: list[Pick]) -> list[str]:
    """Return the caveats of the picks' runs, and any on how their hyper-parameters were chosen."""
    setting, selection = picks[0].setting, picks[0].selection
    counts = [len(pick.candidates) for pick in picks]
    runs = list(dict.fromkeys(run for pick in picks for run in pick.result.runs))
    caveats = caveat_sentences(
        [[c for c in run.caveats if c.selection in (None, selection)] for run in runs]
    )
    if any(pick.ignores_noisy_val for pick in picks):
        caveats.append("the runs have noisy_val, but this selection validates on clean labels")
    number = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else max(counts)
    if any(result.runs[0].tuned for pick in picks for result in pick.candidates):
        settings = f"{number} tuned settings" if max(counts) > 1 else "1 tuned setting"
        caveats.append(f"each result is the best on validation among {settings}")
    elif max(counts) > 1:
        caveats.append(f"each result is selected from {number} hyper-parameter draws")
    elif any(run.spec.hparams_seed or "ranges" in run.spec.declared for run in runs):
        caveats.append("the hyper-parameters are random draws, not the defaults")
    else:  # DomainBed's defaults are not the paper's
        expected = shared_defaults(setting.dataset, setting.protocol) | dict(setting.shared)
        used = [(key, runs[0].spec.hparams.get(key)) for key in OPTIMISER_KEYS]
        if other := tuple((k, value) for k, value in used if value not in (None, expected[k])):
            caveats.append(f"its defaults differ from the paper's in {pairs_text(other)}")
    return caveats
