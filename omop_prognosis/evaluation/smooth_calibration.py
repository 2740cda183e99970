"""The smooth calibration curve: observed risk as a flexible function of predicted risk."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from omop_prognosis.arrays import group_sum_matrix
from omop_prognosis.contract.labels import Labels
from omop_prognosis.evaluation.kernels import log_odds

FEWEST_FOR_A_CURVE = 5  # cases, and non-cases


@dataclass(frozen=True)
class SmoothCalibration:
    """A logistic regression, with IPCW, on a restricted cubic spline of the predicted log odds.

    Its three knots are the 10th, 50th and 90th centiles of the expected events. Centiles of the patients would spend
    the curve's freedom on the many at almost no risk.
    """

    knots: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray  # a sandwich, clustered by person, that takes the weights as known

    @classmethod
    def fit(cls, risk: np.ndarray, labels: Labels, people: np.ndarray, horizon: float) -> "SmoothCalibration | None":
        """None if there are too few patients with or without the event, or if the risks separate them."""
        if min(labels.people_by_outcome(horizon, people)) < FEWEST_FOR_A_CURVE:
            return None
        ordered, case, weights = np.sort(risk), labels.case(horizon), labels.ipcw_weights(horizon)
        centiles = ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() * np.array([0.1, 0.5, 0.9]))]
        knots = np.unique(log_odds(centiles).round(1))  # rounded, so that none is a patient's risk
        terms = _terms(risk, knots)
        coefficients = np.zeros(terms.shape[1])
        for _ in range(40):
            fitted = expit(terms @ coefficients)
            information = terms.T * (weights * fitted * (1 - fitted)) @ terms
            if np.linalg.cond(information) > 1e12:
                return None
            gradients = terms * (weights * (case - fitted))[:, None]
            coefficients += (step := np.linalg.solve(information, gradients.sum(axis=0)))
            if np.abs(step).max() < 1e-7:
                ids, person = np.unique(people, return_inverse=True)
                influence = group_sum_matrix(person, len(ids)) @ gradients @ np.linalg.inv(information)
                return cls(knots, coefficients, influence.T @ influence)
        return None

    def observed(self, risk: np.ndarray) -> np.ndarray:
        """The observed risk at each predicted one, and its pointwise 95% limits, as three rows."""
        terms = _terms(risk, self.knots)
        error = np.sqrt(np.einsum("ij,jk,ik->i", terms, self.covariance, terms))
        return expit(terms @ self.coefficients + np.outer([0, -1.96, 1.96], error))


def _terms(risk: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """With under three distinct knots, the curve is a straight line in log odds."""
    odds = log_odds(risk)
    terms = [np.ones(len(odds)), odds]
    if len(knots) == 3:
        low, middle, high = knots
        shares = np.array([high - middle, low - high, middle - low]) / (high - middle) / (high - low) ** 2
        terms.append(np.maximum(odds[:, None] - knots, 0) ** 3 @ shares)
    return np.column_stack(terms)
