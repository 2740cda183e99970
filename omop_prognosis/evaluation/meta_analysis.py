"""Random-effects meta-analysis of a model's performance at several sites (Debray et al., BMJ 2017;356:i6460)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit

_Z = stats.norm.ppf(0.975)


class Scale(NamedTuple):
    """A scale on which a metric is about normal between sites."""

    name: str
    forward: Callable[[np.ndarray], np.ndarray]
    back: Callable[[np.ndarray], np.ndarray]

    def with_errors(self, value: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Estimates on this scale, and their standard errors from their 95% intervals, or NaN where there is none.

        A limit at the end of the range, such as a ROC-AUC of 1, leaves the interval's other half to go by.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            centre, lower, upper = self.forward(value), self.forward(low), self.forward(high)
            widths = (upper - lower) / 2, centre - lower, upper - centre
            error = np.select([np.isfinite(width) for width in widths], widths, np.nan) / _Z
        return centre, np.where(np.isfinite(centre) & (error > 0), error, np.nan)


_LOGIT, _LOG, _PLAIN = Scale("logit", logit, expit), Scale("log", np.log, np.exp), Scale("none", np.array, np.array)
SCALES = {
    "roc_auc": _LOGIT,
    "c_index": _LOGIT,
    "observed_expected": _LOG,
    "calibration_slope": _PLAIN,
    "calibration_intercept": _PLAIN,
    "pr_auc": _LOGIT,
    "brier": _LOGIT,
    "prevalence": _LOGIT,
}


@dataclass(frozen=True)
class RandomEffects:
    """A pooled estimate, on the scale that it was pooled on."""

    value: float
    low: float
    high: float
    prediction_low: float  # for the true value at a new site; NaN with under three sites
    prediction_high: float
    tau2: float  # the variance between sites
    i2: float  # its share of the whole variance
    q: float  # Cochran's
    q_p_value: float
    weights: np.ndarray  # each site's share


def _reml(estimates: np.ndarray, variances: np.ndarray) -> float:
    """The variance between sites. The restricted likelihood can have two peaks, so a grid comes first."""

    def deviance(tau2: float) -> float:
        weights = 1 / (variances + tau2)
        squares = weights @ (estimates - np.average(estimates, weights=weights)) ** 2
        return squares - np.log(weights).sum() + np.log(weights.sum())

    grid = np.append(0, np.geomspace(variances.min() * 1e-4, 2 * (np.ptp(estimates) ** 2 + variances.max()), 200))
    best = int(np.argmin(list(map(deviance, grid))))
    around = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(deviance, bounds=around, options={"xatol": around[1] * 1e-9}).x
    return float(found) if deviance(found) < deviance(0) - 1e-12 else 0.0


def random_effects(estimates: np.ndarray, errors: np.ndarray) -> RandomEffects:
    """Pool two or more estimates by REML, with the 95% interval of Hartung and Knapp.

    That interval shrinks to nothing where a few sites agree by chance, so it is never narrower than the normal one.
    The prediction interval takes t with k - 2 degrees of freedom (Higgins, Thompson and Spiegelhalter, 2009).
    """
    count, within = len(estimates), errors**-2.0
    tau2 = _reml(estimates, errors**2)
    weights = 1 / (errors**2 + tau2)
    mean, t = np.average(estimates, weights=weights), stats.t.ppf(0.975, count - 1)
    hartung_knapp = np.sqrt(np.average((estimates - mean) ** 2, weights=weights) / (count - 1))
    margin = max(t * hartung_knapp, _Z / np.sqrt(weights.sum()))
    reach = stats.t.ppf(0.975, count - 2) * np.sqrt(tau2 + (margin / t) ** 2) if count > 2 else np.nan
    q = within @ (estimates - np.average(estimates, weights=within)) ** 2
    typical = (count - 1) * within.sum() / (within.sum() ** 2 - within @ within)  # Higgins and Thompson, 2002
    limits = mean, mean - margin, mean + margin, mean - reach, mean + reach
    return RandomEffects(
        *limits, tau2, tau2 / (tau2 + typical), q, stats.chi2.sf(q, count - 1), weights / weights.sum()
    )
