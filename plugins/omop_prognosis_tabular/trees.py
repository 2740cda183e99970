"""Boosted trees and a random forest, both from XGBoost."""

import json
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, Self

import numpy as np
import xgboost
from pydantic import Field
from scipy.special import expit

from omop_prognosis import Folders
from omop_prognosis.tabular import MOST_BINS, HorizonGrid, StackedRows, TrainingData
from omop_prognosis_tabular.search import SearchedModel, Settings

_MOST_ROUNDS = 2000
_ROUNDS_WITHOUT_GAIN = 40


@cache
def device() -> str:
    """Where a driver has no usable GPU, XGBoost raises, or falls back to the CPU and says so in its configuration."""
    if not (xgboost.build_info()["USE_CUDA"] and shutil.which("nvidia-smi")):
        return "cpu"
    try:
        with warnings.catch_warnings(action="ignore"):
            probe = xgboost.train({"device": "cuda"}, xgboost.DMatrix(np.zeros((2, 1)), [0, 1]), 1)
    except xgboost.core.XGBoostError:
        return "cpu"
    return json.loads(probe.save_config())["learner"]["generic_param"]["device"]


def _drawn(count: int, draw: Callable[[], Settings]) -> list[Settings]:
    return [draw() for _ in range(count)]


def _thinned(table: np.ndarray, columns: list[int]) -> np.ndarray:
    """With the zeros of these columns as missing. XGBoost skips such cells, and can still split them off."""
    chosen = np.zeros(table.shape[1], bool)
    chosen[columns] = True
    return np.where((table == 0) & chosen, np.float32("nan"), table)


def _binned(data: TrainingData) -> tuple[xgboost.QuantileDMatrix, list[int]]:
    """The matrix, and the columns that were thinned: those that are mostly zero, and never missing or negative."""
    if "matrix" not in data.cache:
        rows = data.stacked
        features = rows.table[:, :-1]
        columns = np.flatnonzero((features.min(axis=0) == 0) & ((features == 0).mean(axis=0) > 0.5)).tolist()
        table = _thinned(rows.table, columns)
        data.cache["matrix"] = (
            xgboost.QuantileDMatrix(table, rows.case, weight=rows.weight, max_bin=MOST_BINS + 2),
            columns,
        )
    return data.cache["matrix"]


def _marked(fit: xgboost.Booster, columns: list[int]) -> xgboost.Booster:
    fit.set_attr(thinned=json.dumps(columns))
    return fit


def _as_fitted(fit: xgboost.Booster, table: np.ndarray) -> np.ndarray:
    return _thinned(table, json.loads(fit.attr("thinned") or "[]"))


def _open_ended(model: Settings) -> Settings:
    """Mends trees of bundle format 1, which were fitted to values and not to bins.

    XGBoost parts the present from the missing at twice the greatest value in training plus 1e-5, so that greater values
    went with the missing. Such a threshold is told by that form and by being over twice any other of its feature's.
    """
    splits = [
        (tree, node, tree["split_indices"][node], np.float32(tree["split_conditions"][node]))
        for tree in model["learner"]["gradient_booster"]["model"]["trees"]
        for node, child in enumerate(tree["left_children"])
        if child >= 0
    ]
    used: dict[int, set[np.float32]] = defaultdict(set)
    for _, _, feature, threshold in splits:
        used[feature].add(threshold)
    for tree, node, feature, threshold in splits:
        greatest = np.float32(round(float(threshold) / 2, 2))
        has_form = threshold == greatest + (abs(greatest) + np.float32(1e-5)) and threshold != 2 * greatest
        if has_form and not tree["default_left"][node] and max(used[feature] - {threshold}, default=0) <= greatest:
            tree["split_conditions"][node] = 1e38
    return model


class _Trees(SearchedModel):
    """XGBoost's parameters go by their names in its scikit-learn interface. One that is set leaves the search."""

    native_names: ClassVar[dict[str, str]]  # of the options that the search's candidates call something else

    n_estimators: int | None = Field(None, ge=1, le=100_000)
    """The number of trees. For boosting, setting it turns early stopping off."""
    max_depth: int | None = Field(None, ge=1, le=30)
    """The greatest depth of a tree."""
    max_leaves: int | None = Field(None, ge=2, le=100_000)
    """The most leaves of a tree."""
    grow_policy: Literal["depthwise", "lossguide"] | None = None
    """Whether a tree next splits the leaf that is nearest its root, or the one that gains most."""
    min_child_weight: float | None = Field(None, ge=0.5, le=1e9)
    """The least sum of Hessians in a leaf. Low values let a leaf describe very few patients."""
    gamma: float | None = Field(None, ge=0, le=1e9)
    """The least fall in the loss for which a leaf is split."""
    subsample: float | None = Field(None, ge=0.001, le=1)
    """The share of rows that each tree draws."""
    colsample_bytree: float | None = Field(None, ge=0.001, le=1)
    """The share of columns that each tree draws."""
    colsample_bylevel: float | None = Field(None, ge=0.001, le=1)
    """The share of a tree's columns that each of its levels draws."""
    colsample_bynode: float | None = Field(None, ge=0.001, le=1)
    """The share of a level's columns that each split draws."""

    def search_space(self, seed: int) -> list[Settings]:
        parameters = XgboostImputed.model_fields.keys() - SearchedModel.model_fields.keys() - {"landmarks"}
        given = self.model_dump(include=parameters, exclude_none=True)
        fixed = {self.native_names.get(name, name): value for name, value in given.items()}
        candidates = (settings | fixed for settings in super().search_space(seed))
        return list({repr(settings): settings for settings in candidates}.values())

    @property
    def reads_bins(self) -> bool:
        return True

    def _shared(self, rows: StackedRows, seed: int) -> Settings:
        rising = "(" + "0," * (rows.table.shape[1] - 1) + "1)"
        return {
            "seed": seed,
            "device": device(),
            "max_bin": MOST_BINS + 2,
            "monotone_constraints": rising,
            "base_score": float(expit(rows.table[:, -1].max())),  # XGBoost's own is the exact share of cases
            "nthread": os.cpu_count() if "LOCAL_RANK" in os.environ else 0,  # torchrun would leave it one
        }

    def shap_values(self, fit: xgboost.Booster, table: np.ndarray) -> np.ndarray:
        return fit.predict(xgboost.DMatrix(_as_fitted(fit, table)), pred_contribs=True)[:, :-1]

    def save_estimator(self, fit: xgboost.Booster, folders: Folders, stem: str) -> None:
        fit.save_model(folders.public / f"{stem}.json")

    def load_estimator(self, folders: Folders, stem: str) -> xgboost.Booster:
        model = _open_ended(json.loads((folders.public / f"{stem}.json").read_text(encoding="utf-8")))
        return xgboost.Booster(model_file=bytearray(json.dumps(model).encode()))


class XgboostImputed(_Trees):
    """Gradient-boosted trees, after imputation."""

    native_names: ClassVar[dict[str, str]] = {"n_estimators": "rounds", "learning_rate": "eta", "reg_lambda": "lambda"}

    learning_rate: float | None = Field(None, ge=1e-6, le=1)
    """What each tree is multiplied by, which XGBoost also calls eta."""
    reg_lambda: float | None = Field(None, ge=0, le=1e9)
    """The L2 penalty on the leaves' values."""
    reg_alpha: float | None = Field(None, ge=0, le=1e9)
    """The L1 penalty on the leaves' values."""
    max_delta_step: float | None = Field(None, ge=0, le=1e9)
    """The most that a leaf may add to the log odds, before the learning rate. 0 sets no limit."""
    landmarks: int = Field(50_000, ge=0, le=1_000_000)
    """Landmarks top the training samples up to about this many, if that lowers the cross-validated loss."""
    as_in_format_3: ClassVar[Mapping[str, Any]] = {"landmarks": 0}

    @property
    def samples_with_landmarks(self) -> int:
        return self.landmarks

    def scaled_down(self, share: float) -> Self:
        return self.model_copy(update={"landmarks": round(share * self.landmarks)})

    def quick_candidates(self) -> list[Settings]:
        shapes = ((4, 3, 0.3), (2, 1, 0.5), (6, 8, 0.2))
        return [
            {
                "max_depth": depth,
                "min_child_weight": least,
                "colsample_bytree": share,
                "subsample": 0.8,
                "eta": 0.04,
                "lambda": 10,
            }
            for depth, least, share in shapes
        ]

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return _drawn(
            5000,
            lambda: {
                "max_depth": int(random.integers(2, 9)),
                "min_child_weight": float(random.choice([0.5, 1, 2, 5, 10])),
                "colsample_bytree": float(random.choice([0.3, 0.5, 0.7, 1])),
                "subsample": float(random.choice([0.5, 0.7, 0.85, 1])),
                "eta": float(random.choice([0.01, 0.03, 0.05, 0.1, 0.2])),
                "lambda": float(random.choice([0.1, 1, 3, 10, 30])),
                "gamma": float(random.choice([0, 0.1, 1])),
                "rounds": int(random.choice([50, 100, 200, 400, 800])),
            },
        )

    def fit_estimator(
        self, data: TrainingData, settings: Settings, seed: int, held_out: TrainingData | None
    ) -> xgboost.Booster:
        parameters = self._shared(data.stacked, seed) | {"objective": "binary:logistic"} | settings
        rounds = parameters.pop("rounds", None)
        matrix, columns = _binned(data)
        matrix.set_base_margin(data.stacked.table[:, -1])
        if rounds or held_out is None:
            return _marked(xgboost.train(parameters, matrix, rounds), columns)
        table, case, weight, _people = held_out.stacked
        watched = xgboost.DMatrix(_thinned(table, columns), case, weight=weight, base_margin=table[:, -1])
        stopping = {
            "evals": [(watched, "held_out")],
            "early_stopping_rounds": _ROUNDS_WITHOUT_GAIN,
            "verbose_eval": False,
        }
        booster = xgboost.train(parameters, matrix, _MOST_ROUNDS, **stopping)
        return _marked(booster[: booster.best_iteration + 1], columns)  # `predict` would use the later trees too

    def final_settings(self, settings: Settings, fits: Sequence[xgboost.Booster]) -> Settings:
        return {"rounds": round(1.15 * float(np.mean([fit.num_boosted_rounds() for fit in fits])))} | settings

    def predict_risks(self, fit: xgboost.Booster, covariates: np.ndarray, grid: HorizonGrid) -> np.ndarray:
        def classify(table: np.ndarray) -> np.ndarray:
            return fit.inplace_predict(_as_fitted(fit, table), base_margin=np.ascontiguousarray(table[:, -1]))

        return grid.predict(classify, covariates)


class Xgboost(XgboostImputed):
    """Gradient-boosted trees, with missing values as they are."""

    imputation: Literal["none", "median", "knn"] = "none"  # type: ignore[assignment]
    """None, medians with flags for what was missing, or the 5 nearest neighbours."""


class RandomForest(_Trees):
    """XGBoost's forest mode with squared error: each leaf is its patients' event rate, as in any probability forest."""

    native_names: ClassVar[dict[str, str]] = {"n_estimators": "num_parallel_tree"}

    def quick_candidates(self) -> list[Settings]:
        return [
            {"max_depth": 9, "min_child_weight": least, "colsample_bynode": 0.25, "num_parallel_tree": 150}
            for least in (15, 50)
        ]

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return _drawn(
            5000,
            lambda: {
                "max_depth": int(random.integers(3, 15)),
                "min_child_weight": int(random.integers(1, 40)),
                "colsample_bynode": float(random.choice([0.1, 0.15, 0.2, 0.3, 0.5, 0.7])),
                "num_parallel_tree": int(random.choice([50, 100, 200, 400])),
            },
        )

    def fit_estimator(
        self, data: TrainingData, settings: Settings, seed: int, held_out: TrainingData | None
    ) -> xgboost.Booster:
        forest = {"objective": "reg:squarederror", "eta": 1, "lambda": 0, "subsample": 0.632}
        matrix, columns = _binned(data)
        return _marked(xgboost.train(self._shared(data.stacked, seed) | forest | settings, matrix, 1), columns)

    def predict_risks(self, fit: xgboost.Booster, covariates: np.ndarray, grid: HorizonGrid) -> np.ndarray:
        return grid.predict(lambda table: fit.inplace_predict(_as_fitted(fit, table)), covariates).clip(1e-4, 1 - 1e-4)
