"""The points of published curves. Each step holds ten or more patients with the event, so none is a person."""

import numpy as np
import pandas as pd

from omop_prognosis.evaluation.censoring import Labels, aalen_johansen
from omop_prognosis.evaluation.estimators import net_benefit
from omop_prognosis.privacy import SMALLEST_COUNT


def _group_ends(ordered_by: np.ndarray, *kinds: np.ndarray, steps: int, fewest: int = SMALLEST_COUNT) -> list[int]:
    """Cuts sorted rows into groups with enough of each kind, never inside a tie.

    A short last group joins the one before.
    """
    totals = [np.concatenate([[0], np.cumsum(kind)]) for kind in kinds]
    least = [max(fewest, totals[0][-1] / steps), *[fewest] * (len(kinds) - 1)]
    ends = [0]
    while True:
        end = max(np.searchsorted(total, total[ends[-1]] + need) for total, need in zip(totals, least, strict=True))
        if end > len(ordered_by):
            return [*ends[1:-1], len(ordered_by)] if ends[1:] else []
        ends.append(int(np.searchsorted(ordered_by, ordered_by[end - 1], "right")))


def _once_a_person(kind: np.ndarray, people: np.ndarray) -> np.ndarray:
    return kind & ~pd.DataFrame({"kind": kind, "people": people}).duplicated().to_numpy()


def risk_groups(
    risk: np.ndarray, labels: Labels, people: np.ndarray, horizon: float, steps: int, fewest: int
) -> pd.DataFrame:
    """Groups of patients from the highest risk down, with what each curve plots for them."""
    order = np.argsort(-risk)[: np.count_nonzero(~np.isnan(risk))]
    risk, labels, people = risk[order], labels.take(order), people[order]
    case, weight = labels.case(horizon), labels.weights(horizon)
    ends = _group_ends(
        -risk, _once_a_person(case, people), _once_a_person(~case & (weight > 0), people), steps=steps, fewest=fewest
    )
    if not ends:
        return pd.DataFrame()
    starts = [0, *ends[:-1]]
    cases, total, expected, squares = (
        np.add.reduceat(x, starts) for x in (weight * case, weight, weight * risk, weight**2)
    )
    true, false = np.cumsum(cases), np.cumsum(total - cases)
    threshold = np.array([float(f"{value:.2g}") for value in risk[np.array(ends) - 1]])
    observed = cases / total
    return pd.DataFrame(
        {
            "sensitivity": true / true[-1],
            "false_positive_rate": false / false[-1],
            "precision": true / (true + false),
            "predicted": expected / total,
            "observed": observed,
            "margin": 1.96 * np.sqrt(observed * (1 - observed) * squares) / total,
            "threshold": threshold,
            "net_benefit": net_benefit(true, false, threshold) / total.sum(),
        }
    )


def incidence(labels: Labels, of: np.ndarray, people: np.ndarray, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """Days on a regular grid, and the cumulative incidence of the endings where `of`, to the nearest ten samples."""
    grid, rows = np.linspace(0, horizon, 57), np.flatnonzero(of & (labels.days <= horizon))
    rows = rows[np.argsort(labels.days[rows], kind="stable")]
    ending = np.searchsorted(grid, labels.days[rows])
    ends = _group_ends(ending, _once_a_person(np.ones(len(rows), bool), people[rows]), steps=50)
    times, step = grid[ending[np.array(ends, int) - 1]], SMALLEST_COUNT / len(labels)
    return np.append(0, times), np.append(0, np.round(aalen_johansen(labels, of, times) / step) * step)
