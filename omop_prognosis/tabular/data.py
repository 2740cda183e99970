"""What an estimator is fitted to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from omop_prognosis.contract.labels import Labels
from omop_prognosis.disclosure.counts import to_nearest_five
from omop_prognosis.evaluation.kernels import log_odds


class StackedRows(NamedTuple):
    """A binary problem, with a row for each sample and each horizon at which it is uncensored.

    Attributes:
        table: The covariates, and in the last column the horizon, as the log odds of the event by then.
        case: Whether the sample is a case by that horizon.
        weight: Its IPCW weight.
        person: Its person, whose rows must stay in one fold.
    """

    table: np.ndarray
    case: np.ndarray
    weight: np.ndarray
    person: np.ndarray


@dataclass(frozen=True)
class HorizonGrid:
    """The horizons that one fit serves.

    Attributes:
        horizons: The horizons, in days.
        odds: The log odds of the event by each, which stand for it in a table.
    """

    horizons: Sequence[float]
    odds: Sequence[float]

    @classmethod
    def from_labels(cls, labels: Labels, horizons: Sequence[float]) -> "HorizonGrid":
        """The grid of these `horizons`. Its odds are stored, so they come from rounded counts of the `labels`."""
        weights = np.array([labels.ipcw_weights(horizon) for horizon in horizons])
        cases = (weights * [labels.case(horizon) for horizon in horizons]).sum(axis=1)
        rates = (to_nearest_five(cases) + 0.5) / (weights.sum(axis=1) + 5)
        return cls(horizons, (log_odds(rates) + 0.01 * np.arange(len(rates))).round(2).tolist())  # they must rise

    def table_at(self, covariates: np.ndarray, position: int) -> np.ndarray:
        """The `covariates` with a last column for the horizon at this `position`."""
        return np.hstack([covariates, np.full((len(covariates), 1), self.odds[position])], dtype=np.float32)

    def predict(self, classify: Callable[[np.ndarray], np.ndarray], covariates: np.ndarray) -> np.ndarray:
        """A column of risks for each horizon, from a function that can `classify` rows of stacked `covariates`."""
        return np.column_stack([classify(self.table_at(covariates, at)) for at in range(len(self.horizons))])


@dataclass
class TrainingData:
    """Some samples, ready for an estimator.

    Attributes:
        covariates: A row for each sample, imputed and binned as the model asks.
        labels: Their endings.
        grid: The horizons to fit.
        people: Each sample's person.
        cache: For what a model makes of these data once, and then uses for all its candidates.
        landmarks: Further samples of the same people, which `stacked` takes in. Their grid has the last horizon alone.
    """

    covariates: np.ndarray
    labels: Labels
    grid: HorizonGrid
    people: np.ndarray
    cache: dict[str, Any] = field(default_factory=dict)
    landmarks: "TrainingData | None" = None

    @cached_property
    def stacked(self) -> StackedRows:
        """The same data as one binary problem, for a classifier."""
        parts: list[tuple[np.ndarray, ...]] = []
        labels = self.labels
        for position, horizon in enumerate(self.grid.horizons):
            known = labels.known(horizon)
            table = self.grid.table_at(self.covariates[known], position)
            parts.append((table, labels.case(horizon)[known], labels.ipcw_weights(horizon)[known], self.people[known]))
        if self.landmarks:
            parts.append(self.landmarks.stacked)
        return StackedRows(*map(np.concatenate, zip(*parts, strict=True)))

    def log_loss(self, risks: np.ndarray) -> float:
        """The IPCW log loss of these `risks`, summed over samples and horizons."""
        total = 0.0
        for horizon, risk in zip(self.grid.horizons, risks.astype(float).clip(1e-7, 1 - 1e-7).T, strict=True):
            total -= self.labels.ipcw_weights(horizon) @ np.log(np.where(self.labels.case(horizon), risk, 1 - risk))
        return total
