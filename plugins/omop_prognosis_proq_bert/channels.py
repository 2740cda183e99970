"""The numbers that sum up one code's series of events."""

import numpy as np

from omop_prognosis import STATISTICS, series_statistics

CHANNELS = (
    *STATISTICS,
    *("recent", "count", "recency", "duration"),
    *("last step", "slow mean", "fast mean", "slow count", "fast count", "excess", "deficit"),
)


def series_channels(
    series: np.ndarray, first: np.ndarray, last: np.ndarray, scores: np.ndarray, ago: np.ndarray, exact: np.ndarray
) -> np.ndarray:
    """A row for each series and a column for each of `CHANNELS`, with 0 where it has no such number.

    `first` and `last` are each series' rows. The rest have a row for each event, in order of series and time.
    """
    count, duration = last - first + 1, ago[first] - ago[last]
    summary = series_statistics(series, scores, -ago, exact, len(first))
    slope = STATISTICS.index("slope")
    # A slope through a short stretch is mostly noise.
    summary[:, slope] = np.arcsinh(summary[:, slope] * duration**2 / (duration**2 + 0.1))
    has_score, known, before_last = ~np.isnan(scores), np.nan_to_num(scores), ago - ago[last][series]

    def total(column: np.ndarray) -> np.ndarray:
        return np.bincount(series, column, len(first))

    def weighted_mean(decay: float) -> np.ndarray:
        weight = np.exp(-decay * before_last) * has_score
        return total(weight * known) / (total(weight) + 1e-12)

    columns = [
        *(summary, weighted_mean(5), np.log(count) / 2, np.sqrt(ago[last].clip(0, 4)), duration.clip(0, 2)),
        *(scores[last] - scores[np.maximum(last - 1, first)], weighted_mean(2), weighted_mean(15)),
        *(np.log1p(total(np.exp(-decay * ago.clip(min=0)))) for decay in (2, 12)),
        *(total((side * known - 1).clip(min=0)) / count for side in (1, -1)),
    ]
    return np.nan_to_num(np.column_stack(columns))
