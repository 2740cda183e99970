"""Chooses a learner's settings by cross-validation inside the development set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from omop_prognosis import Labels, log_odds, lottery, to_nearest_five
from omop_prognosis_tabular.learners import Learner, Rows, Settings


def inner_folds(person_ids: np.ndarray, case: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """A fold for each sample: by person, with the cases dealt out evenly."""
    people, person = np.unique(person_ids, return_inverse=True)
    order = np.lexsort([lottery(people, seed, draw=2), np.bincount(person, case) > 0])
    return (np.argsort(order) % folds)[person]


def with_horizon(table: np.ndarray, odds: float) -> np.ndarray:
    return np.hstack([table, np.full((len(table), 1), odds)], dtype=np.float32)


@dataclass(frozen=True)
class Problem:
    """Horizons that one fit serves. Each sample gives it a row for each horizon at which its outcome is known."""

    horizons: Sequence[float]
    odds: Sequence[float]

    @classmethod
    def of(cls, labels: Labels, horizons: Sequence[float]) -> "Problem":
        """The odds are stored, so they come from counts to the nearest five. They still rise with the horizon."""
        weights = np.array([labels.weights(horizon) for horizon in horizons])
        cases = (weights * [labels.case(horizon) for horizon in horizons]).sum(axis=1)
        rates = (to_nearest_five(cases) + 0.5) / (weights.sum(axis=1) + 5)
        return cls(horizons, (log_odds(rates) + 0.01 * np.arange(len(rates))).round(2).tolist())

    def rows(self, table: np.ndarray, labels: Labels) -> Rows:
        parts = []
        for horizon, odds in zip(self.horizons, self.odds, strict=True):
            known = labels.known(horizon)
            parts.append(
                (with_horizon(table[known], odds), labels.case(horizon)[known], labels.weights(horizon)[known])
            )
        return Rows(*map(np.concatenate, zip(*parts, strict=True)))

    def predict(self, learner: Learner, fit: Any, table: np.ndarray) -> np.ndarray:
        return np.column_stack([learner.predict(fit, with_horizon(table, odds)) for odds in self.odds])


def cross_validate(
    learner: Learner,
    candidates: list[Settings],
    folds: int,
    rows_of: Callable[[int], tuple[Rows, Rows]],
    race: bool,
    seed: int,
) -> tuple[Settings, list[Any]]:
    """The settings with the least held-out log loss, and their fit in each fold.

    A `race` halves the field at each fold.
    """
    losses: dict[int, float] = dict.fromkeys(range(len(candidates)), 0.0)
    fits: dict[int, list[Any]] = {number: [] for number in losses}
    for fold in range(folds):
        training, held_out = rows_of(fold)
        for number in losses:
            fit = learner.fit(training, candidates[number], seed, held_out)
            risk = learner.predict(fit, held_out.table).astype(float).clip(1e-7, 1 - 1e-7)
            losses[number] -= held_out.weight @ np.log(np.where(held_out.case, risk, 1 - risk))
            if race:
                fits[number].append(fit)
        ranked = sorted(losses, key=losses.__getitem__)
        losses = {number: losses[number] for number in ranked[: (len(ranked) + 1) // 2 if race else None]}
    best = ranked[0]
    # Thousands of candidates' fits would not fit in memory, so a full search fits its winner again.
    return (
        (candidates[best], fits[best])
        if race
        else cross_validate(learner, [candidates[best]], folds, rows_of, True, seed)
    )
