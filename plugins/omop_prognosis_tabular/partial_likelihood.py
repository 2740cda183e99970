"""Cox's partial likelihood with Efron's rule for ties, over ordinary risk sets or those of Fine and Gray (1999)."""

import numpy as np
from scipy.optimize import minimize

from omop_prognosis.arrays import group_sum_matrix

LARGEST = 10  # of a coefficient for one standard deviation, so that a likelihood with no maximum still gives a fit
_ADDED_AT_ONCE = 30


class PartialLikelihood:
    """The risk sets of some samples. Each sum over them takes one pass, and not one for each event.

    Args:
        days: Each sample's time to its ending.
        event: Whether that ending is the event.
        competing: For a subdistribution hazard, whether it is a competing event, after which the sample stays at risk.
        ipcw: With `competing`, 1 / G just before each ending. At time t such a sample weighs G(t) / G(its ending).
    """

    def __init__(
        self, days: np.ndarray, event: np.ndarray, competing: np.ndarray | None = None, ipcw: np.ndarray | None = None
    ) -> None:
        self.event, self._cases = event, np.flatnonzero(event)[np.argsort(days[event], kind="stable")]
        self.times, first, self._time, self._ties = np.unique(
            days[self._cases], return_index=True, return_inverse=True, return_counts=True
        )
        self._reached = np.searchsorted(self.times, days, "right")  # how many event times each sample was at risk at
        self._by_reach = group_sum_matrix(self._reached, len(self.times) + 1)
        self._by_time = group_sum_matrix(self._time, len(self.times))
        # Efron: the l-th of d tied events sees a risk set that has lost l / d of each of them.
        self._gone = ((np.arange(len(self._cases)) - first[self._time]) / self._ties[self._time])[:, None]
        self._kept = None
        if competing is not None and ipcw is not None:
            self._kept = (competing * ipcw)[:, None], 1 / ipcw[self._cases[first], None]

    @property
    def is_weighted(self) -> bool:
        """Whether the risk sets are those of Fine and Gray, for which the information alone gives no variance."""
        return self._kept is not None

    def _over_risk_sets(self, values: np.ndarray) -> np.ndarray:
        """From a row for each sample, a row for each event: the weighted sum over its risk set."""
        totals = np.cumsum((self._by_reach @ values)[::-1], axis=0)[::-1][1:]
        if self._kept:
            inverse, uncensored = self._kept
            totals += uncensored * np.cumsum(self._by_reach @ (values * inverse), axis=0)[:-1]
        return totals[self._time] - self._gone * (self._by_time @ values[self._cases])[self._time]

    def _over_events(self, values: np.ndarray) -> np.ndarray:
        """The transpose of that: for each sample, the weighted sum over the events whose risk sets hold it."""
        by_time, nothing = self._by_time @ values, np.zeros((1, values.shape[1]))
        totals = np.vstack([nothing, np.cumsum(by_time, axis=0)])[self._reached]
        if self._kept:
            inverse, uncensored = self._kept
            later = np.cumsum((uncensored * by_time)[::-1], axis=0)[::-1]
            totals += inverse * np.vstack([later, nothing])[self._reached]
        totals[self._cases] -= (self._by_time @ (self._gone * values))[self._time]
        return totals

    def _hazards(self, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's hazard relative to the greatest, and each event's sum of those over its risk set."""
        relative = np.exp((linear - linear.max()).clip(min=-300))[:, None]
        return relative, self._over_risk_sets(relative)

    def evaluate(self, linear: np.ndarray) -> tuple[float, np.ndarray]:
        """The log likelihood of a `linear` predictor, and its gradient, which is the martingale residuals."""
        relative, totals = self._hazards(linear)
        expected = (relative * self._over_events(1 / totals))[:, 0]
        return float(np.log(relative[self._cases] / totals).sum()), self.event - expected

    def cumulative_hazard(self, linear: np.ndarray, days: np.ndarray) -> np.ndarray:
        """The baseline by these `days`, which is that of a sample whose `linear` predictor is zero."""
        steps = self._by_time @ (1 / self._hazards(linear)[1][:, 0])
        return np.append(0, np.cumsum(steps))[np.searchsorted(self.times, days, "right")] * np.exp(-linear.max())

    def information(self, table: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observed information, and each sample's score residuals (Lin and Wei, 1989)."""
        relative, totals = self._hazards(table @ coefficients)
        expected, means = relative * self._over_events(1 / totals), self._over_risk_sets(relative * table) / totals
        residuals = relative * self._over_events(means / totals) - expected * table
        residuals[self._cases] += table[self._cases] - (self._by_time @ means / self._ties[:, None])[self._time]
        return table.T @ (expected * table) - means.T @ means, residuals

    def maximise(self, table: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """The coefficients of greatest likelihood, under normal priors of this `precision`, which may be zero."""

        def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            value, residuals = self.evaluate(table @ coefficients)
            return precision @ coefficients**2 / 2 - value, precision * coefficients - residuals @ table

        count, limits = table.shape[1], {"ftol": 1e-14, "gtol": 1e-6, "maxcor": 30, "maxiter": 500}
        return minimize(loss, np.zeros(count), jac=True, bounds=[(-LARGEST, LARGEST)] * count, options=limits).x

    def lasso(self, table: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        """The coefficients of greatest likelihood, less `penalty` times the sum of their sizes.

        Only the columns whose score exceeds the penalty are worked on, so hundreds of others cost little.
        """
        coefficients, working = start.copy(), start != 0
        while True:
            if working.any():
                coefficients[working] = self._lasso_of(table[:, working], penalty, coefficients[working])
            excess = np.abs(self.evaluate(table @ coefficients)[1] @ table) * ~working - penalty
            entering = np.argsort(-excess, kind="stable")[: max(_ADDED_AT_ONCE, working.sum())]
            if not (excess > 0).any():
                return coefficients
            working[entering[excess[entering] > 0]] = True

    def _lasso_of(self, table: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        """Each coefficient is the difference of two positive parts, in which the penalty is smooth."""
        count = len(start)

        def loss(parts: np.ndarray) -> tuple[float, np.ndarray]:
            value, residuals = self.evaluate(table @ (parts[:count] - parts[count:]))
            score = residuals @ table
            return penalty * parts.sum() - value, penalty + np.append(-score, score)

        limits = {"ftol": 1e-12, "gtol": 1e-3 * penalty, "maxiter": 500}
        parts = np.append(start, -start).clip(min=0)
        parts = minimize(loss, parts, jac=True, bounds=[(0, LARGEST)] * len(parts), options=limits).x
        return parts[:count] - parts[count:]
