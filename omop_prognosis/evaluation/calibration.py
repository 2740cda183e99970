"""Maps a model's output to calibrated risks, and chooses its threshold, from held-out development patients."""

from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit

from omop_prognosis.evaluation.bootstrap import Resamples
from omop_prognosis.evaluation.censoring import Labels
from omop_prognosis.evaluation.estimators import Ranking, log_odds, logistic_line
from omop_prognosis.privacy import SMALLEST_COUNT

Curve = dict[str, Any]  # JSON: empty, or `intercept` and `slope`, or the knots `x` and `y`
METHODS = ("none", "sigmoid", "isotonic")
_FEWEST_TO_CALIBRATE = 5
_SLOPE_PRIOR_PRECISION = 4.0  # a standard deviation of 0.5 about 1: it matters only with few events


def fit_curve(method: str, output: np.ndarray, labels: Labels, horizon: float) -> Curve:
    """No curve is fitted to fewer than five cases or non-cases."""
    scored = ~np.isnan(output)
    output, labels = output[scored], labels.take(scored)
    case, weights = labels.case(horizon), labels.weights(horizon)
    if method == "none" or min(case.sum(), (~case & (weights > 0)).sum()) < _FEWEST_TO_CALIBRATE:
        return {}
    if method == "isotonic":
        return _isotonic(output[weights > 0], case[weights > 0], weights[weights > 0])
    columns = log_odds(output), (weights * case)[:, None], weights[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        intercept, slope = logistic_line(*columns, pull=_SLOPE_PRIOR_PRECISION)
        if not slope[0] > 0.05:  # never turn a model's ranking around
            intercept, slope = logistic_line(0.05 * columns[0], *columns[1:], fit_slope=False)[0], np.array([0.05])
    return {"intercept": float(intercept[0]), "slope": float(slope[0])} if np.isfinite(intercept[0]) else {}


def _isotonic(output: np.ndarray, case: np.ndarray, weights: np.ndarray) -> Curve:
    """Over groups of ten or more, so that no knot is one patient's risk."""
    edges = np.unique(np.sort(output)[SMALLEST_COUNT : -SMALLEST_COUNT + 1 : SMALLEST_COUNT])
    _, group = np.unique(np.searchsorted(edges, output, "right"), return_inverse=True)
    totals = np.bincount(group, weights)
    fit = isotonic_regression(np.bincount(group, weights * case) / totals, weights=totals)
    starts = fit.blocks[:-1]
    centres = np.add.reduceat(np.bincount(group, weights * output), starts) / fit.weights
    # Half a case either way keeps a step from claiming that nobody, or everybody, has the event.
    heights = np.maximum.accumulate((fit.x[starts] * fit.weights + 0.5) / (fit.weights + 1))
    return {"x": centres.tolist(), "y": heights.round(3).clip(0.001, 0.999).tolist()}


def apply_curve(curve: Curve, output: np.ndarray) -> np.ndarray:
    if "slope" in curve:
        return expit(curve["intercept"] + curve["slope"] * log_odds(output))
    return np.where(np.isnan(output), np.nan, np.interp(output, curve["x"], curve["y"])) if curve else output


def youden_threshold(risk: np.ndarray, labels: Labels, horizon: float, resamples: Resamples) -> float | None:
    """The mean over resamples of the threshold with the greatest Youden index."""
    scored = ~np.isnan(risk)
    labels = labels.take(scored)
    case = labels.case(horizon)
    if not case.any() or not (labels.known(horizon) & ~case).any():
        return None
    found = resamples.take(scored).estimate(labels, horizon, [[Ranking(risk[scored], case).youden]])[0]["threshold"]
    return float(np.nanmean(found[1:]))
