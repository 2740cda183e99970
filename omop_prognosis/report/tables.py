"""The report's tables, as text."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from omop_prognosis.evaluation.assess import AT_THRESHOLD, Scores
from omop_prognosis.privacy import HIDDEN, SMALLEST_COUNT
from omop_prognosis.report.findings import Findings, where
from omop_prognosis.report.people import table_one
from omop_prognosis.report.words import METRIC_NAMES, days, estimate

DISCRIMINATION = ("patients", "events", "prevalence", "roc_auc", "pr_auc")
CALIBRATION = ("brier", "brier_skill", "calibration_slope", "calibration_intercept", "observed_expected")
CALIBRATION_METHODS = ("brier_none", "brier_sigmoid", "brier_isotonic")
CLASSIFICATION = (*AT_THRESHOLD, "net_benefit")
_PAPER_NAMES = {
    "roc_auc": "ROC-AUC",
    "pr_auc": "PR-AUC",
    "accuracy": "Accuracy",
    "specificity": "Specificity",
    "ppv": "Precision",
    "sensitivity": "Recall",
    "f1": "F1",
}


def _cells(rows: pd.DataFrame, metrics: Sequence[str]) -> dict[str, str]:
    return {METRIC_NAMES[metric]: estimate(where(rows, metric=metric)) for metric in metrics}


def _of(table: pd.DataFrame, scores: Scores, split: str, horizon: float) -> pd.DataFrame:
    return where(table, split=split, horizon=horizon, model=scores.model, lookback=scores.lookback)


def by_model(findings: Findings, split: str, metrics: Sequence[str], horizons: Sequence[float]) -> pd.DataFrame:
    return pd.DataFrame(
        ({"Days": f"{horizon:g}"} if len(horizons) > 1 else {})
        | {"Model": findings.title(scores)}
        | _cells(_of(findings.public.metrics, scores, split, horizon), metrics)
        for horizon in horizons
        for scores in findings.scores
    )


def thresholds(findings: Findings) -> list[str]:
    """Of the saved models, at the headline horizon."""
    found = [bundle.manifest.thresholds[-1] for bundle in findings.bundles]
    return [
        "n/a" if value is None else f"{value:.1%}" if scores.is_probability[-1] else f"score {value:.2g}"
        for value, scores in zip(found, findings.scores, strict=True)
    ]


def differences(findings: Findings, split: str) -> pd.DataFrame:
    leader = findings.leading
    return pd.DataFrame(
        {f"{findings.title(leader)} minus": other.model}
        | {
            METRIC_NAMES[name]: estimate(findings.difference(leader, other, split, name))
            for name in ("roc_auc", "pr_auc", "brier")
        }
        for other in findings.scores
        if other is not leader and other.lookback == leader.lookback
    )


def subgroups(findings: Findings, split: str) -> pd.DataFrame:
    rows = _of(findings.public.subgroups, findings.leading, split, findings.horizon)
    return pd.DataFrame(
        {"Subgroup": name, "Level": level, "Patients": found["patients"].iloc[0]}
        | _cells(found, ("roc_auc", "observed_expected", "calibration_slope"))
        for (name, level), found in rows.groupby(["subgroup", "level"], sort=False)
    )


def characteristics(findings: Findings, by_outcome: bool = False) -> pd.DataFrame:
    labels = findings.labels
    columns = labels["split"].replace({"train": "development", "validation": "development"})
    if findings.study.design.split.folds and findings.coverage is None:
        columns = columns.replace({"test": "development"})
    if by_outcome:
        outcomes, horizon = findings.outcomes, findings.horizon
        fate = np.select([outcomes.case(horizon), outcomes.known(horizon)], ["event", "no event"], "censored")
        columns = fate + f" by day {horizon:g}, " + columns
    return table_one(labels, findings.subgroups, columns, findings.features if by_outcome else None)


def _averages(findings: Findings, by: str, title: str) -> pd.DataFrame:
    """A mean of several tasks' rates gives no count back. A single task's stands as it is published."""
    exact = findings.exact_metrics.assign(published=findings.public.metrics["value"])
    rows = []
    for (value, model), tasks in where(exact, split=findings.splits[0]).groupby([by, "model"]):
        row = {title: f"{value:g}", "Model": model}
        for metric, name in _PAPER_NAMES.items():
            found = where(tasks, metric=metric).dropna(subset="value")
            enough = found[found[["events", "non_events"]].min(axis=1) >= SMALLEST_COUNT]
            mean = enough["value" if enough["value"].nunique() > 1 else "published"].mean()
            row[name] = f"{mean:.4f}" if pd.notna(mean) else HIDDEN if len(found) else "n/a"
            if metric == "roc_auc":
                averaged = f"{len(enough)} of {len(where(tasks, metric=metric))}"
        rows.append(row | {"Tasks averaged": averaged})
    return pd.DataFrame(rows)


def _by_split(findings: Findings) -> pd.DataFrame:
    return pd.DataFrame(
        {"Days": f"{horizon:g}", "Model": findings.title(scores)}
        | {
            f"{METRIC_NAMES[metric]}, {findings.split_title(split)}": estimate(
                findings.metric(scores, split, metric, horizon)
            )
            for split in findings.splits
            for metric in ("roc_auc", "pr_auc")
        }
        for horizon in findings.study.design.horizons
        for scores in findings.scores
    )


def requested(findings: Findings) -> Iterator[tuple[str, pd.DataFrame]]:
    """The tables that the study's `tables` key names, with their captions."""
    makers = {
        "by-horizon": (
            "Performance by follow-up period, averaged over look-backs",
            lambda: _averages(findings, "horizon", "Follow-up (days)"),
        ),
        "by-lookback": (
            "Performance by assessment period, averaged over horizons",
            lambda: _averages(findings, "lookback", "Assessment (days)"),
        ),
        "by-outcome": (
            f"Patients by outcome at {days(findings.horizon)}",
            lambda: characteristics(findings, by_outcome=True),
        ),
        "by-split": ("Performance in internal and external validation", lambda: _by_split(findings)),
    }
    for name in findings.study.design.tables if findings.splits else ():
        yield makers[name][0], makers[name][1]()
