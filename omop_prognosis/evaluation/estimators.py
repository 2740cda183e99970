"""Estimators of a prediction's quality at one horizon, under censoring and competing events.

Each takes a risk for every sample of `labels`. The report's intervals resample the same kernels.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from omop_prognosis.contract.labels import Labels
from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.bootstrap import Resamples
from omop_prognosis.evaluation.concordance import concordance_kernel
from omop_prognosis.evaluation.kernels import (
    Estimator,
    RankedScores,
    brier_kernel,
    calibration_kernel,
    confusion_kernel,
)


def _checked(risk: Any, labels: Labels) -> np.ndarray:
    risk = np.asarray(risk, float)
    if risk.shape != labels.days.shape or np.isnan(risk).any():
        raise UserError(f"Give one risk for each of the {len(labels)} labels, and leave out unscored samples first.")
    return risk


def _estimate(kernel: Callable[[np.ndarray, np.ndarray], Estimator], labels: Labels, risk: Any, horizon: float) -> dict:
    with np.errstate(divide="ignore", invalid="ignore"):
        found = kernel(_checked(risk, labels), labels.case(horizon))(labels.ipcw_weights(horizon)[:, None])
    return {name: float(values[0]) for name, values in found.items()}


def cumulative_dynamic_auc(labels: Labels, risk: np.ndarray, horizon: float) -> float:
    """The time-dependent ROC-AUC: the chance that a case by the horizon is ranked above a non-case.

    It uses IPCW, and counts competing events as non-cases, as in the second definition of Blanche, Dartigues and
    Jacqmin-Gadda (Stat Med 2013;32:5381).

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk, or any score that rises with it.
        horizon: Days from the index.

    Returns:
        A number from 0 to 1, where 0.5 is chance.

    Examples:
        >>> import pandas as pd
        >>> endings = {"days": [30, 90, 400, 400], "status": ["event", "event", "censored", "censored"]}
        >>> cumulative_dynamic_auc(Labels.of(pd.DataFrame(endings)), [0.9, 0.3, 0.4, 0.1], 365)
        0.75
    """
    return _estimate(RankedScores, labels, risk, horizon)["roc_auc"]


def concordance_index(
    labels: Labels, risk: np.ndarray, horizon: float, method: Literal["wolbers", "harrell"] = "wolbers"
) -> float:
    """The C-index: the chance that a case by the horizon is ranked above someone who has the event later or never.

    Two events at one moment are not compared, an event comes before any other ending at its moment, and a tie in risk
    counts a half.

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk, or any score that rises with it.
        horizon: Days from the index. A later event is not a case.
        method: "wolbers" gives the `c_index` of `metrics.csv` (Wolbers et al., Biostatistics 2014;15:526). Someone with
            a competing event never has the event, and so is compared with every case. Pairs have IPCW weights, so
            without competing events it is Uno's C. "harrell" gives Harrell's C (JAMA 1982;247:2543), in which a
            competing event censors and pairs have no weights.

    Returns:
        A number from 0 to 1, where 0.5 is chance, or NaN if no pair can be compared.

    Examples:
        >>> import pandas as pd
        >>> labels = Labels.of(pd.DataFrame({"days": [30, 90, 400], "status": ["competing", "event", "censored"]}))
        >>> [concordance_index(labels, [0.9, 0.5, 0.1], 365, method) for method in ("wolbers", "harrell")]
        [0.5, 1.0]
    """
    if method not in ("wolbers", "harrell"):
        raise UserError(f"The method of a C-index is 'wolbers' or 'harrell'; got {method!r}.")
    risk, once = _checked(risk, labels), np.ones((len(labels), 1))
    if not labels.case(horizon).any():
        return np.nan
    if method == "wolbers":
        (found,) = Resamples(once).estimate(labels, horizon, [[concordance_kernel(labels, horizon, risk)]])
    else:
        censoring = Labels(labels.days, labels.event, np.zeros(len(labels), bool))
        with np.errstate(invalid="ignore"):
            found = concordance_kernel(censoring, horizon, risk).estimate(once, once)
    return float(found["c_index"][0])


def average_precision(labels: Labels, risk: np.ndarray, horizon: float) -> float:
    """The area under the precision-recall curve, with IPCW (Yuan et al., Stat Med 2018;37:1671).

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk, or any score that rises with it.
        horizon: Days from the index.

    Returns:
        A number from 0 to 1, where the observed risk is chance.
    """
    return _estimate(RankedScores, labels, risk, horizon)["pr_auc"]


def brier_score(labels: Labels, risk: np.ndarray, horizon: float) -> float:
    """The mean squared error of risks, with IPCW (Graf et al., Stat Med 1999;18:2529).

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk.
        horizon: Days from the index.

    Returns:
        A number from 0 to 1, where lower is better.
    """
    return _estimate(brier_kernel, labels, risk, horizon)["brier"]


def observed_expected_ratio(labels: Labels, risk: np.ndarray, horizon: float) -> float:
    """Calibration in the large: the Aalen-Johansen risk over the mean predicted risk.

    See van Geloven et al. (BMJ 2022;377:e069249).

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk.
        horizon: Days from the index.

    Returns:
        A ratio that is above 1 where risks are too low.
    """
    return _estimate(brier_kernel, labels, risk, horizon)["observed_expected"]


def calibration_slope(labels: Labels, risk: np.ndarray, horizon: float) -> float:
    """The slope of a logistic recalibration, with IPCW (Cox, Biometrika 1958;45:562).

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk.
        horizon: Days from the index.

    Returns:
        A slope that is below 1 where risks are too extreme, or NaN if the fit does not converge.
    """
    return _estimate(calibration_kernel, labels, risk, horizon)["calibration_slope"]


def calibration_intercept(labels: Labels, risk: np.ndarray, horizon: float) -> float:
    """The intercept of a logistic recalibration whose slope is held at 1, with IPCW (Cox, Biometrika 1958;45:562).

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk.
        horizon: Days from the index.

    Returns:
        A log odds ratio that is above 0 where risks are too low.
    """
    return _estimate(calibration_kernel, labels, risk, horizon)["calibration_intercept"]


def net_benefit(labels: Labels, risk: np.ndarray, horizon: float, threshold: float) -> float:
    """The net benefit of treating by a threshold of risk, with IPCW (Vickers and Elkin, Med Decis Making 2006;26:565).

    Args:
        labels: The samples' endings.
        risk: Each sample's predicted risk.
        horizon: Days from the index.
        threshold: Those at or above this risk are treated.

    Returns:
        True positives for each patient, net of false ones. Treating nobody gives 0.
    """
    found = _estimate(lambda risk, case: confusion_kernel(risk >= threshold, case, threshold), labels, risk, horizon)
    return found["net_benefit"]


def aalen_johansen(labels: Labels, cause: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The cumulative incidence of one kind of ending (Aalen and Johansen, Scand J Stat 1978;5:141).

    Args:
        labels: The samples' endings.
        cause: Which samples had the kind of ending in question, such as `labels.event`.
        times: Days from the index.

    Returns:
        The cumulative incidence at each of the times.
    """
    weights = Labels(labels.days, labels.event, labels.competing).ipcw_weights(np.inf)
    order = np.argsort(labels.days[cause])
    reached = np.concatenate([[0], np.cumsum(weights[cause][order])])
    return reached[np.searchsorted(labels.days[cause][order], times, "right")] / len(labels)
