"""The percentile bootstrap over people. All models see the same resamples, so their differences are paired."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from omop_prognosis.contract.labels import Labels
from omop_prognosis.evaluation.kernels import Estimates, Estimator, WithCounts

_CELLS_AT_ONCE = 1_500_000


def analysed(labels: Labels, horizon: float) -> np.ndarray:
    """Which samples are analysed. Weighting keeps the censored in the analysis, and dropping does not."""
    return labels.known(horizon) | (not labels.drop_censored)


@dataclass(frozen=True)
class Resamples:
    """How often each sample is drawn. Column 0 is the data as they are."""

    counts: np.ndarray

    @classmethod
    def from_people(cls, person_ids: np.ndarray, resamples: int, seed: int) -> "Resamples":
        people, person = np.unique(person_ids, return_inverse=True)
        generator = np.random.default_rng(seed)
        counts = np.ones((resamples + 1, len(people)), np.uint8)
        for drawn in counts[1:]:
            drawn[:] = np.bincount(generator.integers(len(people), size=len(people)), minlength=len(people))
        return cls(counts.T[person])

    def take(self, rows: np.ndarray) -> "Resamples":
        return Resamples(self.counts[rows])

    def estimate(
        self, labels: Labels, horizon: float, estimators: Sequence[Sequence[Estimator | WithCounts]]
    ) -> list[Estimates]:
        """For each list of estimators, its metrics in every column."""
        weigh, kept = labels.ipcw_for_resamples(horizon), analysed(labels, horizon)[:, None].astype(float)
        with_counts = any(isinstance(one, WithCounts) for group in estimators for one in group)
        parts: list[dict[str, list[np.ndarray]]] = [defaultdict(list) for _ in estimators]
        width = max(8, _CELLS_AT_ONCE // max(len(labels), 1))
        for start in range(0, self.counts.shape[1], width):
            counts = self.counts[:, start : start + width]
            weights, counts = weigh(counts), counts * kept if with_counts else counts
            for found, group in zip(parts, estimators, strict=True):
                with np.errstate(divide="ignore", invalid="ignore"):
                    each = [
                        one.estimate(weights, counts) if isinstance(one, WithCounts) else one(weights) for one in group
                    ]
                    for name, values in (item for estimates in each for item in estimates.items()):
                        found[name].append(values)
        return [{name: np.concatenate(values) for name, values in found.items()} for found in parts]


def interval(values: np.ndarray) -> tuple[float, float, float]:
    """The estimate and its 95% interval, which is NaN if over a tenth of the resamples gave no number."""
    value = float(values[0]) if np.isfinite(values[0]) else np.nan
    drawn = values[1:][np.isfinite(values[1:])]
    if np.isnan(value) or len(drawn) < max(1, 0.9 * (len(values) - 1)):
        return value, np.nan, np.nan
    low, high = np.percentile(drawn, [2.5, 97.5])
    return value, float(low), float(high)
