"""From timelines to the numbers that an estimator reads."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import qr

from omop_prognosis.contract.models import Task
from omop_prognosis.disclosure.quantiles import Histogram
from omop_prognosis.errors import UserError
from omop_prognosis.tabular.binning import binned
from omop_prognosis.tabular.imputation import Imputer


def covariates_of(task: Task) -> tuple[dict[str, Any], pd.DataFrame, dict[str, Any]]:
    """The fitted state of the study's feature set, its table for all the task's samples, and its sparse covariates."""
    features, learnt_from = (
        task.study.features,
        task.timelines if task.may_refit else task.timelines.take(~task.validation),
    )
    state = features.fit(learnt_from)
    table = pd.concat(features.tables(state, task.timelines)).astype(np.float32)
    return state, table, features.sparse_covariates(state, learnt_from)


def with_counts(table: np.ndarray, counts: sparse.csr_array) -> np.ndarray:
    """A table with further columns of counts, as 0, 1, 2 for two or three, 3 for four to seven, and so on.

    That fixed scale needs no bins, and keeps any one patient's count out of the model.
    """
    return np.hstack([table, np.frexp(counts.toarray())[1]], dtype=np.float32) if counts.shape[1] else table


def shareable_columns(people: pd.DataFrame) -> pd.Index:
    """The columns, of a table with a row for each person, that do not describe a mere handful."""
    histograms = map(Histogram.from_values, people.to_numpy().T)
    return people.columns[[histogram.describes_enough(len(people)) for histogram in histograms]]


def notes_on_named(table: pd.DataFrame, named: Collection[str], kept: Collection[str]) -> list[str]:
    """A sentence on the columns that the study `named`, and that are not `kept`. One with no value is a mistake."""
    if empty := [column for column in named if table[column].isna().all()]:
        raise UserError(
            f"No training patient has a value for the predictor '{empty[0]}'. If it is a concept set and no lab, write "
            '{ concept_set = "NAME" }. Otherwise map its codes and units in the site file, or leave it out.'
        )
    lost = "; ".join(column for column in named if column not in kept)
    if lost and not len(kept):
        raise UserError(f"Too few training patients differ from the rest in any predictor ({lost}). Name others.")
    return [f"These predictors were left out, since too few patients differ from the rest: {lost}."] if lost else []


def independent_columns(table: np.ndarray) -> np.ndarray:
    """Leave out the columns that follow from others, such as a lab's change. With them, a regression needs a penalty.

    Args:
        table: Covariates with nothing missing.

    Returns:
        The positions of the columns to keep. A constant column is not one.
    """
    centred = table - table.mean(axis=0, dtype=float)
    triangle, order = qr(centred / np.linalg.norm(centred, axis=0).clip(min=1e-12), mode="r", pivoting=True)
    return np.sort(order[: np.count_nonzero(np.abs(triangle.diagonal()) > 1e-4)])


def people_with(table: pd.DataFrame) -> pd.Series:
    """For each column, how many rows are neither zero nor missing."""
    return (table.fillna(0) != 0).sum()


@dataclass(frozen=True)
class Preprocessing:
    """Imputation and then, where there are `edges`, binning."""

    imputer: Imputer
    edges: list[list[float]] | None

    def transform(self, table: np.ndarray) -> np.ndarray:
        """What an estimator reads. The flags that imputation adds need no bins."""
        table = self.imputer.fill(table)
        if self.edges is None:
            return table
        return np.hstack([binned(table[:, : len(self.edges)], self.edges), table[:, len(self.edges) :]])
