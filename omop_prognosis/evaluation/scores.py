"""One model's predictions, keyed by sample id."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass
class Scores:
    """One model's predictions at one look-back. Each array has a row for each sample and a column for each horizon.

    Attributes:
        model: The model's name.
        lookback: The look-back, in days.
        sample_ids: The sample of each row.
        risk: The calibrated risks, with NaN where there is none.
        threshold: The model's own threshold. It is given for each row, because each fold chooses its own.
        is_probability: For each horizon, whether `risk` is a risk, and does not only rank.
        other_calibrations: The risks under each method of calibration.
        before: In a recalibration, the risks that the model gave before it, with NaN where it gave none.
    """

    model: str
    lookback: float
    sample_ids: pd.Index
    risk: np.ndarray
    threshold: np.ndarray
    is_probability: Sequence[bool]
    other_calibrations: dict[str, np.ndarray] = field(default_factory=dict)
    before: np.ndarray | None = None

    def rows_of(self, sample_ids: pd.Index) -> np.ndarray:
        """The row of each of these samples. An unknown one is a `KeyError`."""
        return pd.Series(np.arange(len(self.sample_ids)), self.sample_ids).loc[sample_ids].to_numpy()

    def for_samples(self, sample_ids: pd.Index) -> "Scores":
        """The predictions of these samples, in their order."""
        rows = self.rows_of(sample_ids)
        others = {method: risks[rows] for method, risks in self.other_calibrations.items()}
        arrays = self.risk[rows], self.threshold[rows]
        before = None if self.before is None else self.before[rows]
        return Scores(self.model, self.lookback, sample_ids, *arrays, self.is_probability, others, before)
