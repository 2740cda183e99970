"""Metrics as a reader sees them."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from omop_prognosis.disclosure.counts import HIDDEN
from omop_prognosis.metric_names import BEFORE, COUNTS, MOVES

METRIC_NAMES = {
    "patients": "Patients analysed",
    "samples": "Samples analysed",
    "events": "Patients with the event",
    "prevalence": "Observed risk",
    "roc_auc": "ROC-AUC",
    "pr_auc": "PR-AUC",
    "c_index": "C-index",
    "brier": "Brier score",
    "brier_skill": "Brier skill",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "observed_expected": "Observed / expected",
    "net_benefit": "Net benefit",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "accuracy": "Accuracy",
    "f1": "F1",
    "brier_none": "Brier, uncalibrated",
    "brier_sigmoid": "Brier, sigmoid",
    "brier_isotonic": "Brier, isotonic",
    "flagged": "Flagged",
    "events_up": "Events newly flagged",
    "events_down": "Events no longer flagged",
    "non_events_up": "Non-events newly flagged",
    "non_events_down": "Non-events no longer flagged",
    "nri_events": "NRI, events",
    "nri_non_events": "NRI, non-events",
    "net_benefit_difference": "Gain in net benefit",
    "risk_change": "Mean change in risk",
    "risk_change_p95": "95th centile of the change",
    "flag_change": "Decision differs",
}
_DECIMALS = dict.fromkeys(("calibration_slope", "calibration_intercept", "observed_expected"), 2)  # otherwise 3
_DECIMALS |= dict.fromkeys(("brier", "brier_skill", "brier_none", "brier_sigmoid", "brier_isotonic", "net_benefit"), 4)
_DECIMALS["net_benefit_difference"] = 4
_SHARES = (*MOVES, "flagged", "sensitivity", "specificity", "ppv", "nri_events", "nri_non_events")


def estimate(rows: pd.DataFrame | Mapping[str, Any], in_percent: bool = False) -> str:
    """A row of results, or a table's first, as `0.871 (0.852 to 0.889)`. Shares may be given `in_percent`."""
    if not len(rows):
        return "n/a"
    row = rows.iloc[0] if isinstance(rows, pd.DataFrame) else rows
    if pd.isna(row["value"]):
        return HIDDEN if row.get("suppressed") else "n/a"
    if row["metric"] in COUNTS:
        return f"{row['value']:,.0f}"
    scale, digits, sign = 1, _DECIMALS.get(row["metric"].removesuffix(BEFORE), 3), ""
    if in_percent and row["metric"] in _SHARES:
        scale, digits, sign = 100, 1, "%"
    if "minus" in row and any(0 < abs(row[part]) < 0.0005 for part in ("low", "high")):
        digits = 4  # or it would not show which side of zero a difference is on
    value, *limits = (f"{scale * row[part]:z.{digits}f}" for part in ("value", "low", "high") if pd.notna(row[part]))
    return f"{value}{sign} ({limits[0]} to {limits[1]})" if len(limits) == 2 else value + sign
