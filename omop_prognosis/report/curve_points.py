"""The points that the report's curves are drawn through. Inside `nothing_hidden` they are exact."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from omop_prognosis.contract.labels import Labels
from omop_prognosis.disclosure.counts import is_hiding, min_cell_count
from omop_prognosis.disclosure.curves import clear_of, group_ends, rounded_share
from omop_prognosis.disclosure.quantiles import Histogram, significant
from omop_prognosis.evaluation.estimators import aalen_johansen
from omop_prognosis.evaluation.kernels import net_benefit_of_shares
from omop_prognosis.evaluation.smooth_calibration import SmoothCalibration


def risk_groups(
    risk: np.ndarray,
    labels: Labels,
    people: np.ndarray,
    horizon: float,
    steps: int | None,
    published: Sequence[np.ndarray] = (),
) -> pd.DataFrame:
    """Groups of patients from the highest risk down, with what each curve plots for them.

    With no `steps`, each distinct risk is a group. `published` holds the samples flagged at each threshold that a
    table has a result for.
    """
    rows = np.flatnonzero(~np.isnan(risk))
    weight = labels.take(rows).ipcw_weights(horizon)
    order = np.argsort(-risk[rows[weight > 0]])
    rows, weight = rows[weight > 0][order], weight[weight > 0][order]
    risk, case, people = risk[rows], labels.case(horizon)[rows], people[rows]
    if case.all() or not case.any():
        return pd.DataFrame()
    if steps is None:
        ends = [*(np.flatnonzero(np.diff(risk)) + 1), len(risk)]
    elif not (ends := group_ends(-risk, people, [case, ~case], steps)):
        return pd.DataFrame()
    else:
        ends = clear_of(ends, [flagged[rows] for flagged in published], [case, ~case])
    starts = [0, *ends[:-1]]
    cases, total, expected, squares = (
        np.add.reduceat(x, starts) for x in (weight * case, weight, weight * risk, weight**2)
    )
    true, false = np.cumsum(cases), np.cumsum(total - cases)
    threshold = risk[np.array(ends) - 1]
    threshold, observed = significant(threshold, 2) if is_hiding() else threshold, cases / total
    return pd.DataFrame(
        {
            "sensitivity": true / true[-1],
            "false_positive_rate": false / false[-1],
            "precision": true / (true + false),
            "predicted": expected / total,
            "observed": observed,
            "margin": 1.96 * np.sqrt(observed * (1 - observed) * squares) / total,
            "threshold": threshold,
            "net_benefit": net_benefit_of_shares(true, false, threshold) / total.sum(),
        }
    )


def incidence(labels: Labels, of: np.ndarray, people: np.ndarray, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """Days, and the cumulative incidence of the endings where `of`. For publishing, both are coarse."""
    grid, rows = np.linspace(0, horizon, 57), np.flatnonzero(of & (labels.days <= horizon))
    if not is_hiding():
        times = np.unique([*labels.days[rows], min(horizon, labels.days.max())])
        return np.append(0, times), np.append(0, aalen_johansen(labels, of, times))
    rows = rows[np.argsort(labels.days[rows], kind="stable")]
    ending = np.searchsorted(grid, labels.days[rows])
    ends = group_ends(ending, people[rows], [np.ones(len(rows), bool)], steps=50)
    times = grid[ending[np.array(ends, int) - 1]]
    return np.append(0, times), np.append(0, rounded_share(aalen_johansen(labels, of, times), len(labels)))


@dataclass(frozen=True, eq=False)
class CalibrationCurve:
    """A smooth calibration curve, over the risks that enough patients were given. Both reports draw the same one."""

    predicted: np.ndarray
    observed: np.ndarray  # a row for the estimate, and one for each limit
    marks: np.ndarray  # the 50th, 90th and 99th centiles of the predicted risks

    @classmethod
    def fit(cls, risk: np.ndarray, labels: Labels, people: np.ndarray, horizon: float) -> "CalibrationCurve | None":
        """Of the samples that have a `risk`, if they are enough."""
        scored = ~np.isnan(risk)
        risk, people = risk[scored], people[scored]
        if not (smooth := SmoothCalibration.fit(risk, labels.take(scored), people, horizon)):
            return None
        # The ends have enough people beyond them, however many samples each has.
        by_person, edge = pd.Series(risk).groupby(people), min_cell_count()
        low, high = by_person.min().nsmallest(edge).iloc[-1], by_person.max().nlargest(edge).iloc[-1]
        low, high = significant(np.array([low, high]), 2)
        if not 0 <= low < high:
            return None
        marks = Histogram.from_values(risk).shareable_quantiles(np.array([0.5, 0.9, 0.99]))
        predicted = low + (high - low) * np.linspace(0, 1, 60) ** 2  # closer together where most patients are
        return cls(predicted, smooth.observed(predicted), significant(marks[(low <= marks) & (marks <= high)], 2))
