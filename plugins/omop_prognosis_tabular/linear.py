"""What the regressions share: standard scores, a fit in JSON, and coefficients in the covariates' own units."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from omop_prognosis import Folders, is_enough, significant
from omop_prognosis.arrays import group_sum_matrix
from omop_prognosis.tabular import TabularModel, TrainingData
from omop_prognosis_tabular.search import Settings

WIDEST_SCORE = 6
_MOST_TERMS, _EVENTS_A_TERM = 30, 5
_UNBOUNDED = 3  # a standard error, for one standard deviation, that only a likelihood with no maximum gives


class LinearModel(TabularModel):
    """A model whose fit is a readable JSON file."""

    def save_estimator(self, fit: Settings, folders: Folders, stem: str) -> None:
        (folders.public / f"{stem}.json").write_text(json.dumps(fit, allow_nan=False), encoding="utf-8")

    def load_estimator(self, folders: Folders, stem: str) -> Settings:
        return json.loads((folders.public / f"{stem}.json").read_text(encoding="utf-8"))


def scaling_of(table: np.ndarray) -> Settings:
    """Each column's `mean` and `spread`. Any near these will do, and exact ones would give sums of patients back."""
    spread = significant(table.std(axis=0, dtype=float), 1)
    spread[spread < 1e-6] = 1
    mean = significant(np.round(table.mean(axis=0, dtype=float) / spread, 1) * spread, 6)
    return {"mean": mean.tolist(), "spread": spread.tolist()}


def standard_scores(scaling: Settings, table: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
    """Of a table that holds these `columns`, cut off at six so that one wild value cannot decide a risk."""
    scores = table - np.array(scaling["mean"])[columns]
    scores /= np.array(scaling["spread"])[columns]
    return scores.clip(-WIDEST_SCORE, WIDEST_SCORE, out=scores)


def count_people(data: TrainingData, rows: np.ndarray) -> int:
    """How many people have a sample at these `rows`."""
    return len(np.unique(data.people[rows]))


def needs_no_penalty(data: TrainingData, event: np.ndarray) -> bool:
    """Whether the columns are few, both to read and for the number of people with the `event`."""
    return data.covariates.shape[1] <= min(_MOST_TERMS, count_people(data, event) / _EVENTS_A_TERM)


def fewest_events(data: TrainingData, event: np.ndarray, column: int) -> int:
    """The people with the `event` among those whom a column sets apart. One with two values sets both sides apart."""
    values = data.covariates[:, column]
    distinct, counts = np.unique(values, return_counts=True)
    apart = values != distinct[counts.argmax()]
    return min(count_people(data, event & side) for side in ([apart, ~apart] if len(distinct) == 2 else [apart]))


def standard_errors(information: np.ndarray, residuals: np.ndarray | None, people: np.ndarray) -> np.ndarray:
    """From the information, or with each row's score `residuals` from the sandwich estimator, clustered by person.

    They are NaN where a coefficient has no finite estimate, for which the sandwich would be narrow and wrong.
    """
    bread = np.linalg.inv(information + 1e-9 * np.eye(len(information)))
    variance = bread.diagonal()
    if residuals is not None:
        distinct, person = np.unique(people, return_inverse=True)
        variance = ((group_sum_matrix(person, len(distinct)) @ residuals @ bread) ** 2).sum(axis=0)
    return np.sqrt(np.where((bread.diagonal() > 0) & (bread.diagonal() < _UNBOUNDED**2), variance, np.nan))


def unit_score(scaling: Settings, data: TrainingData, column: int) -> float:
    """How far one unit moves a column's standard score. The score of a rare yes is cut off, and so moves less."""
    if np.isin(data.covariates[:, column], (0, 1)).all():
        return float(np.ptp(standard_scores(scaling, np.array([0.0, 1.0]), column)))
    return 1 / scaling["spread"][column]


def terms_of(
    scaling: Settings,
    data: TrainingData,
    coefficients: np.ndarray,
    errors: np.ndarray | None = None,
    event: np.ndarray | None = None,
) -> list[Settings]:
    """The `column` and `coefficient` of each term that is not zero, for one unit of its covariate.

    With the standard `errors` of a model of an `event`, each has an `error` too. That is None where the term rests on
    few events: its limits could not be trusted, and their width would give the count back.
    """
    terms = []
    for column in np.flatnonzero(coefficients).tolist():
        unit = unit_score(scaling, data, column)
        term: Settings = {"column": column, "coefficient": float(coefficients[column] * unit)}
        if errors is not None and event is not None:
            is_shown = np.isfinite(errors[column]) and is_enough(fewest_events(data, event, column))
            term["error"] = float(significant(errors[column] * unit, 3)) if is_shown else None
        terms.append(term)
    return terms


def named_terms(terms: Sequence[Settings], names: Sequence[str], ratio: str) -> list[dict[str, Any]]:
    """Stored terms as the rows of `Fitted.coefficients`."""
    rows = []
    for term in terms:
        value, margin = term["coefficient"], float(ndtri(0.975)) * (term.get("error") or np.nan)
        limits = {"low": value - margin, "high": value + margin}
        rows.append({"term": names[term["column"]], "coefficient": value, **limits, "ratio": ratio})
    return rows


def withheld_limits(terms: Sequence[Settings], names: Sequence[str]) -> list[str]:
    """A sentence on the terms that have no limits, although others of their model do."""
    withheld = [names[term["column"]] for term in terms if term.get("error", 0) is None]
    return [f"These terms rest on too few events to have limits: {'; '.join(withheld)}."] if withheld else []
