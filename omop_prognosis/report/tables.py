"""The report's tables, as text."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import pandas as pd

from omop_prognosis.disclosure.counts import HIDDEN
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.metric_names import AT_THRESHOLD, BEFORE, RANKING, RECALIBRATED
from omop_prognosis.report.estimates import METRIC_NAMES, estimate
from omop_prognosis.report.findings import Findings, where
from omop_prognosis.report.people import table_one
from omop_prognosis.wording import format_days

DISCRIMINATION = ("events", "prevalence", *RANKING)
CALIBRATION = ("brier", "brier_skill", "calibration_slope", "calibration_intercept", "observed_expected")
CALIBRATION_METHODS = ("brier_none", "brier_sigmoid", "brier_isotonic")
CLASSIFICATION = AT_THRESHOLD
_LIMITS = ["coefficient", "low", "high"]
_AVERAGED = {
    "roc_auc": "ROC-AUC",
    "pr_auc": "PR-AUC",
    "accuracy": "Accuracy",
    "specificity": "Specificity",
    "ppv": "Precision",
    "sensitivity": "Recall",
    "f1": "F1",
}


def _cells(rows: pd.DataFrame, metrics: Sequence[str]) -> dict[str, str]:
    found = {row["metric"]: row for row in rows.to_dict("records")}
    return {METRIC_NAMES[metric]: estimate(found.get(metric, {})) for metric in metrics}


def _of(table: pd.DataFrame, scores: Scores, split: str, horizon: float) -> pd.DataFrame:
    return where(table, split=split, horizon=horizon, model=scores.model, lookback=scores.lookback)


def by_model(
    findings: Findings, split: str, metrics: Sequence[str], horizons: Sequence[float], sparse: bool = False
) -> pd.DataFrame:
    """A row for each horizon and model, and a column for each metric. If `sparse`, a row with no figure is left out."""
    rows = []
    for horizon, scores in product(horizons, findings.scores):
        cells = _cells(_of(findings.results.metrics, scores, split, horizon), metrics)
        if not sparse or set(cells.values()) != {"n/a"}:
            rows.append(
                ({"Days": f"{horizon:g}"} if len(horizons) > 1 else {}) | {"Model": findings.title(scores)} | cells
            )
    return pd.DataFrame(rows)


def thresholds(findings: Findings) -> list[str]:
    """Of the saved models, at the headline horizon."""
    found = [bundle.manifest.thresholds[-1] for bundle in findings.bundles]
    return [
        "n/a" if value is None else f"{100 * value:.3g}%" if scores.is_probability[-1] else f"score {value:.2g}"
        for value, scores in zip(found, findings.scores, strict=True)
    ]


def recalibration(findings: Findings, split: str) -> pd.DataFrame:
    """Each model's calibration before and after it was refitted, at each horizon at which it now gives risks."""
    return pd.DataFrame(
        {"Days": f"{horizon:g}", "Model": findings.title(scores), "Recalibration": stage}
        | {
            METRIC_NAMES[name]: estimate(findings.metric(scores, split, name + suffix, horizon))
            for name in RECALIBRATED
        }
        for column, horizon in enumerate(findings.study.design.horizons)
        for scores in findings.scores
        if scores.before is not None and scores.is_probability[column]
        for stage, suffix in (("before", BEFORE), ("after", ""))
    )


def coefficients(findings: Findings) -> pd.DataFrame:
    """The terms of each regression: model, term, coefficient, low, high and ratio, as in `Fitted.coefficients`."""
    return pd.DataFrame(
        {"model": findings.title(scores), "term": findings.terms[term["term"]]}
        | {part: float(term[part]) for part in _LIMITS}
        | {"ratio": term["ratio"]}
        for bundle, scores in zip(findings.bundles, findings.scores, strict=True)
        for term in bundle.fitted.coefficients
    )


def ratios(terms: pd.DataFrame) -> pd.DataFrame:
    """One model's `coefficients`, as ratios and on the log scale."""

    def with_limits(numbers: np.ndarray, no_effect: float) -> str:
        """All to the same decimals, which are enough for two figures of the interval's width, or else of the effect."""
        has_limits = not np.isnan(numbers).any()
        scale = min(numbers[2] - numbers[1] if has_limits else abs(numbers[0] - no_effect), 1) or 1
        value, low, high = (f"{number:z.{np.clip(1 - int(np.floor(np.log10(scale))), 2, 8)}f}" for number in numbers)
        return f"{value} ({low} to {high})" if has_limits else value

    logs = terms[_LIMITS].to_numpy()
    with np.errstate(over="ignore"):
        exponentials = [with_limits(row, 1) for row in np.exp(logs)]
    columns = {"term": list(terms["term"]), " or ".join(terms["ratio"].unique()): exponentials}
    return pd.DataFrame(columns | {"coefficient": [with_limits(row, 0) for row in logs]})


def differences(findings: Findings, split: str) -> pd.DataFrame:
    """The leading model minus each other, on the patients that both scored."""
    leader = findings.leading
    return pd.DataFrame(
        {f"{findings.title(leader)} minus": other.model}
        | {
            METRIC_NAMES[name]: estimate(findings.difference(leader, other, split, name))
            for name in (*RANKING, "brier")
        }
        for other in findings.scores
        if other is not leader and other.lookback == leader.lookback
    )


def subgroups(findings: Findings, split: str) -> pd.DataFrame:
    """The leading model's metrics in each subgroup."""
    rows = _of(findings.results.subgroups, findings.leading, split, findings.horizon)
    return pd.DataFrame(
        {"Subgroup": name, "Level": level, "Patients analysed": found["patients"].iloc[0]}
        | _cells(found, ("roc_auc", "observed_expected", "calibration_slope"))
        for (name, level), found in rows.groupby(["subgroup", "level"], sort=False)
    )


def table_one_columns(findings: Findings) -> pd.Series:
    """Each sample's column in Table 1."""
    own = "recalibration" if findings.is_validation else "development"
    names = dict.fromkeys(["train", "validation", *["test"] * findings.is_cross_validated], own)
    return findings.labels["split"].replace(names)


def characteristics(findings: Findings, by_outcome: bool = False) -> pd.DataFrame:
    """Table 1: by split with the clinical values, or also by outcome with the study's covariates."""
    labels, columns = findings.labels, table_one_columns(findings)
    if by_outcome:
        outcomes, horizon = findings.outcomes, findings.horizon
        status = np.select([outcomes.case(horizon), outcomes.known(horizon)], ["event", "no event"], "censored")
        columns = status + f" by day {horizon:g}, " + columns
    return table_one(labels, findings.subgroups, columns, findings.features if by_outcome else findings.baseline)


def averages(metrics: pd.DataFrame, split: str, by: str) -> pd.DataFrame:
    """Means over the tasks that have a ROC-AUC. One with a hidden part is hidden, since it would give that back."""
    rows, title = [], {"horizon": "Follow-up (days)", "lookback": "Assessment (days)"}[by]
    for (value, model), found in where(metrics, split=split).groupby([by, "model"]):
        tasks = found.pivot(index=["horizon", "lookback"], columns="metric", values="value")
        hidden = set(found["metric"][found.get("suppressed", False) & found["value"].isna()])
        averaged, row = tasks["roc_auc"].notna(), {title: f"{value:g}", "Model": model}
        for metric, name in _AVERAGED.items():
            mean, is_hidden = tasks[metric][averaged].mean(skipna=False), metric in hidden
            row[name] = f"{mean:.4f}" if pd.notna(mean) else HIDDEN if is_hidden else "n/a"
        rows.append(row | {"Tasks averaged": f"{averaged.sum()} of {len(tasks)}"})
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
            lambda: averages(findings.results.metrics, findings.splits[0], "horizon"),
        ),
        "by-lookback": (
            "Performance by assessment period, averaged over horizons",
            lambda: averages(findings.results.metrics, findings.splits[0], "lookback"),
        ),
        "by-outcome": (
            f"Patients by outcome at {format_days(findings.horizon)}",
            lambda: characteristics(findings, by_outcome=True),
        ),
        "by-split": ("Performance in internal and external validation", lambda: _by_split(findings)),
    }
    for name in findings.study.design.tables if findings.splits else ():
        yield makers[name][0], makers[name][1]()
