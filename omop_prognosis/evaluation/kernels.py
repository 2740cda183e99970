"""The kernels under every metric. Each sorts its patients once, and takes a column of weights for each resample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logit

from omop_prognosis.arrays import group_sum_matrix

Estimates = dict[str, np.ndarray]
Estimator = Callable[[np.ndarray], Estimates]
_LOGIT_BIN = 0.01
_SETTLED = 1e-3  # the error after a step is about the square of its size


@dataclass(frozen=True)
class WithCounts:
    """An estimator that censored samples enter too. Beside the weights, it takes how often each sample was drawn."""

    estimate: Callable[[np.ndarray, np.ndarray], Estimates]


def log_odds(risk: np.ndarray) -> np.ndarray:
    """The logit, kept finite at risks of 0 and 1.

    Args:
        risk: Probabilities.

    Returns:
        Their log odds.
    """
    return logit(np.clip(risk, 1e-7, 1 - 1e-7))


class RankedScores:
    """Weight at and between the cases' distinct scores, from the highest down, is all that ranking metrics need."""

    def __init__(self, score: np.ndarray, case: np.ndarray) -> None:
        levels = np.unique(-score[case])
        self.thresholds = -levels
        above = np.searchsorted(levels, -score)
        tied = np.searchsorted(levels, -score, "right") > above
        self._sums = group_sum_matrix(3 * above + tied + case, 3 * len(levels) + 1)

    def _cumulative_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        totals = self._sums @ weights
        between, tied, cases = totals[0::3], totals[1::3], totals[2::3]
        return cases, tied, np.cumsum(between[:-1] + tied, axis=0), between.sum(axis=0) + tied.sum(axis=0)

    def __call__(self, weights: np.ndarray) -> Estimates:
        """The cumulative/dynamic AUC, and average precision."""
        cases, tied, false_positives, controls = self._cumulative_weights(weights)
        true_positives, total = np.cumsum(cases, axis=0), cases.sum(axis=0)
        precision = true_positives / np.maximum(true_positives + false_positives, 1e-300)
        return {
            "roc_auc": 1 - (cases * (false_positives - tied / 2)).sum(axis=0) / (total * controls),
            "pr_auc": (cases * precision).sum(axis=0) / total,
        }

    def youden_threshold(self, weights: np.ndarray) -> Estimates:
        """The score at or above which sensitivity plus specificity is greatest."""
        cases, _, false_positives, controls = self._cumulative_weights(weights)
        index = np.cumsum(cases, axis=0) / cases.sum(axis=0) - false_positives / controls
        best = self.thresholds[np.argmax(np.nan_to_num(index, nan=-2), axis=0)]
        return {"threshold": np.where(np.isnan(index).all(axis=0), np.nan, best)}


def brier_kernel(risk: np.ndarray, case: np.ndarray) -> Estimator:
    """The Brier score and its skill, the observed risk, and observed over expected."""
    terms = np.stack([np.ones(len(risk)), case, risk, (risk - case) ** 2])

    def estimate(weights: np.ndarray) -> Estimates:
        total, observed, expected, squares = terms @ weights
        prevalence, brier = observed / total, squares / total
        return {
            "prevalence": prevalence,
            "brier": brier,
            "brier_skill": 1 - brier / (prevalence * (1 - prevalence)),
            "observed_expected": observed / expected,
        }

    return estimate


def net_benefit_of_shares(true_positive: Any, false_positive: Any, threshold: Any) -> Any:
    """The net benefit of Vickers and Elkin (2006), from true and false positives as shares of all patients."""
    return true_positive - false_positive * threshold / np.maximum(1 - threshold, 1e-12)


def confusion_kernel(flagged: np.ndarray, case: np.ndarray, threshold: float | None) -> Estimator:
    """The metrics of a two-by-two table. Net benefit needs the `threshold` as a probability."""
    sums = group_sum_matrix(2 * flagged + case, 4)
    return lambda weights: confusion_metrics(sums @ weights, threshold)


def confusion_metrics(cells: np.ndarray, threshold: float | None) -> Estimates:
    """From the weights of the true and false negatives, and then of the false and true positives."""
    (true_negative, false_negative, false_positive, true_positive), total = cells, cells.sum(axis=0)
    found = {
        "sensitivity": true_positive / (true_positive + false_negative),
        "specificity": true_negative / (true_negative + false_positive),
        "ppv": true_positive / (true_positive + false_positive),
        "npv": true_negative / (true_negative + false_negative),
        "accuracy": (true_positive + true_negative) / total,
        "f1": 2 * true_positive / (2 * true_positive + false_positive + false_negative),
    }
    if threshold is not None:
        found["net_benefit"] = net_benefit_of_shares(true_positive, false_positive, threshold) / total
    return found


def logistic_recalibration(
    x: np.ndarray, cases: np.ndarray, totals: np.ndarray, fit_slope: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Intercept and slope of a weighted logistic regression on `x` for each column, by Newton's method.

    Columns that do not converge give NaN.
    """
    centre = x.mean()
    x = x - centre
    powers = np.stack([np.ones_like(x), x, x * x])
    line = np.array([[centre], [1.0]])
    if cases.shape[1] > 1:  # resamples lie near the line of their sum, and reach their own in about three steps
        pooled = _newton(powers, line, cases.sum(axis=1)[:, None], totals.sum(axis=1)[:, None], fit_slope)
        line = pooled if np.isfinite(pooled).all() else line
    intercept, slope = _newton(powers, np.repeat(line, cases.shape[1], axis=1), cases, totals, fit_slope)
    return intercept - slope * centre, slope


def _newton(powers: np.ndarray, line: np.ndarray, cases: np.ndarray, totals: np.ndarray, fit_slope: bool) -> np.ndarray:
    """`line` holds a starting intercept and slope for each column. A column leaves the loop once it has settled."""
    found, waiting = np.full(line.shape, np.nan), np.arange(line.shape[1])
    observed, spread = powers[:2] @ cases, powers[1].std()
    for _ in range(60):
        with np.errstate(over="ignore"):
            risk = np.exp(powers[:2].T @ -line) if fit_slope else np.outer(np.exp(-powers[1]), np.exp(-line[0]))
        np.reciprocal(np.add(risk, 1, out=risk), out=risk)
        expected = totals * risk
        by_intercept, by_slope = observed - powers[:2] @ expected
        flat, mixed, steep = powers @ np.multiply(expected, np.subtract(1, risk, out=risk), out=risk)
        slope_step = (flat * by_slope - mixed * by_intercept) / (flat * steep - mixed**2) if fit_slope else 0 * flat
        step = np.stack([(by_intercept - mixed * slope_step) / flat, slope_step])
        size = np.abs(step[0]) + np.abs(step[1]) * spread
        line = line + step / np.maximum(size, 1)  # a full step from a poor start can overshoot for good
        found[:, waiting[size <= _SETTLED]] = line[:, size <= _SETTLED]
        if not (going := size > _SETTLED).any():
            break
        if not going.all():
            waiting, line, observed, totals = waiting[going], line[:, going], observed[:, going], totals[:, going]
    return found


def calibration_kernel(risk: np.ndarray, case: np.ndarray) -> Estimator:
    """The calibration slope and intercept.

    Patients are pooled in steps of 0.01 in log odds, which moves the slope by less than 0.001.
    """
    odds = log_odds(risk)
    _, step, sizes = np.unique(np.round(odds / _LOGIT_BIN), return_inverse=True, return_counts=True)
    x = np.bincount(step, odds) / sizes
    sums = group_sum_matrix(2 * step + case, 2 * len(x))

    def estimate(weights: np.ndarray) -> Estimates:
        totals = sums @ weights
        cases, everyone = totals[1::2], totals[0::2] + totals[1::2]
        return {
            "calibration_slope": logistic_recalibration(x, cases, everyone)[1],
            "calibration_intercept": logistic_recalibration(x, cases, everyone, fit_slope=False)[0],
        }

    return estimate
