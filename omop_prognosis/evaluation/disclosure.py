"""Turns an assessment into tables that may leave the hospital."""

import numpy as np
import pandas as pd

from omop_prognosis.evaluation.assess import AT_THRESHOLD, Assessment
from omop_prognosis.privacy import SMALLEST_COUNT, far_apart, hidden_parts, shown_roughly

METRIC_COLUMNS = ["model", "lookback", "horizon", "split", "metric", "value", "low", "high", "note"]
_RESULT = METRIC_COLUMNS[4:]
_FROM_THE_TABLE = [*AT_THRESHOLD, "net_benefit"]
_FROM_THE_EVENTS = ["events", "prevalence", "brier_skill", *_FROM_THE_TABLE]
_FEW = f"hidden: fewer than {SMALLEST_COUNT} patients with or without the event"
_REVEALING = f"hidden: it would reveal a count below {SMALLEST_COUNT}"


def _small(*counts: pd.Series) -> pd.Series:
    return pd.concat([count.between(1, SMALLEST_COUNT - 1) for count in counts], axis=1).any(axis=1)


def _hide(table: pd.DataFrame, rows: pd.Series, note: str) -> None:
    rows = rows & table["value"].notna()
    table.loc[rows, ["value", "low", "high"]] = np.nan
    table.loc[rows, "note"] = note


def _hidden_among(table: pd.DataFrame, total: list[str], part: str, count: str) -> pd.Series:
    """The rows whose `count` must be hidden, given that its sum over each `total` may be known."""
    hidden = pd.Series(False, table.index)
    for _, rows in table.groupby(total):
        sizes = rows.groupby(part)[count].first()
        hidden[rows.index] = rows[part].isin(sizes.index[sorted(hidden_parts(sizes.tolist()))])
    return hidden


def publishable(assessment: Assessment) -> Assessment:
    return Assessment(
        _metrics(assessment.metrics.copy()),
        _differences(assessment.differences.copy()),
        _subgroups(assessment.subgroups.copy()),
    )


def _metrics(table: pd.DataFrame) -> pd.DataFrame:
    metric = table["metric"]
    across_splits = ["model", "lookback", "horizon"]
    people = _hidden_among(table, across_splits, "split", "patients") | _small(table.all_patients - table.patients)
    events = _hidden_among(table, across_splits, "split", "events") | _hidden_among(
        table, across_splits, "split", "non_events"
    )
    events |= _small(table.all_events - table.events)
    for _, rows in table.groupby(["model", "lookback", "split"]):
        longest_first = rows.groupby("horizon")["events"].first()[::-1]
        events[rows.index] |= ~rows["horizon"].isin(longest_first.index[far_apart(longest_first)])
    _hide(table, _small(table.events, table.non_events) & (metric != "patients"), _FEW)
    _hide(table, people & (metric == "patients"), _REVEALING)
    _hide(table, (people | events) & metric.isin(_FROM_THE_EVENTS), _REVEALING)
    _hide(table, table["small_cell"] & metric.isin(_FROM_THE_TABLE), _REVEALING)
    return table[METRIC_COLUMNS]


def _differences(table: pd.DataFrame) -> pd.DataFrame:
    columns = ["model", "minus", *METRIC_COLUMNS[1:]]
    if not table.empty:
        _hide(table, _small(table.events, table.non_events), _FEW)
    return table.reindex(columns=columns)


def _subgroups(table: pd.DataFrame) -> pd.DataFrame:
    place = [*METRIC_COLUMNS[:4], "subgroup"]
    if not table.empty:
        hidden = _hidden_among(table, place, "level", "patients")
        _hide(table, _small(table.patients, table.events, table.non_events), _FEW)
        # That a handful of people had no events says something about each of them.
        table.loc[_small(table.patients), "note"] = _FEW
        table["patients"] = list(map(shown_roughly, table["patients"], hidden))
    return table.reindex(columns=[*place, "level", "patients", *_RESULT]).round(3)
