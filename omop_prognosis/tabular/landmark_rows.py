"""The covariates of landmark samples, for a tabular model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from omop_prognosis.contract.labels import Labels
from omop_prognosis.contract.models import Task
from omop_prognosis.tabular.data import HorizonGrid, TrainingData
from omop_prognosis.tabular.preprocessing import Preprocessing, with_counts
from omop_prognosis.timeline.landmarks import landmarks


@dataclass(frozen=True)
class LandmarkRows:
    """Before any preprocessing, which each fold fits to the cohort's own samples."""

    table: np.ndarray
    counts: sparse.csr_array
    labels: Labels
    people: np.ndarray

    @classmethod
    def from_task(
        cls, task: Task, most: int, state: Mapping[str, Any], columns: Sequence[str], covariates: Sequence[Any]
    ) -> "LandmarkRows | None":
        """With these `columns` of the feature set and these sparse `covariates`. None if there are no such samples."""
        if most <= 0:
            return None
        (timelines, labels), features = landmarks(task, most), task.study.features
        if not labels.event.any():
            return None
        table = np.vstack([frame[columns].to_numpy(np.float32) for frame in features.tables(state, timelines)])
        counts = features.sparse_table(covariates, timelines) if covariates else sparse.csr_array((len(table), 0))
        return cls(table, counts, labels, timelines.samples["person_id"].to_numpy())

    def added_to(self, data: TrainingData, preprocessing: Preprocessing, screened: np.ndarray) -> TrainingData:
        """`data` with the landmarks of its own people. One row each, at the last horizon, keeps the fit quick."""
        rows = np.flatnonzero(np.isin(self.people, data.people))
        if not len(rows):
            return data
        table = with_counts(preprocessing.transform(self.table[rows]), self.counts[rows][:, screened])
        grid = HorizonGrid(data.grid.horizons[-1:], data.grid.odds[-1:])
        later = TrainingData(table, self.labels.take(rows), grid, self.people[rows])
        return TrainingData(data.covariates, data.labels, data.grid, data.people, landmarks=later)
