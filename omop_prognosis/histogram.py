"""Quantiles that may leave the hospital. An exact quantile is some patient's own result."""

from dataclasses import dataclass

import numpy as np

from omop_prognosis.privacy import SMALLEST_COUNT

_FEWEST_FIGURES, _MOST_FIGURES = 2, 6
_LEEWAY = 0.02  # of the share beyond a quantile: how far rounding may move it, however many people there are


def significant(values: np.ndarray | float, figures: int) -> np.ndarray:
    """Rounded to this many significant figures."""
    values = np.asarray(values, float)
    places = figures - 1 - np.floor(np.log10(np.where(values == 0, 1, np.abs(values))))
    scale = 10 ** np.abs(places)  # dividing by a whole power of ten gives the float nearest to the decimal
    return np.where(places > 0, np.round(values * scale) / scale, np.round(values / scale) * scale)


@dataclass(frozen=True)
class Histogram:
    """The distinct values of one measurement, in ascending order."""

    values: np.ndarray
    results: np.ndarray  # how often each occurs
    holders: np.ndarray  # how many people have each
    people: int

    @classmethod
    def of(cls, values: np.ndarray) -> "Histogram":
        """From one value for each person. NaN is left out."""
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        return cls(distinct, counts, counts, int(counts.sum()))

    def _places(self, shares: np.ndarray) -> np.ndarray:
        reached = np.cumsum(self.results)
        return np.searchsorted(reached, np.round(shares.clip(0, 1) * reached[-1], 6))

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """The least values with these shares of the results at or below them. They are not fit to share."""
        return self.values[self._places(shares)]

    def shareable_quantiles(self, shares: np.ndarray) -> np.ndarray:
        """As `quantiles`, for ascending shares, with nothing finer in them than ten people.

        A share within ten people of either end, or of the share before, gives NaN. A value that fewer than ten people
        have is rounded to the fewest figures that keep it among the ten nearest results.
        """
        found, last = np.full(len(shares), np.nan), 0.0
        kept = []
        for at, rank in enumerate((shares * self.people).round(6).tolist()):
            if min(rank - last, self.people - rank) >= SMALLEST_COUNT:
                kept.append(at)
                last = rank
        if not kept:
            return found
        shares = shares[kept]
        leeway = np.maximum(SMALLEST_COUNT / 2 / self.people, _LEEWAY * np.minimum(shares, 1 - shares))
        place, low, high = self._places(shares), self.quantiles(shares - leeway), self.quantiles(shares + leeway)
        exact, common = self.values[place], self.holders[place] >= SMALLEST_COUNT
        rounded = significant(exact, _MOST_FIGURES)
        for figures in range(_MOST_FIGURES - 1, _FEWEST_FIGURES - 1, -1):
            shorter = significant(exact, figures)
            held = shorter.astype(exact.dtype)
            rounded = np.where((low <= held) & (held <= high) | (low == high), shorter, rounded)
        found[kept] = np.where(
            common, exact.astype(str).astype(float), rounded
        )  # 32 bits as the decimal they stand for
        return found

    def median(self) -> float:
        """The shareable one: NaN for fewer than twenty people."""
        return float(self.shareable_quantiles(np.array([0.5]))[0])

    def edges(self, shares: np.ndarray) -> list[float]:
        """The distinct shareable quantiles."""
        found = self.shareable_quantiles(shares)
        return np.unique(found[~np.isnan(found)]).tolist()
