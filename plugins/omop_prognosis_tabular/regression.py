"""Logistic regression, with or without a lasso penalty."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import expit

from omop_prognosis.tabular import HorizonGrid, TrainingData, independent_columns
from omop_prognosis_tabular.linear import (
    LinearModel,
    named_terms,
    needs_no_penalty,
    scaling_of,
    standard_errors,
    standard_scores,
    terms_of,
    withheld_limits,
)
from omop_prognosis_tabular.search import SearchedModel, Settings


class _Regression(SearchedModel, LinearModel):
    """On standard scores, with the horizon as one more term."""

    solver: ClassVar[Settings]

    def fit_estimator(
        self, data: TrainingData, settings: Settings, seed: int, held_out: TrainingData | None
    ) -> Settings:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        rows = data.stacked
        fit = scaling_of(rows.table)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # separable data have no optimum
            found = LogisticRegression(C=settings["C"], random_state=seed, **self.solver)
            found.fit(standard_scores(fit, rows.table), rows.case, rows.weight)
        fit |= {"coefficients": found.coef_[0].tolist(), "intercept": float(found.intercept_[0])}
        return fit if held_out else fit | {"terms": self._terms(fit, data)}

    @abstractmethod
    def _terms(self, fit: Settings, data: TrainingData) -> list[Settings]:
        """What `terms_of` gives for the coefficients that are worth reading."""

    def coefficients_of(self, fit: Settings, names: Sequence[str]) -> list[dict[str, Any]]:
        return named_terms(fit.get("terms", []), names, "odds ratio")  # bundles up to format 3 have none

    def notes_on(self, fit: Settings, names: Sequence[str]) -> list[str]:
        return withheld_limits(fit.get("terms", []), names)

    def shap_values(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return standard_scores(fit, table) * np.array(fit["coefficients"])

    def _risks(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return expit(self.shap_values(fit, table).sum(axis=1) + fit["intercept"])

    def predict_risks(self, fit: Settings, covariates: np.ndarray, grid: HorizonGrid) -> np.ndarray:
        return grid.predict(lambda table: self._risks(fit, table), covariates)


class Lasso(_Regression):
    """Logistic regression with a lasso penalty, whose strength the search chooses."""

    solver: ClassVar[Settings] = {"l1_ratio": 1, "solver": "liblinear", "intercept_scaling": 10, "tol": 1e-3}

    def quick_candidates(self) -> list[Settings]:
        return [{"C": strength} for strength in np.geomspace(0.005, 0.5, 6).tolist()]

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return [{"C": strength} for strength in np.geomspace(0.001, 100, 100).tolist()]

    def _terms(self, fit: Settings, data: TrainingData) -> list[Settings]:
        return terms_of(fit, data, np.array(fit["coefficients"][:-1]))


class Logistic(_Regression):
    """Logistic regression with no penalty, which suits small feature sets only."""

    solver: ClassVar[Settings] = {"max_iter": 300}

    max_screened: int = Field(0, ge=0, le=5000)
    """The most sparse covariates to keep. With no penalty, it takes none by default."""

    def quick_candidates(self) -> list[Settings]:
        return [{"C": np.inf}]

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return self.quick_candidates()

    def _terms(self, fit: Settings, data: TrainingData) -> list[Settings]:
        """None where the columns are too many, or follow from each other, since any split between them would do."""
        case, count = data.labels.case(data.grid.horizons[-1]), data.covariates.shape[1]
        if not needs_no_penalty(data, case) or len(independent_columns(data.covariates)) < count:
            return []
        rows = data.stacked
        risk, scores = self._risks(fit, rows.table), standard_scores(fit, rows.table)
        design = np.column_stack([scores if len(data.grid.horizons) > 1 else scores[:, :-1], np.ones(len(risk))])
        information = design.T @ (design * (rows.weight * risk * (1 - risk))[:, None])
        errors = standard_errors(information, design * (rows.weight * (rows.case - risk))[:, None], rows.person)
        return terms_of(fit, data, np.array(fit["coefficients"][:-1]), errors[:count], case)
