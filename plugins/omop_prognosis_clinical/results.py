"""One number for a lab in each sample of a timeline, such as the last eGFR."""

from typing import Literal

import numpy as np
import pandas as pd

from omop_prognosis import DAY, Timeline
from omop_prognosis_clinical.egfr import EGFR_LABS, EgfrSource, recomputed_egfr

Statistic = Literal["last", "first", "mean", "min", "max"]


def lab_results(timeline: Timeline, name: str, bounds: bool = False) -> pd.DataFrame:
    """sample, time, value, and `fallback`: 1 for a value that counts only on a day with no other.

    A cohort asks which side of a threshold a day is on, so it keeps just the bounds that settle it. Here there is no
    threshold, so a model keeps all `bounds`, at their numbers, or none.
    """
    events = timeline.lab(name)
    rows = pd.DataFrame(
        {"sample": events.sample, "time": events.time, "value": events.value.astype(float), "fallback": 0}
    )
    return rows if bounds else rows[events.bound == 0]


def egfr_results(timeline: Timeline, source: EgfrSource, bounds: bool) -> pd.DataFrame:
    """As `lab_results`: reported eGFRs, and as their fallback those from creatinine."""
    rows = lab_results(timeline, "creatinine", bounds)
    gender = timeline.samples["gender"].to_numpy()[rows["sample"]]
    age = timeline.age(rows["sample"].to_numpy(), rows["time"].to_numpy())
    value, usable = recomputed_egfr(rows["value"], age, gender, np.where)
    by_lab = {"egfr": lab_results(timeline, "egfr", bounds), "creatinine": rows.assign(value=value, fallback=1)[usable]}
    return pd.concat([by_lab[lab] for lab in EGFR_LABS[source]], ignore_index=True)


def over_days(timeline: Timeline, rows: pd.DataFrame, statistic: Statistic = "last") -> np.ndarray:
    """For each sample, a `statistic` of its days. A day's value is the median of its results, as in the cohorts."""
    rows = rows.assign(day=rows["time"] // DAY)
    if statistic == "last":  # which spares the medians of all the other days
        rows = rows[rows["day"] == rows.groupby("sample")["day"].transform("max")]
    rows = rows[rows["fallback"] == rows.groupby(["sample", "day"])["fallback"].transform("min")]
    daily = rows.groupby(["sample", "day"])["value"].median()
    return daily.groupby("sample").agg(statistic).reindex(range(len(timeline))).to_numpy(float)
