"""The names in `metrics.csv` and the tables beside it: splits, metrics and columns."""

from dataclasses import dataclass

import pandas as pd

SPLITS = ("train", "validation", "test", "external")
UNSEEN = ("test", "external")
COUNTS = ("patients", "samples", "events")
RANKING = ("roc_auc", "pr_auc", "c_index")
OF_RISKS = ("brier", "brier_skill", "calibration_slope", "calibration_intercept", "observed_expected", "net_benefit")
AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv", "accuracy", "f1")
METRICS = (*RANKING, "prevalence", *OF_RISKS, *AT_THRESHOLD)
RECALIBRATED = ("observed_expected", "calibration_intercept", "calibration_slope", "brier")
BEFORE = "_before"  # ends the names of those metrics as they were before a recalibration
DECISIONS = ("flagged", "sensitivity", "specificity", "ppv", "net_benefit")
MOVES = ("events_up", "events_down", "non_events_up", "non_events_down")
RECLASSIFICATION = (*MOVES, "nri_events", "nri_non_events", "net_benefit_difference")
REPEATED = ("roc_auc", "c_index", "pr_auc", "brier", "calibration_slope", "observed_expected")
TREAT_ALL = "treat all"
METRIC_COLUMNS = ["model", "lookback", "horizon", "split", "metric", "value", "low", "high", "note"]
_PLACE, _RESULT = METRIC_COLUMNS[:4], METRIC_COLUMNS[4:]
COLUMNS = {
    "metrics": METRIC_COLUMNS,
    "differences": ["model", "minus", *METRIC_COLUMNS[1:]],
    "subgroups": [*_PLACE, "subgroup", "level", "patients", *_RESULT],
    "thresholds": [*_PLACE, "threshold", *_RESULT, "reference"],
}
SPREAD = ["value", "sd", "min", "max"]
STABILITY_COLUMNS = [*_PLACE, "threshold", "metric", *SPREAD, "repeats", "patients", "note"]
NEAR_PERFECT = 0.98  # a ROC-AUC from which leakage is likelier than skill


@dataclass(frozen=True)
class Assessment:
    """A run's results, as long tables with a row for each estimate. A published one has a column `suppressed`."""

    metrics: pd.DataFrame
    differences: pd.DataFrame
    subgroups: pd.DataFrame
    thresholds: pd.DataFrame

    def with_columns(self, *further: str) -> "Assessment":
        """The tables with just the columns of their files, and any `further` ones."""
        return Assessment(*(table.reindex(columns=[*COLUMNS[name], *further]) for name, table in vars(self).items()))
