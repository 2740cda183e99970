"""Turns an assessment into tables that may leave the hospital.

A count is hidden if it is small, or would give a small one back by subtraction. So is every metric from which it could
be worked out, and the rest are rounded until they no longer show how many patients they are a fraction of.
"""

import numpy as np
import pandas as pd

from omop_prognosis.disclosure.counts import far_apart, hidden_parts, is_enough, min_cell_count, rounded_count
from omop_prognosis.disclosure.quantiles import significant
from omop_prognosis.disclosure.thresholds import too_close
from omop_prognosis.metric_names import AT_THRESHOLD, COUNTS, METRIC_COLUMNS, RANKING, SPLITS, SPREAD, Assessment

_CELL = METRIC_COLUMNS[:4]
_FROM_THE_TABLE = [*AT_THRESHOLD, "net_benefit"]
# These two list what is safe, so that a new metric is hidden with the counts until someone has thought about it.
_FREE_OF_THE_PATIENTS = [
    *("events", "samples", *RANKING, "calibration_slope", "calibration_intercept", "observed_expected"),
    *("brier", "brier_none", "brier_sigmoid", "brier_isotonic"),
]
_FREE_OF_THE_EVENTS = ["patients", "samples", "roc_auc", "calibration_slope"]  # any other metric tracks their number
_FEW = "hidden: fewer than {} patients with or without the event"
_REVEALING = "hidden: it would reveal a count below {}"


def _small(*counts: pd.Series) -> pd.Series:
    return pd.concat([(count.abs() > 0) & ~is_enough(count.abs()) for count in counts], axis=1).any(axis=1)


def _numbers(table: pd.DataFrame) -> list[str]:
    return [name for name in ("low", "high", *SPREAD) if name in table]


def _hide(table: pd.DataFrame, rows: pd.Series, note: str) -> None:
    rows = rows & table["value"].notna()
    table.loc[rows, _numbers(table)] = np.nan
    _mark(table, rows, note)


def _mark(table: pd.DataFrame, rows: pd.Series, note: str) -> None:
    table.loc[rows, ["note", "suppressed"]] = note.format(min_cell_count()), True


def _rounded(table: pd.DataFrame, most: int = 4) -> pd.DataFrame:
    """ROC-AUC is a whole number over cases times non-cases, so it keeps no more decimals than that has digits.

    The C-index is one over at least as many pairs.
    """
    digits = np.log10((table["events"] * table["non_events"]).fillna(0).clip(lower=100)).astype(int).clip(upper=most)
    scale = 10 ** digits.where(table["metric"].isin(["roc_auc", "c_index"]), most)
    return table.assign(**{name: (table[name] * scale).round() / scale for name in _numbers(table)})


def publishable(assessment: Assessment) -> Assessment:
    """The same tables, with what may not leave the hospital hidden or rounded."""
    assessment = Assessment(*(table.assign(suppressed=False) for table in vars(assessment).values()))
    cells = _hidden_counts(assessment.metrics)
    metrics = _metrics(
        assessment.metrics.merge(cells[[*_CELL, "hide_patients", "hide_samples", "hide_events"]], "left")
    )
    return Assessment(
        metrics,
        _differences(assessment.differences, cells),
        _subgroups(assessment.subgroups, cells),
        _thresholds(assessment.thresholds, cells, metrics),
    ).with_columns("suppressed")


def publishable_stability(table: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    """A metric's spread is hidden with its first repeat's value in the published `metrics`, or if any had few events.

    A movement of risks is hidden if it sets few patients apart, as those beyond a centile or across a threshold.
    """
    table, keys = table.assign(suppressed=False), [*_CELL, "metric"]
    is_hidden = table[keys].merge(metrics[[*keys, "suppressed"]], "left")["suppressed"].eq(True)
    _hide(table, _small(table.events, table.non_events), _FEW)
    _hide(table, is_hidden.set_axis(table.index) | _small(table.fewest), _REVEALING)
    table["repeats"] = table["repeats"].mask(table["suppressed"])  # how many had any event hints at how few there are
    is_centile = table["metric"] == "risk_change_p95"  # an exact one is some patient's own
    table.loc[is_centile, "value"] = significant(table["value"][is_centile].to_numpy(), 2)
    return _rounded(table)


def _hidden_counts(metrics: pd.DataFrame) -> pd.DataFrame:
    """For each model, horizon and split, which counts to hide. The longest horizon and the fullest models win."""
    cells = metrics.drop_duplicates(_CELL).sort_values(["horizon", "samples"], ascending=False, kind="stable")
    hide = pd.DataFrame(False, cells.index, [f"hide_{count}" for count in COUNTS])
    for _, rows in cells.groupby("split"):
        # The splits add up to the end of the flow chart, so a split's own size must be taken as known.
        for count, known in (("patients", rows["all_patients"].iloc[:1]), ("samples", ()), ("events", ())):
            hide.loc[rows.index, f"hide_{count}"] = ~np.array(far_apart([*known, *rows[count]])[len(known) :])
    hide["hide_events"] |= _small(cells["non_events"])
    hide["hide_patients"] |= _small(cells["all_patients"])
    for _, rows in cells.sort_values("split", key=lambda names: names.map(SPLITS.index)).groupby(_CELL[:3]):
        # One hidden part of a known total needs another. The total of events is published only for development.
        for name, parts in (("hide_patients", rows), ("hide_events", rows[rows["split"].isin(SPLITS[:2])])):
            hidden = hide.loc[parts.index, name]
            if hidden.sum() == 1 and not hidden.all():
                hide.loc[hidden.idxmin(), name] = True
    hide["hide_samples"] |= hide["hide_patients"]
    return cells[[*_CELL, *COUNTS, "non_events"]].join(hide)


def _metrics(table: pd.DataFrame) -> pd.DataFrame:
    metric = table["metric"]
    _hide(table, _small(table.events, table.non_events) & ~metric.isin(["patients", "samples"]), _FEW)
    _hide(table, table["hide_events"] & ~metric.isin(_FREE_OF_THE_EVENTS), _REVEALING)
    _hide(table, table["hide_patients"] & ~metric.isin(_FREE_OF_THE_PATIENTS), _REVEALING)
    _hide(table, table["hide_samples"] & (metric == "samples"), _REVEALING)
    _hide(table, table["small_cell"] & metric.isin(_FROM_THE_TABLE), _REVEALING)
    return _rounded(table)


def _of_cell(table: pd.DataFrame, cells: pd.DataFrame, model: str = "model") -> pd.DataFrame:
    """For each row, the cell of the model that it names."""
    return table[[model, *_CELL[1:]]].set_axis(_CELL, axis=1).merge(cells, "left").set_axis(table.index)


def _differences(table: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    if table.empty:
        return table
    table = table.copy()
    _hide(table, _small(table.events, table.non_events), _FEW)
    for cell in (_of_cell(table, cells, model) for model in ("model", "minus")):
        revealing = cell["hide_events"] | _small(cell["events"] - table["events"])
        _hide(table, revealing & ~table["metric"].isin(_FREE_OF_THE_EVENTS), _REVEALING)
    return _rounded(table)


def _thresholds(table: pd.DataFrame, cells: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    """The models of one comparison share their patients, so what one would give back, all would."""
    if table.empty:
        return table
    table, cell = table.copy(), _of_cell(table, cells)
    gaps = [(cell[count] - table[count]).fillna(0) for count in (*COUNTS, "non_events")]
    revealing = cell[["hide_patients", "hide_samples", "hide_events"]].eq(True).any(axis=1) | _small(*gaps)
    _hide(table, _small(table.events, table.non_events), _FEW)
    _hide(table, revealing.groupby([table[key] for key in _CELL[1:]]).transform("any"), _REVEALING)
    at_own_threshold = metrics[(metrics["metric"] == "sensitivity") & metrics["value"].notna()]
    _hide(table, too_close(table, at_own_threshold), _REVEALING)
    return _rounded(table)


def _subgroups(table: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    place = [*_CELL, "subgroup"]
    if table.empty:
        return table
    table, hidden = table.copy(), pd.DataFrame(False, table.index, ["patients", "events", "non_events"])
    for _, rows in table.groupby(place):
        for count, sizes in rows.groupby("level")[hidden.columns].first().items():
            if parts := hidden_parts(sizes.tolist()):
                hidden.loc[rows.index, count] = rows["level"].isin(sizes.index[sorted(parts)])
    revealing = hidden["events"] | hidden["non_events"] | _of_cell(table, cells)["hide_events"]
    _hide(table, _small(table.patients, table.events, table.non_events), _FEW)
    _hide(table, revealing & ~table["metric"].isin(_FREE_OF_THE_EVENTS), _REVEALING)
    # That a handful of people had no events says something about each of them.
    _mark(table, _small(table.patients), _FEW)
    return _rounded(table, 3).assign(patients=list(map(rounded_count, table["patients"], hidden["patients"])))
