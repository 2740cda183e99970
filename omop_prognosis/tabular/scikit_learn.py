"""Any scikit-learn classifier or survival estimator as a model."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter

from omop_prognosis.contract.models import Folders, Task
from omop_prognosis.disclosure.counts import min_cell_count
from omop_prognosis.errors import UserError
from omop_prognosis.tabular import persistence
from omop_prognosis.tabular.data import HorizonGrid, StackedRows, TrainingData
from omop_prognosis.tabular.model import TabularModel
from omop_prognosis.tabular.preprocessing import independent_columns
from omop_prognosis.tabular.search import Settings, inner_folds

_TREES = ("sklearn.tree", "sklearn.ensemble", "sksurv.tree", "sksurv.ensemble", "xgboost", "lightgbm")
_TIME_STEPS = 50


class SklearnModel(TabularModel):
    """The base of a model that is a scikit-learn classifier or survival estimator. A subclass needs `estimator`.

    A classifier learns from samples stacked by horizon, with IPCW weights. Any other estimator is fitted as in
    scikit-survival, to an array of (event, time). It takes competing events for censoring, and the core then
    calibrates it to the observed cumulative incidence.

    A tree's `min_samples_leaf` is raised, if need be, until every leaf holds the minimum cell count of samples.

    Examples:
        >>> from sklearn.ensemble import ExtraTreesClassifier
        >>> class ExtraTrees(SklearnModel):
        ...     trees: int = 200
        ...     def estimator(self):
        ...         return ExtraTreesClassifier(self.trees, min_samples_leaf=10)
        >>> ExtraTrees(trees=50).reads_bins
        True
    """

    holds_no_rows: ClassVar[bool] = False
    """Set it if the fitted estimator keeps nothing of single patients, although the core cannot tell so itself.

    The core can tell for linear models, boosting, classification forests and neural networks.
    Any other stays in the run's `patients/` folder.
    """

    @abstractmethod
    def estimator(self) -> Any:
        """An unfitted estimator or pipeline. Each candidate of `search_space` is passed to its `set_params`."""

    @property
    def reads_bins(self) -> bool:
        return any(type(part).__module__.startswith(_TREES) for part in persistence.parts_of(self.estimator()))

    @property
    def needs_calibration(self) -> bool:
        return not is_classifier(self.estimator())

    def fit(self, task: Task, folders: Folders) -> np.ndarray:
        estimator = self.estimator()
        if not hasattr(estimator, "get_params") or is_regressor(estimator):
            raise UserError(
                f"{type(self).__name__}.estimator must give a scikit-learn classifier or survival estimator."
            )
        persistence.require_storable(estimator)
        return super().fit(task, folders)

    def fit_estimator(self, data: TrainingData, settings: Settings, seed: int, held_out: TrainingData | None) -> Any:
        estimator = clone(self.estimator()).set_params(**settings)
        _seed_and_widen_leaves(estimator, seed, len(data.grid.horizons) if is_classifier(estimator) else 1)
        columns = np.arange(data.covariates.shape[1])
        with _reporting(estimator):
            if is_classifier(estimator):
                _fit_weighted(estimator, data.stacked, seed)
                gives_risks = hasattr(estimator, "predict_proba")
            else:
                columns = columns if self.reads_bins else independent_columns(data.covariates)
                estimator.fit(data.covariates[:, columns].astype(float), _survival_outcomes(data))
                gives_risks = _gives_curves(estimator, data.covariates[:1, columns])
            fit = {"estimator": estimator, "columns": columns.tolist(), "link": None}
            if not gives_risks:  # it only ranks, so a logistic regression turns its scores into risks
                fit["link"] = Pipeline([("scale", StandardScaler()), ("fit", LogisticRegression())])
                _fit_weighted(fit["link"], data.stacked._replace(table=_scores(fit, data.stacked.table)), seed)
        return fit, len(data.stacked.case if is_classifier(estimator) else data.labels)

    def predict_risks(self, fit: Any, covariates: np.ndarray, grid: HorizonGrid) -> np.ndarray:
        parts, _rows = fit
        estimator, link = parts["estimator"], parts["link"]
        with _reporting(estimator):
            if link is not None:
                return grid.predict(lambda table: link.predict_proba(_scores(parts, table))[:, 1], covariates)
            if is_classifier(estimator):
                return grid.predict(lambda table: estimator.predict_proba(table.astype(float))[:, 1], covariates)
            curves = estimator.predict_survival_function(covariates[:, parts["columns"]].astype(float))
        survival = [np.append(1, curve.y)[np.searchsorted(curve.x, grid.horizons, "right")] for curve in curves]
        return (1 - np.array(survival)).clip(0, 1)

    def save_estimator(self, fit: Any, folders: Folders, stem: str) -> None:
        parts, rows = fit
        content = persistence.dumps(parts)
        folder = folders.public if self.holds_no_rows or persistence.holds_no_rows(content, rows) else folders.private
        folder.mkdir(exist_ok=True)
        (folder / f"{stem}.skops").write_bytes(content)

    def load_estimator(self, folders: Folders, stem: str) -> Any:
        public, private = (folder / f"{stem}.skops" for folder in (folders.public, folders.private))
        return persistence.loads((public if public.exists() else private).read_bytes(), self.estimator()), None


@contextmanager
def _reporting(estimator: Any) -> Iterator[None]:
    """Only an error's first line is kept, since later ones may print rows."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{type(estimator).__name__} failed with {type(error).__name__}: {cause}. If it has no penalty, give it "
            "one, or use fewer features."
        ) from None


def _seed_and_widen_leaves(estimator: Any, seed: int, rows_a_sample: int) -> None:
    for key, value in estimator.get_params().items():
        name = key.rpartition("__")[2]
        if name == "random_state" and value is None:
            estimator.set_params(**{key: seed})
        elif name in ("min_samples_leaf", "min_child_samples") and isinstance(value, int):
            estimator.set_params(**{key: max(value, min_cell_count() * rows_a_sample)})


def _fit_weighted(classifier: Any, rows: StackedRows, seed: int) -> None:
    last, prefix = classifier, ""
    while isinstance(last, Pipeline):
        prefix, last = f"{prefix}{last.steps[-1][0]}__", last[-1]
    weights = {f"{prefix}sample_weight": rows.weight}
    if not has_fit_parameter(last, "sample_weight"):  # it gets each row as often as its weight says, on average
        repeats = np.floor(rows.weight + np.random.default_rng(seed).random(len(rows.case))).astype(int)
        rows, weights = StackedRows(*(column.repeat(repeats, axis=0) for column in rows)), {}
    # Its own cross-validation would put one person's rows on both sides.
    own = {
        key: value
        for key, value in last.get_params(deep=False).items()
        if key == "cv" and isinstance(value, int | None)
    }
    if own:
        last.set_params(cv=PredefinedSplit(inner_folds(rows.person, rows.case, own["cv"] or 5, seed)))
    classifier.fit(rows.table.astype(float), rows.case.astype(int), **weights)
    last.set_params(**own)


def _gives_curves(estimator: Any, row: np.ndarray) -> bool:
    """Several have the method, and raise unless an option is set."""
    try:
        estimator.predict_survival_function(row.astype(float))
    except (AttributeError, ValueError, NotImplementedError):
        return False
    return True


def _survival_outcomes(data: TrainingData) -> np.ndarray:
    """Up to the last horizon, and rounded up to a grid, since a baseline hazard keeps the times that it was given."""
    labels, horizons = data.labels, data.grid.horizons
    steps = np.union1d(np.linspace(0, horizons[-1], _TIME_STEPS + 1)[1:], horizons)
    # Those followed for longer are censored a day later. At the horizon itself, IPCW would divide its events by 0.
    days = np.append(steps, horizons[-1] + 1)[np.searchsorted(steps, labels.days)]
    return np.array(list(zip(labels.case(horizons[-1]), days, strict=True)), [("event", bool), ("time", float)])


def _scores(fit: Mapping[str, Any], table: np.ndarray) -> np.ndarray:
    """For the rows of a stacked table: the estimator's score, and the horizon."""
    estimator, table = fit["estimator"], table.astype(float)
    if not is_classifier(estimator):
        return np.column_stack([estimator.predict(table[:, fit["columns"]]), table[:, -1]])
    return np.column_stack([getattr(estimator, "decision_function", estimator.predict)(table), table[:, -1]])
