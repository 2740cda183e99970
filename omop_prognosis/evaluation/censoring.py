"""Who is a case at a horizon, and how much each known outcome counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


def summing(group: np.ndarray, groups: int) -> sparse.csr_array:
    """The matrix that adds rows up by group."""
    return sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))), shape=(groups, len(group)))


@dataclass(frozen=True)
class Labels:
    days: np.ndarray
    event: np.ndarray
    competing: np.ndarray
    drop_censored: bool = False

    @classmethod
    def of(cls, table: pd.DataFrame, drop_censored: bool = False) -> "Labels":
        status = table["status"].to_numpy()
        return cls(table["days"].to_numpy(float), status == "event", status == "competing", drop_censored)

    def __len__(self) -> int:
        return len(self.days)

    def take(self, rows: Any) -> "Labels":
        return Labels(self.days[rows], self.event[rows], self.competing[rows], self.drop_censored)

    def case(self, horizon: float) -> np.ndarray:
        return self.event & (self.days <= horizon)

    def known(self, horizon: float) -> np.ndarray:
        return self.event | self.competing | (self.days > horizon)

    def people_by_outcome(self, horizon: float, person_ids: np.ndarray) -> tuple[int, int]:
        """How many people are cases by the horizon, and how many are known not to be."""
        case = self.case(horizon)
        return len(np.unique(person_ids[case])), len(np.unique(person_ids[self.known(horizon) & ~case]))

    def weights(self, horizon: float) -> np.ndarray:
        """Zero for a censored sample; else one over the Kaplan-Meier probability of having stayed in view."""
        return self.weigher(horizon)(np.ones((len(self), 1)))[:, 0]

    def weigher(self, horizon: float) -> Callable[[np.ndarray], np.ndarray]:
        """As `weights`, for columns that say how often each sample was drawn. Each gets its own Kaplan-Meier curve.

        At a tie, events come before censoring. The weighted share of cases then equals the Aalen-Johansen estimate.
        """
        known = self.known(horizon)
        if self.drop_censored or known.all():
            return lambda counts: counts * known[:, None].astype(float)
        times = np.unique(self.days[~known])
        passed = np.searchsorted(times, self.days)  # the censoring times that each sample outlasted
        tally = summing(2 * passed + ~known, 2 * len(times) + 2)
        slot = np.where(known, passed, len(times) + 1)

        def weigh(counts: np.ndarray) -> np.ndarray:
            totals = tally @ counts
            at_risk = np.cumsum(totals[::-1], axis=0)[::-1][1:-1:2]
            in_view = np.cumprod(1 - totals[1:-1:2] / np.maximum(at_risk, 1), axis=0)
            inverse = np.zeros((len(times) + 2, counts.shape[1]))
            inverse[0] = 1
            np.divide(1, in_view, out=inverse[1:-1], where=in_view > 0)
            return inverse[slot] * counts

        return weigh

    def still_in_view(self, horizon: float) -> float:
        """The Kaplan-Meier probability of not being censored by the horizon."""
        weighted = Labels(self.days, self.event, self.competing)
        beyond, weights = self.days > horizon, weighted.weights(horizon)
        if beyond.any():
            return float(1 / weights[beyond][0])
        return float(1 / weights.max()) if np.isclose(weights.sum(), len(self)) else 0.0


def aalen_johansen(labels: Labels, of: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The cumulative incidence, at `times`, of the endings where `of`."""
    weights = Labels(labels.days, labels.event, labels.competing).weights(np.inf)
    order = np.argsort(labels.days[of])
    reached = np.concatenate([[0], np.cumsum(weights[of][order])])
    return reached[np.searchsorted(labels.days[of][order], times, "right")] / len(labels)
