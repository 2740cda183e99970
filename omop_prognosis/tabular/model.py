"""The base of models over covariates: imputation, a search nested in the development set, a final fit, and saving."""

import json
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field
from scipy import sparse

from omop_prognosis.contract.codes import Covariate
from omop_prognosis.contract.models import Explanation, Fitted, Folders, Model, Task
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.disclosure.counts import is_enough
from omop_prognosis.labelling.splits import hash_uniform
from omop_prognosis.tabular.binning import bin_edges
from omop_prognosis.tabular.data import HorizonGrid, TrainingData
from omop_prognosis.tabular.imputation import Imputer
from omop_prognosis.tabular.landmark_rows import LandmarkRows
from omop_prognosis.tabular.preprocessing import (
    Preprocessing,
    covariates_of,
    notes_on_named,
    people_with,
    shareable_columns,
    with_counts,
)
from omop_prognosis.tabular.screening import Screening
from omop_prognosis.tabular.search import Settings, Trial, best_candidate, inner_folds

_STATE, _DONORS = "tabular.json", "donors.npy"
_FEWEST_CASES = 2  # so that every inner fold trains on one
_LANDMARKS = {
    True: "It also learnt from landmarks, which lowered its cross-validated loss up to day {:g}.",
    False: "Landmarks did not lower its cross-validated loss up to day {:g}, and were dropped.",
}


class TabularModel(Model):
    """The base of a model over the study's feature set. For a scikit-learn estimator, use `SklearnModel`.

    A subclass says how to fit, predict, save and load one estimator. The core does the rest.
    """

    pooled: bool = True
    """Whether one fit serves all horizons, so that the early ones borrow from the late ones' events."""
    imputation: Literal["none", "median", "knn"] = "median"
    """Medians with flags for what was missing, the 5 nearest neighbours, or none."""
    max_screened: int = Field(200, ge=0, le=5000)
    """The most sparse covariates to keep, of those that screening finds to go with the outcome."""
    as_in_format_2: ClassVar[Mapping[str, Any]] = {"max_screened": 0}

    @abstractmethod
    def fit_estimator(self, data: TrainingData, settings: Settings, seed: int, held_out: TrainingData | None) -> Any:
        """Fit one estimator.

        Args:
            data: The samples to learn from.
            settings: A candidate of `search_space`, or what `final_settings` gave.
            seed: The study's seed.
            held_out: The samples that this fold leaves out, for early stopping. The final fit has none.

        Returns:
            The fit, in any form that the other methods take.
        """

    @abstractmethod
    def predict_risks(self, fit: Any, covariates: np.ndarray, grid: HorizonGrid) -> np.ndarray:
        """The risks from a `fit`, with a row for each of the `covariates` and a column a horizon of the `grid`."""

    @abstractmethod
    def save_estimator(self, fit: Any, folders: Folders, stem: str) -> None:
        """Write a `fit` into the `folders`, to a file whose name starts with `stem`."""

    @abstractmethod
    def load_estimator(self, folders: Folders, stem: str) -> Any:
        """Return the fit that `save_estimator` wrote to these `folders` under this `stem`."""

    def search_space(self, seed: int) -> list[Settings]:
        """The candidate settings, of which the least held-out log loss wins. Draw any at random with the `seed`."""
        return [{}]

    def search_space_for(self, data: TrainingData, seed: int) -> list[Settings]:
        """The candidates for these `data`, where they depend on the numbers of columns and events."""
        return self.search_space(seed)

    def final_settings(self, settings: Settings, fits: Sequence[Any]) -> Settings:
        """The settings for the fit to all samples, given the winning `settings` and their `fits` in the folds."""
        return settings

    def shap_values(self, fit: Any, table: np.ndarray) -> np.ndarray | None:
        """The SHAP values of a `fit` for a stacked `table`, with a column for each of its own, if it has any."""
        return None

    def coefficients_of(self, fit: Any, names: Sequence[str]) -> list[dict[str, Any]]:
        """The rows of `Fitted.coefficients` for a `fit` whose covariates have these `names`, if it is a regression."""
        return []

    def notes_on(self, fit: Any, names: Sequence[str]) -> list[str]:
        """Sentences for the report and the card, about a `fit` whose covariates have these `names`."""
        return []

    @property
    def reads_bins(self) -> bool:
        """Whether it is given the number of each value's bin, as trees should be, in place of the value."""
        return False

    @property
    def search_folds(self) -> int:
        """The number of inner folds."""
        return 5

    @property
    def successive_halving(self) -> bool:
        """Whether the worse half of the candidates is dropped after each inner fold."""
        return True

    @property
    def samples_with_landmarks(self) -> int:
        """Landmarks may top the training samples up to about this many. They reach only `TrainingData.stacked`."""
        return 0

    @property
    def pretrains(self) -> bool:
        return self.samples_with_landmarks > 0

    def fit(self, task: Task, folders: Folders) -> np.ndarray:
        state, frame, offered = covariates_of(task)
        rows = np.flatnonzero(~task.validation | task.may_refit)
        people, labels = task.timelines.samples["person_id"].to_numpy()[rows], task.labels.take(rows)
        once = np.append(people[1:] != people[:-1], True)  # each person's last sample
        frame = frame.iloc[rows]
        kept = shareable_columns(frame[once])
        notes = notes_on_named(frame, task.study.features.sources(state), kept)
        frame = frame[kept]
        table = frame.to_numpy()
        edges = list(map(bin_edges, table[once].T)) if self.reads_bins else None
        whole = Preprocessing(Imputer.fit(self.imputation, table, once), edges)
        covariates = list(offered.values()) if self.max_screened else []
        screening = self._screening(task, covariates, rows)
        later = LandmarkRows.from_task(task, self.samples_with_landmarks - len(rows), state, kept, covariates)
        screened = screening.chosen(labels, task.horizons[-1], np.ones(len(rows), bool))
        final = with_counts(whole.transform(table), screening.counts[:, screened])
        out_of_fold = np.full((len(task.timelines), len(task.horizons)), np.nan)
        grids = []
        for horizons in [task.horizons] if self.pooled else [[horizon] for horizon in task.horizons]:
            last = horizons[-1]
            if labels.people_by_outcome(last, people)[0] < _FEWEST_CASES:
                notes.append(f"No model was fitted for day {last:g}: too few training patients had the event by then.")
                continue
            raw = TrainingData(table, labels, HorizonGrid.from_labels(labels, horizons), people)
            fold = inner_folds(people, labels.case(last), self.search_folds, task.seed)
            folds = partial(self._folds, raw, screening, fold, once, edges, task.seed)
            everyone = replace(raw, covariates=final)
            candidates = self.search_space_for(everyone, task.seed)
            settings, trials = best_candidate(candidates, folds, self.successive_halving)
            if later:
                tried = [try_settings(settings) for try_settings in folds(later)]
                if helped := sum(trial.loss for trial in tried) < sum(trial.loss for trial in trials):
                    trials, everyone = tried, later.added_to(everyone, whole, screened)
                notes.append(_LANDMARKS[helped].format(last))
            for number, trial in enumerate(trials):
                out_of_fold[np.ix_(rows[fold == number], np.searchsorted(task.horizons, horizons))] = trial.risks
            settings = self.final_settings(settings, [trial.fit for trial in trials])
            fit = self.fit_estimator(everyone, settings, task.seed, None)
            self.save_estimator(fit, folders, _stem(raw.grid))
            grids.append(vars(raw.grid))
        present, names = people_with(frame), list(offered)
        content = {
            "features": task.study.design.features,
            "feature_state": state,
            "columns": frame.columns.tolist(),
            "common": present.index[is_enough(present) & (present >= 0.1 * len(frame))].tolist(),
            "imputer": whole.imputer.state,
            "edges": edges,
            "screened": {names[column]: offered[names[column]] for column in screened},
            "problems": grids,
            "notes": notes,
        }
        (folders.public / _STATE).write_text(json.dumps(content), encoding="utf-8")
        if whole.imputer.donors is not None:
            folders.private.mkdir(exist_ok=True)
            np.save(folders.private / _DONORS, whole.imputer.donors)
        if not task.may_refit:
            fitted = self.load(folders, task.horizons)
            out_of_fold[task.validation] = fitted.predict(task.timelines.take(task.validation))
        return out_of_fold

    def _screening(self, task: Task, covariates: Sequence[Any], rows: np.ndarray) -> Screening:
        counts, samples = sparse.csr_array((len(rows), 0)), task.timelines.samples.iloc[rows]
        if covariates:
            counts = task.study.features.sparse_table(covariates, task.timelines.take(rows))
        draw = pd.Series(hash_uniform((samples["person_id"] ^ samples["cutoff_time"]).to_numpy(), task.seed))
        tested = draw.groupby(samples["person_id"].to_numpy()).rank(method="first") == 1
        return Screening(counts, tested.to_numpy(), self.max_screened)

    def _folds(
        self,
        raw: TrainingData,
        screening: Screening,
        fold: np.ndarray,
        once: np.ndarray,
        edges: list[list[float]] | None,
        seed: int,
        later: LandmarkRows | None = None,
    ) -> Iterator[Callable[[Settings], Trial]]:
        """For each inner fold, a function that tries a candidate on it. Imputation and screening stay inside it."""
        for inside in (fold != number for number in range(self.search_folds)):
            preprocessing = Preprocessing(Imputer.fit(self.imputation, raw.covariates[inside], once[inside]), edges)
            screened = screening.chosen(raw.labels, raw.grid.horizons[-1], inside)
            table = with_counts(preprocessing.transform(raw.covariates), screening.counts[:, screened])
            training, held_out = (
                TrainingData(table[rows], raw.labels.take(rows), raw.grid, raw.people[rows])
                for rows in (inside, ~inside)
            )
            if later:
                training = later.added_to(training, preprocessing, screened)
            yield partial(self._trial, seed, training, held_out)

    def _trial(self, seed: int, training: TrainingData, held_out: TrainingData, settings: Settings) -> Trial:
        fit = self.fit_estimator(training, settings, seed, held_out)
        risks = self.predict_risks(fit, held_out.covariates, held_out.grid)
        return Trial(fit, risks, held_out.log_loss(risks))

    def load(self, folders: Folders, horizons: Sequence[float]) -> Fitted:
        return FittedTabular(self, folders, horizons)

    def search_seconds(self, task: Task) -> float:
        """About how long a search without halving would take on a `task`, from the time of five of its fits."""
        candidates, table = self.search_space(task.seed), covariates_of(task)[1].to_numpy()
        grid = HorizonGrid.from_labels(task.labels, task.horizons if self.pooled else task.horizons[-1:])
        people = task.timelines.samples["person_id"].to_numpy()
        data = TrainingData(
            Imputer.fit("median", table, np.ones(len(table), bool)).fill(table), task.labels, grid, people
        )
        tried = candidates[:: max(len(candidates) // 5, 1)]
        self.fit_estimator(data, candidates[0], task.seed, None)  # imports and binning happen once
        began = time.perf_counter()
        for settings in tried:
            self.fit_estimator(data, settings, task.seed, None)
        fits = len(candidates) * self.search_folds * (1 if self.pooled else len(task.horizons))
        return fits * (time.perf_counter() - began) / len(tried)


def _stem(grid: HorizonGrid) -> str:
    return f"fit-{grid.horizons[-1]:g}d"


class FittedTabular(Fitted):
    """A saved `TabularModel`."""

    def __init__(self, model: TabularModel, folders: Folders, horizons: Sequence[float]) -> None:
        state = json.loads((folders.public / _STATE).read_text(encoding="utf-8"))
        self.model, self.horizons, self.notes, self.columns = model, horizons, state["notes"], state["columns"]
        self.features, self.screened = (
            folders.registry.build("feature set", state["features"]),
            state.get("screened", {}),
        )
        self.tables = partial(self.features.tables, state["feature_state"])
        donors = np.load(folders.private / _DONORS) if "spreads" in state["imputer"] else None
        self.preprocessing = Preprocessing(Imputer(state["imputer"], donors), state.get("edges"))  # format 1 has none
        grids = [HorizonGrid(**grid) for grid in state["problems"]]
        self.fits = [(grid, model.load_estimator(folders, _stem(grid))) for grid in grids]
        if not self.features.window.ancestors:  # or any code could count in any column
            sources = self.features.sources(state["feature_state"])
            names = (name for column in (*self.columns, *self.screened) for name in sources.get(column, [column]))
            self.inputs = frozenset(code.name for code, _label in map(Covariate.from_name, names) if code)
        self._common = [label for code, label in map(Covariate.from_name, state["common"]) if not code]
        self._names = [*self.preprocessing.imputer.names(self.columns), *self.screened]
        if self.fits:
            self._describe(*self.fits[-1])

    def _describe(self, grid: HorizonGrid, fit: Any) -> None:
        self.coefficients = self.model.coefficients_of(fit, self._names)
        self.notes = [*self.notes, *self.model.notes_on(fit, self._names)]
        if any(row["term"] in self.screened and not np.isnan(row["low"]) for row in self.coefficients):
            self.coefficients = [{**row, "low": np.nan, "high": np.nan} for row in self.coefficients]
            self.notes.append(
                "Screening chose some terms by the outcome. Limits would be too narrow, so none is given."
            )
        if self.coefficients and len(self.fits) > 1:
            self.notes.append(f"Its coefficients are those of the fit for day {grid.horizons[-1]:g}.")

    def _covariates(self, timelines: Timelines) -> Iterator[np.ndarray]:
        counts, done = sparse.csr_array((len(timelines), 0)), 0
        if self.screened:
            counts = self.features.sparse_table(list(self.screened.values()), timelines)
        for frame in self.tables(timelines):
            table = self.preprocessing.transform(frame[self.columns].to_numpy(np.float32))
            yield with_counts(table, counts[done : (done := done + len(frame))])

    def predict(self, timelines: Timelines) -> np.ndarray:
        parts = []
        for table in self._covariates(timelines):
            parts.append(np.full((len(table), len(self.horizons)), np.nan))
            for grid, fit in self.fits:
                parts[-1][:, np.searchsorted(self.horizons, grid.horizons)] = self.model.predict_risks(fit, table, grid)
        return np.concatenate(parts)

    def missing(self, timelines: Timelines) -> list[str]:
        present = pd.concat(map(people_with, self.tables(timelines)), axis=1).sum(axis=1)
        return [column for column in self._common if not present[column]]

    def explain(self, timelines: Timelines) -> Explanation | None:
        if not self.fits:
            return None
        grid, fit = self.fits[-1]
        table = np.concatenate(list(self._covariates(timelines)))
        if (weights := self.model.shap_values(fit, grid.table_at(table, -1))) is None:
            return None
        sample, column = cells = np.nonzero(weights[:, :-1])
        names = np.array(self._names, object)
        parts = {"sample": sample, "feature": names[column], "weight": weights[cells], "value": table[cells]}
        return Explanation("SHAP", pd.DataFrame(parts))
