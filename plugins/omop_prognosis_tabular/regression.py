"""Logistic regression, with or without a lasso penalty."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from omop_prognosis import significant
from omop_prognosis_tabular.learners import Learner, Rows, Settings

_WIDEST_SCORE = 6


@dataclass(frozen=True)
class Regression(Learner):
    """Logistic regression on standard scores, cut off at six so that one wild value cannot decide a risk."""

    lasso: bool

    def _strengths(self, count: int, least: float, most: float) -> list[Settings]:
        return (
            [{"C": float(strength)} for strength in np.geomspace(least, most, count)] if self.lasso else [{"C": np.inf}]
        )

    def quick_candidates(self) -> list[Settings]:
        return self._strengths(6, 0.005, 0.5)

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return self._strengths(100, 0.001, 100)

    def fit(self, rows: Rows, settings: Settings, seed: int, held_out: Rows | None = None) -> Settings:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        # Any centre and scale near these will do, and exact ones would give counts and sums of patients back.
        spread = significant(rows.table.std(axis=0, dtype=float), 1)
        spread[spread < 1e-6] = 1
        mean = significant(np.round(rows.table.mean(axis=0, dtype=float) / spread, 1) * spread, 6)
        fit: Settings = {"mean": mean.tolist(), "spread": spread.tolist()}
        solver = (
            {"l1_ratio": 1, "solver": "liblinear", "intercept_scaling": 10, "tol": 1e-3}
            if self.lasso
            else {"max_iter": 300}
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # separable data have no optimum
            found = LogisticRegression(C=settings["C"], random_state=seed, **solver)
            found.fit(self._scores(fit, rows.table), rows.case, rows.weight)
        return fit | {"coefficients": found.coef_[0].tolist(), "intercept": float(found.intercept_[0])}

    def _scores(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return ((table - np.array(fit["mean"])) / np.array(fit["spread"])).clip(-_WIDEST_SCORE, _WIDEST_SCORE)

    def contributions(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return self._scores(fit, table) * np.array(fit["coefficients"])

    def predict(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return expit(self.contributions(fit, table).sum(axis=1) + fit["intercept"])

    def save(self, fit: Settings, path: Path) -> None:
        path.write_text(json.dumps(fit), encoding="utf-8")

    def load(self, path: Path) -> Settings:
        return json.loads(path.read_text(encoding="utf-8"))
