"""The tabular models: features, imputation, a search nested in the development set, and a final fit."""

import json
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from omop_prognosis import SMALLEST_COUNT, Explanation, FeatureSet, Fitted, Folders, Labels, Model, Task, Timelines
from omop_prognosis_tabular.binning import bin_edges, binned, describes_many
from omop_prognosis_tabular.imputation import Imputation, Imputer
from omop_prognosis_tabular.learners import Learner, Rows, Settings
from omop_prognosis_tabular.regression import Regression
from omop_prognosis_tabular.search import Problem, cross_validate, inner_folds, with_horizon
from omop_prognosis_tabular.trees import Boosting, Forest

_STATE, _DONORS = "tabular.json", "donors.npy"
_FEWEST_CASES = 2  # so that every inner fold trains on one


def _tables(features: FeatureSet, state: dict[str, Any], timelines: Timelines) -> Iterator[pd.DataFrame]:
    return timelines.map(partial(features.transform, state), features.window)


def _present(table: pd.DataFrame) -> pd.Series:
    return (table.fillna(0) != 0).sum()


def _inputs(imputer: Imputer, edges: list[list[float]] | None, table: np.ndarray) -> np.ndarray:
    """What a learner reads. The flags that imputation adds need no bins."""
    table = imputer.fill(table)
    return table if edges is None else np.hstack([binned(table[:, : len(edges)], edges), table[:, len(edges) :]])


class TabularModel(Model):
    learner: ClassVar[Learner]

    search: Literal["quick", "paper"] = "quick"
    candidates: int | None = Field(None, ge=1)  # at most this many of the search's candidates
    pooled: bool = True  # one fit for all horizons, so that the early ones borrow from the late ones' events
    imputation: Literal["median", "knn"] = "median"

    @property
    def _folds(self) -> int:
        return 10 if self.search == "paper" else 5

    def _candidates(self, seed: int) -> list[Settings]:
        paper = self.search == "paper"
        every = self.learner.paper_candidates(np.random.default_rng(seed)) if paper else self.learner.quick_candidates()
        count = min(self.candidates or len(every), len(every))
        return [every[int((at + 0.5) * len(every) / count)] for at in range(count)]

    def _features(self, task: Task) -> tuple[dict[str, Any], pd.DataFrame]:
        features = task.study.registry.build("feature set", task.study.design.features)
        state = features.fit(task.timelines if task.may_refit else task.timelines.take(~task.validation))
        return state, pd.concat(_tables(features, state, task.timelines)).astype(np.float32)

    def fit(self, task: Task, folders: Folders) -> np.ndarray:
        state, frame = self._features(task)
        rows = np.flatnonzero(~task.validation | task.may_refit)
        people, labels = task.timelines.samples["person_id"].to_numpy()[rows], task.labels.take(rows)
        once = np.append(people[1:] != people[:-1], True)  # each person's last sample
        frame = frame.iloc[rows, np.flatnonzero(list(map(describes_many, frame.iloc[rows[once]].to_numpy().T)))]
        table = frame.to_numpy()
        edges = list(map(bin_edges, table[once].T)) if self.learner.takes_bins else None
        imputer = Imputer.fit(self.imputation, table, once)
        held_out = np.full((len(task.timelines), len(task.horizons)), np.nan)
        problems, notes = [], []
        for horizons in [task.horizons] if self.pooled else [[horizon] for horizon in task.horizons]:
            if labels.people_by_outcome(horizons[-1], people)[0] < _FEWEST_CASES:
                notes.append(
                    f"No model was fitted for day {horizons[-1]:g}: too few training patients had the event by then."
                )
                continue
            problem = Problem.of(labels, horizons)
            fold = inner_folds(people, labels.case(horizons[-1]), self._folds, task.seed)
            settings, risks = self._search(problem, table, once, edges, labels, fold, task.seed)
            held_out[np.ix_(rows, np.searchsorted(task.horizons, horizons))] = risks
            fit = self.learner.fit(problem.rows(_inputs(imputer, edges, table), labels), settings, task.seed)
            self.learner.save(fit, folders.public / f"fit-{horizons[-1]:g}d.json")
            problems.append(vars(problem))
        present = _present(frame)
        content = {
            "features": task.study.design.features,
            "feature_state": state,
            "columns": frame.columns.tolist(),
            "common": present.index[present >= max(SMALLEST_COUNT, 0.1 * len(frame))].tolist(),
            "imputer": imputer.state,
            "edges": edges,
            "problems": problems,
            "notes": notes,
        }
        (folders.public / _STATE).write_text(json.dumps(content), encoding="utf-8")
        if imputer.donors is not None:
            folders.private.mkdir()
            np.save(folders.private / _DONORS, imputer.donors)
        if not task.may_refit:
            held_out[task.validation] = self.load(folders, task.horizons).predict(task.timelines.take(task.validation))
        return held_out

    def _search(
        self,
        problem: Problem,
        table: np.ndarray,
        once: np.ndarray,
        edges: list[list[float]] | None,
        labels: Labels,
        fold: np.ndarray,
        seed: int,
    ) -> tuple[Settings, np.ndarray]:
        """The final settings, and each sample's risks from the fold that left it out."""
        left_out: dict[int, np.ndarray] = {}

        def rows_of(number: int) -> tuple[Rows, Rows]:
            outside = fold != number
            inputs = _inputs(Imputer.fit(self.imputation, table[outside], once[outside]), edges, table)
            left_out[number] = inputs[~outside]
            training = problem.rows(inputs[outside], labels.take(outside))
            return training, problem.rows(left_out[number], labels.take(~outside))

        settings, fits = cross_validate(
            self.learner, self._candidates(seed), self._folds, rows_of, self.search == "quick", seed
        )
        risks = np.empty((len(table), len(problem.horizons)))
        for number, fit in enumerate(fits):
            risks[fold == number] = problem.predict(self.learner, fit, left_out[number])
        return self.learner.final_settings(settings, fits), risks

    def load(self, folders: Folders, horizons: Sequence[float]) -> Fitted:
        return FittedTabular(self.learner, folders, horizons)

    def forecast(self, task: Task, fits: int) -> str | None:
        candidates = self._candidates(task.seed)
        if self.search != "paper" or len(candidates) < 20:
            return None
        table = self._features(task)[1].to_numpy()
        problem = Problem.of(task.labels, task.horizons if self.pooled else task.horizons[-1:])
        rows = problem.rows(Imputer.fit("median", table, np.ones(len(table), bool)).fill(table), task.labels)
        tried = candidates[:: len(candidates) // 5]
        self.learner.fit(rows, candidates[0], task.seed)  # imports and binning happen once
        began = time.perf_counter()
        for settings in tried:
            self.learner.fit(rows, settings, task.seed)
        total = fits * len(candidates) * self._folds * (1 if self.pooled else len(task.horizons))
        hours = total * (time.perf_counter() - began) / len(tried) / 3600
        return (
            f"will take about {hours:,.2f} hours on this machine, for {total:,} fits. To make it smaller, add "
            "--set options.{name}.search=quick or --set options.{name}.candidates=10"
        )


class FittedTabular(Fitted):
    def __init__(self, learner: Learner, folders: Folders, horizons: Sequence[float]) -> None:
        self.state = state = json.loads((folders.public / _STATE).read_text(encoding="utf-8"))
        self.learner, self.horizons, self.notes = learner, horizons, state["notes"]
        self.tables = partial(_tables, folders.registry.build("feature set", state["features"]), state["feature_state"])
        donors = np.load(folders.private / _DONORS) if "spreads" in state["imputer"] else None
        self.imputer = Imputer(state["imputer"], donors)
        problems = [Problem(**problem) for problem in state["problems"]]
        self.fits = [
            (problem, learner.load(folders.public / f"fit-{problem.horizons[-1]:g}d.json")) for problem in problems
        ]
        self.inputs = frozenset(column.split()[0] for column in state["columns"] if ":" in column)

    def _inputs(self, frame: pd.DataFrame) -> np.ndarray:
        table = frame[self.state["columns"]].to_numpy(np.float32)
        return _inputs(self.imputer, self.state.get("edges"), table)  # format 1 has no bins

    def predict(self, timelines: Timelines) -> np.ndarray:
        parts = []
        for table in map(self._inputs, self.tables(timelines)):
            parts.append(np.full((len(table), len(self.horizons)), np.nan))
            for problem, fit in self.fits:
                parts[-1][:, np.searchsorted(self.horizons, problem.horizons)] = problem.predict(
                    self.learner, fit, table
                )
        return np.concatenate(parts)

    def missing(self, timelines: Timelines) -> list[str]:
        present = pd.concat(map(_present, self.tables(timelines)), axis=1).sum(axis=1)
        return [column for column in self.state["common"] if ":" not in column and not present[column]]

    def explain(self, timelines: Timelines) -> Explanation | None:
        if not self.fits:
            return None
        problem, fit = self.fits[-1]
        table = self._inputs(pd.concat(self.tables(timelines)))
        weights = self.learner.contributions(fit, with_horizon(table, problem.odds[-1]))[:, :-1]
        sample, column = np.nonzero(weights)
        names = np.array(self.imputer.names(self.state["columns"]), object)
        parts = {
            "sample": sample,
            "feature": names[column],
            "weight": weights[sample, column],
            "value": table[sample, column],
        }
        return Explanation("SHAP", pd.DataFrame(parts))


class Xgboost(TabularModel):
    learner: ClassVar[Learner] = Boosting()
    imputation: Imputation = "none"  # type: ignore[assignment]


class XgboostImputed(TabularModel):
    learner: ClassVar[Learner] = Boosting()


class RandomForest(TabularModel):
    learner: ClassVar[Learner] = Forest()


class Lasso(TabularModel):
    learner: ClassVar[Learner] = Regression(lasso=True)


class Logistic(TabularModel):
    learner: ClassVar[Learner] = Regression(lasso=False)
